"""The one place that decides what a user may see and do.

A quota's *path* names it and its ancestors from the top down, as ``/dept/team/``. A *scope* is a path that is
stored with something of the past. A name can pass to another quota, so a scope holds `QuotaIdentity.key`s instead.
"""

from collections.abc import Iterable
from functools import cached_property

from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db.models import Exists, OuterRef, Q, QuerySet, TextField, Value
from django.db.models.functions import Concat
from django.http import Http404, HttpRequest
from rest_framework.request import Request

from koordui.accounts.models import Grant, Role, Token
from koordui.audit.actors import Actor
from koordui.audit.models import AuditEntry
from koordui.audit.search import Partition
from koordui.cluster.models import Cluster

NOTHING = Q(pk__in=[])
EVERYTHING = ~NOTHING


def quota_path(names: Iterable[str]) -> str:
    return "/" + "".join(f"{name}/" for name in names)


def quota_paths(names: Iterable[str]) -> dict[tuple[int | None, str], str]:
    """By cluster id and name, where the quotas of these names are now."""
    # Asked for by name, because the quota app is built on this one.
    quotas = apps.get_model("quotas.Quota").objects.filter(name__in=names)
    return {(cluster, name): path for cluster, name, path in quotas.values_list("cluster", "name", "path")}


def grants_of(user: User) -> QuerySet[Grant]:
    return Grant.objects.filter(Q(user=user) | Q(group__user=user))


def with_lapsed(grants: QuerySet[Grant]) -> QuerySet[Grant]:
    """Each says whether it has ``lapsed``: its quota was replaced, or left the subtree of the admin who gave it."""
    subtree = Concat(Value("/"), OuterRef("within"), Value("/"), output_field=TextField())
    quotas = apps.get_model("quotas.Quota").objects
    inside = Exists(quotas.filter(cluster=OuterRef("cluster"), name=OuterRef("quota"), path__contains=subtree))
    return grants.annotate(lapsed=Q(replaced=True) | ~Q(inside, within="", _connector=Q.OR))


def in_force(grants: Iterable[Grant]) -> list[Grant]:
    """Without those that have lapsed. Only a grant that a subtree's admin gave takes a query."""
    grants = [grant for grant in grants if not grant.replaced]
    if delegated := [grant.pk for grant in grants if grant.within]:
        lapsed = set(with_lapsed(Grant.objects.filter(pk__in=delegated)).filter(Q(lapsed=True)))
        return [grant for grant in grants if grant not in lapsed]
    return grants


class Access:
    def __init__(self, user: User, token: Token | None = None, address: str = "") -> None:
        self.user, self.token = user, token
        self.read_only = bool(token and token.read_only)
        self.actor = Actor(user.username, token.name if token else "", address)

    @cached_property
    def grants(self) -> list[Grant]:
        if not self.user.is_active:
            return []
        return in_force(grants_of(self.user))

    @cached_property
    def _grants(self) -> list[tuple[int | None, str, int]]:
        return [(grant.cluster_id, grant.quota, grant.role) for grant in self.grants]

    @property
    def may_grant(self) -> bool:
        """Whether the user is an admin of anything, and so may grant roles there."""
        return any(grant.role == Role.ADMIN for grant in self.grants)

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
        return {grant.quota for grant in self._on_subtrees(role, cluster)}

    def subtree_keys(self, role: Role, cluster: Cluster) -> set[str]:
        """The keys of those quotas, which is how scopes name them."""
        return {grant.quota_key for grant in self._on_subtrees(role, cluster)}

    def _on_subtrees(self, role: Role, cluster: Cluster) -> list[Grant]:
        return [grant for grant in self.grants if grant.quota and grant.cluster_id == cluster.pk and grant.role >= role]

    def within(self, role: Role, cluster: Cluster, field: str = "path") -> Q:
        """`has` as a filter, for rows whose `field` holds a quota's path or, if the field is named so, a scope."""
        if self.has(role, cluster):
            return EVERYTHING
        allowed = NOTHING
        for quota in (self.subtree_keys if field.endswith("scope") else self.subtrees)(role, cluster):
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

    def history(self) -> list[Partition]:
        """The audit entries that the user may read, in parts that do not overlap. Those of accounts have no cluster."""
        if self.has(Role.ADMIN):
            return [Partition(Q())]
        # An earlier user may have had the same name.
        own, name = Q(cluster="", time__gte=self.user.date_joined), self.user.username
        parts = [Partition(own & Q(object=name)), Partition(own & Q(actor=name) & ~Q(object=name))]
        if self.has(Role.VIEWER):
            return [*parts, Partition(~Q(cluster=""))]
        for cluster in self._clusters.values():
            quotas = () if self.has(Role.VIEWER, cluster) else self.subtree_keys(Role.VIEWER, cluster)
            parts.append(Partition(Q(cluster=cluster.name), [quota_path([quota]) for quota in quotas]))
        return parts

    def has_on_cluster_of(self, role: Role, entry: AuditEntry) -> bool:
        return self.has(role, self._clusters.get(entry.cluster))

    def made(self, entry: AuditEntry) -> bool:
        return entry.actor == self.user.username and entry.time >= self.user.date_joined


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
