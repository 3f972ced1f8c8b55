"""The pages that change quotas."""
