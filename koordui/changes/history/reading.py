"""Which entries a reader gets, and how much of each."""

from typing import Any

from django.db.models import Q

from koordui.accounts.access import NOTHING, Access
from koordui.accounts.models import Role
from koordui.audit.models import Entry


def readable(access: Access) -> Any:
    allowed = NOTHING
    for part in access.history():
        allowed |= part or Q(pk__gt=0)
    return Entry.objects.filter(allowed).order_by("-time", "-id")


def redacted(access: Access, entry: Entry) -> Entry:
    if not access.made_or_has(Role.ADMIN, entry):
        entry.address = entry.token = ""
    # It speaks of the whole change, which may reach beyond the reader's subtree.
    if entry.cluster and not access.made_or_has(Role.VIEWER, entry):
        entry.detail = ""
    return entry
