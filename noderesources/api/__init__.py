"""The REST endpoints for nodes, capacity, GPUs and node policies."""
