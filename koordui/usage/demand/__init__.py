"""Records what quotas ask for, and sizes their mins from that."""
