"""Reading the audit history."""

from koordui.changes.history.pages import object_history

__all__ = ["object_history"]
