"""The pages that read quotas and pods."""
