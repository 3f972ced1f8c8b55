"""The forms of the quota editors, of the tree page and of the workload check."""
