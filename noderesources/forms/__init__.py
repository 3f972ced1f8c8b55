"""The form of the policy editor, and the display options of the capacity page."""
