"""Times koordui through its real interfaces. docs/performance.md has the method and the results."""
