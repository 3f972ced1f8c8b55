"""Node policies in the write path."""
