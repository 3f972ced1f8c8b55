"""A generated cluster that tells a story, and the simulator that keeps it alive."""
