"""The pages for capacity, one node, GPUs and node policies."""
