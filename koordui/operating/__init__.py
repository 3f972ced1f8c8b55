"""Tools for operating koordui itself: metrics, `doctor`, backup and restore."""
