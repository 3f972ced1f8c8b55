"""Elastic quotas: the engine, computed figures, changes, pages and API."""
