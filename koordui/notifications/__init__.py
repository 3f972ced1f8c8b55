"""Notifications by e-mail, chat and webhook. They are derived from what is stored, so no other app calls this one."""
