"""What spans the apps: the overview, search and each cluster's settings."""
