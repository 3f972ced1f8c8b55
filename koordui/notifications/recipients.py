"""What a destination may see. Every answer is an `Access`, so pages and messages hide things in the same way."""

from collections.abc import Iterable

from django.contrib.auth.models import User

from koordui.accounts.access import Access
from koordui.accounts.models import Grant, QuotaIdentity, Role
from koordui.cluster.models import Cluster
from koordui.notifications.models import Destination

WHOLE = "/"
"""The audience of those who see all of a cluster."""


def _viewer(cluster: Cluster | None, keys: Iterable[str]) -> Access:
    """A user who does not exist, and who is a viewer of these quotas. An empty key means no single quota."""
    access = Access(User(pk=0))
    access.grants = [
        Grant(role=Role.VIEWER, cluster=cluster, quota=QuotaIdentity.name_in(key), quota_key=key) for key in keys
    ]
    return access


def access_for(destination: Destination) -> Access:
    if destination.user:
        return Access(destination.user)
    return _viewer(destination.cluster, [] if destination.lapsed else [destination.quota_key])


def audience_of(access: Access, cluster: Cluster) -> str:
    """It is equal for those who see the same part of the cluster, and empty for those who see none."""
    return WHOLE if access.has(Role.VIEWER, cluster) else " ".join(sorted(access.subtree_keys(Role.VIEWER, cluster)))


def viewer_of(audience: str, cluster: Cluster) -> Access:
    return _viewer(cluster, [""] if audience == WHOLE else audience.split())


def may_mail(server: Destination | None, address: str) -> bool:
    """Whether a person may have their own messages sent to this address."""
    return bool(server and address.rpartition("@")[2].lower() in server.domains)
