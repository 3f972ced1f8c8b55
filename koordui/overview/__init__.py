"""The pages that span the apps: the overview, search and each cluster's settings."""
