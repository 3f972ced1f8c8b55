"""How quotas plug into the write path."""
