"""Keeps this app's rows equal to what the engine computes from the mirror."""
