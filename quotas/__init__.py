"""Koordinator's elastic quotas: the engine, the rows computed with it, changes, pages and REST endpoints."""
