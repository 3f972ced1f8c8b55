"""The append-only history of who did what, with its page and its REST endpoints."""
