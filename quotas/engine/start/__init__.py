"""Whether a workload starts: its path through the webhooks, its gang, its quota, the nodes and preemption."""
