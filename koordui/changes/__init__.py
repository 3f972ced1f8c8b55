"""The one write path, and the history that it leaves."""
