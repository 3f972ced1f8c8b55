"""The record of the pods that were evicted, and why."""
