"""Everything that talks to Kubernetes: the client, the watcher, and the mirror (koordui's copy of the cluster)."""
