"""The one place that decides what a user may see and do.

A quota's *path* names it and its ancestors from the top down, as ``/dept/team/``.
"""

from collections.abc import Iterable
from functools import cached_property

from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest
from rest_framework.request import Request

from koordui.accounts.models import Grant, Role, Token
from koordui.audit.actors import Actor
from koordui.audit.models import Entry
from koordui.cluster.models import Cluster

NOTHING = Q(pk__in=[])
EVERYTHING = ~NOTHING


def quota_path(names: Iterable[str]) -> str:
    return "/" + "".join(f"{name}/" for name in names)


class Access:
    def __init__(self, user: User, token: Token | None = None, address: str = "") -> None:
        self.user = user
        self.read_only = bool(token and token.read_only)
        self.actor = Actor(user.username, token.name if token else "", address)

    @cached_property
    def _grants(self) -> list[tuple[int | None, str, int]]:
        if not self.user.is_active:
            return []
        grants = Grant.objects.filter(Q(user=self.user) | Q(group__user=self.user))
        return list(grants.values_list("cluster", "quota", "role"))

    def has(self, role: Role, cluster: Cluster | None = None, path: str = "") -> bool:
        """Whether the user has the role on everything, on all of `cluster`, or on the quota at `path` there."""
        return any(
            held >= role and where in (None, cluster and cluster.pk) and (not quota or f"/{quota}/" in path)
            for where, quota, held in self._grants
        )

    def require(self, role: Role, cluster: Cluster | None = None) -> None:
        if not self.has(role, cluster):
            scope = f"all of cluster {cluster.name}" if cluster else "everything"
            raise PermissionDenied(f"This needs the {role.label.lower()} role on {scope}.")

    def subtrees(self, role: Role, cluster: Cluster) -> set[str]:
        """The quotas on which the role was granted by name."""
        return {quota for where, quota, held in self._grants if quota and where == cluster.pk and held >= role}

    def within(self, role: Role, cluster: Cluster, field: str = "path") -> Q:
        """`has` as a filter, for rows whose `field` holds a quota's path."""
        if self.has(role, cluster):
            return EVERYTHING
        allowed = NOTHING
        for quota in self.subtrees(role, cluster):
            allowed |= Q(**{f"{field}__contains": f"/{quota}/"})
        return allowed

    def clusters(self) -> QuerySet[Cluster]:
        """Those in which the user has any role."""
        clusters = Cluster.objects.filter(configured=True).order_by("name")
        places = {where for where, _, _ in self._grants}
        return clusters if None in places else clusters.filter(pk__in=filter(None, places))

    def cluster(self, name: str) -> Cluster:
        if cluster := self.clusters().filter(name=name).first():
            return cluster
        raise Http404("There is no such cluster, or you have no role in it.")

    @cached_property
    def _clusters(self) -> dict[str, Cluster]:
        return {cluster.name: cluster for cluster in self.clusters()}

    def history(self) -> list[Q]:
        """The audit entries that the user may read, in parts that do not overlap. Those of accounts have no cluster."""
        if self.has(Role.ADMIN):
            return [Q()]
        # An earlier user may have had the same name.
        own = Q(cluster="", time__gte=self.user.date_joined)
        name = self.user.username
        parts = [own & Q(object=name), own & Q(actor=name) & ~Q(object=name)]
        for cluster in self._clusters.values():
            parts.append(Q(cluster=cluster.name) & self.within(Role.VIEWER, cluster, "scope"))
        return parts

    def made_or_has(self, role: Role, entry: Entry) -> bool:
        """Whether the user is the entry's actor, or has the role on all of its cluster."""
        made = entry.actor == self.user.username and entry.time >= self.user.date_joined
        return made or self.has(role, self._clusters.get(entry.cluster))


def client_address(request: HttpRequest) -> str:
    """Each trusted proxy appends the address that it heard from. Anything before those could be forged."""
    forwarded = [address.strip() for address in request.headers.get("X-Forwarded-For", "").split(",") if address]
    hops = [*forwarded, request.META.get("REMOTE_ADDR", "")]
    return str(hops[max(len(hops) - 1 - settings.TRUSTED_PROXIES, 0)])


def access_of(request: HttpRequest | Request) -> Access:
    """The access of a signed-in request, worked out once."""
    if "access" not in vars(request):
        assert isinstance(request.user, User)
        token = request.auth if isinstance(request, Request) and isinstance(request.auth, Token) else None
        vars(request)["access"] = Access(request.user, token, client_address(request))
    access: Access = vars(request)["access"]
    return access
