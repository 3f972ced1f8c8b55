"""Kubernetes quantities, selectors, records and manifests, for use anywhere. Nothing here imports Django."""
