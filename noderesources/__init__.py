"""Node resources: the engine, computed figures, policies, pages and API."""
