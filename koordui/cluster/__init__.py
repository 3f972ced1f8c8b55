"""Kubernetes in and out: the client, the watcher and the mirror."""
