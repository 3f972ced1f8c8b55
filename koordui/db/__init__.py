"""Database plumbing that every app shares."""
