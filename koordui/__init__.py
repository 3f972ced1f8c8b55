"""The web console and REST API for Kubernetes clusters that run Koordinator."""
