"""Which changes a user may read, and how much of them."""

from copy import copy

from django.db.models import Q, QuerySet
from django.http import Http404

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change
from koordui.cluster.models import Cluster
from koordui.core.problems import redact


def visible_changes(access: Access, cluster: Cluster) -> QuerySet[Change]:
    readable = access.within(Role.VIEWER, cluster, "scope") | Q(author=access.user)
    return Change.objects.filter(readable, cluster=cluster).select_related("cluster")


def get_change_or_404(access: Access, cluster: Cluster, number: int) -> Change:
    if change := visible_changes(access, cluster).filter(pk=number).first():
        return change
    raise Http404("There is no such change, or you may not read it.")


def redact_change(access: Access, change: Change) -> Change:
    """Whoever may read a change sees the objects that it names, as they were. Other names may have changed hands."""
    if access.has(Role.VIEWER, change.cluster):
        return change
    names = {operation.name for operation in change.operations}
    sentences = {code: text for handler in HANDLERS.values() for code, text in handler.withheld.items()}
    shown = copy(change)
    for field in ("harms", "problems", "loan_problems"):
        setattr(shown, field, redact(getattr(change, field), names.__contains__, sentences))
    return shown
