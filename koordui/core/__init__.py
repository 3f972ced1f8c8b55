"""Quantities, selectors, slim records and manifest reading, with no Django."""
