"""The REST endpoints of quotas and pods."""
