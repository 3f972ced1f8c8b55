"""The pages of capacity, of one node and of GPUs."""
