"""For those who run koordui: metrics, diagnosis, backup and restore."""
