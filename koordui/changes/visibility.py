"""Which changes a user may read, and how much of them."""

from copy import copy

from django.db.models import Q, QuerySet
from django.http import Http404
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.models import Change
from koordui.cluster.models import Cluster


def visible(access: Access, cluster: Cluster) -> QuerySet[Change]:
    readable = access.within(Role.VIEWER, cluster, "scope") | Q(author=access.user)
    return Change.objects.filter(readable, cluster=cluster).select_related("cluster")


def find(access: Access, cluster: Cluster, number: int) -> Change:
    if change := visible(access, cluster).filter(pk=number).first():
        return change
    raise Http404("There is no such change, or you may not read it.")


def redacted(access: Access, change: Change) -> Change:
    """Harms were worded for the author, and problems by the cluster or for nobody, so they can name any quota."""
    if access.has(Role.VIEWER, change.cluster):
        return change
    shown = copy(change)
    shown.harms = change.harms if change.author_id == access.user.pk else []
    shown.problems = [replace(p, message=access.screened(change.cluster.name, p.message)) for p in change.problems]
    shown.loan_problems = []
    return shown
