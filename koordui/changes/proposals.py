"""Limits on the size and age of proposals, which anyone with any role can store."""

from datetime import timedelta

from django.db import transaction
from django.db.models import Sum, Value
from django.db.models.functions import Greatest
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.audit.actors import KOORDUI
from koordui.changes import journal
from koordui.changes.models import Change
from koordui.web.errors import RequestRefused

LIFETIME = timedelta(days=30)
"""A proposal waits this long for a decision, and a declined one is then kept for this long."""
MOST_MIB, MOST_MIB_OF_EDITORS = 2, 64
LEAST_SIZE = 4096
"""A smaller proposal counts as this many bytes, which limits their number too."""


def require_room(access: Access, proposal: Change) -> None:
    limit = MOST_MIB_OF_EDITORS if access.has(Role.EDITOR, proposal.cluster) else MOST_MIB
    unapproved = Change.objects.filter(author=access.user, state__in=(Change.State.PROPOSED, Change.State.DECLINED))
    stored = unapproved.aggregate(size=Sum(Greatest("size", Value(LEAST_SIZE)), default=0))["size"]
    if stored + max(proposal.size, LEAST_SIZE) > limit * 2**20:
        message = (
            f"This proposal does not fit. Your waiting proposals, and those declined in the last {LIFETIME.days} days, "
            f"can use {limit} MiB in all. Propose less at once, or ask someone to approve the waiting ones."
        )
        raise RequestRefused.because(400, "too_large", message)


def prune() -> None:
    """Declines old proposals and deletes old declined ones. The audit history keeps both."""
    old = Change.objects.filter(progressed__lt=timezone.now() - LIFETIME)
    old.filter(pk__in=list(old.filter(state=Change.State.DECLINED).values_list("pk", flat=True)[:100])).delete()
    for number in old.filter(state=Change.State.PROPOSED).values_list("pk", flat=True)[:100]:
        with transaction.atomic():
            if proposal := old.select_for_update().filter(pk=number, state=Change.State.PROPOSED).first():
                journal.decline(proposal, KOORDUI, f"Nobody decided on it for {LIFETIME.days} days.")
