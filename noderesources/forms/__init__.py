"""The form of the policy editor."""
