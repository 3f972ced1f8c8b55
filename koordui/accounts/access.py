"""The one place that decides what a user may see and do.

A quota's *path* names its ancestors and itself from the top down, as in ``/dept/team/``. A *scope* is the path that is
stored with a change, an audit entry or a usage sample. Names can be reused, so a scope holds `QuotaIdentity.key`s.
"""

from collections.abc import Iterable
from functools import cached_property

from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest
from rest_framework.request import Request

from koordui.accounts.models import Grant, Role, Token
from koordui.audit.actors import Actor
from koordui.cluster.models import Cluster

NOTHING = Q(pk__in=[])
EVERYTHING = ~NOTHING


def quota_path(names: Iterable[str]) -> str:
    return "/" + "".join(f"{name}/" for name in names)


def quota_paths(names: Iterable[str]) -> dict[tuple[int | None, str], str]:
    """The paths of the quotas that have these names, by cluster id and name."""
    # The model is looked up by name, because the quotas app imports this one.
    quotas = apps.get_model("quotas.Quota").objects.filter(name__in=names)
    return {(cluster, name): path for cluster, name, path in quotas.values_list("cluster", "name", "path")}


class Access:
    """The roles of one user, and the token and address with which they made the request."""

    def __init__(self, user: User, token: Token | None = None, address: str = "") -> None:
        self.user, self.token = user, token
        self.read_only = bool(token and token.read_only)
        self.actor = Actor(user.username, token.name if token else "", address)

    @cached_property
    def grants(self) -> list[Grant]:
        """The user's grants that have not lapsed."""
        if not self.user.is_active:
            return []
        grants = list(Grant.objects.held_by(self.user).filter(replaced=False))
        # Only a role that the admin of a subtree granted needs the second query.
        delegated = [grant.pk for grant in grants if grant.within]
        lapsed = set(Grant.objects.filter(pk__in=delegated).lapsed()) if delegated else ()
        return [grant for grant in grants if grant not in lapsed]

    @property
    def may_grant(self) -> bool:
        """Whether the user is an admin of anything, and so may grant roles there."""
        return any(grant.role == Role.ADMIN for grant in self.grants)

    def has(self, role: Role, cluster: Cluster | None = None, path: str = "") -> bool:
        """Whether the user has the role on everything, on all of `cluster`, or on the quota at `path` there."""
        return any(
            grant.role >= role
            and grant.cluster_id in (None, cluster and cluster.pk)
            and (not grant.quota or f"/{grant.quota}/" in path)
            for grant in self.grants
        )

    def has_anywhere(self, role: Role, cluster: Cluster) -> bool:
        """Whether the user has the role on all of the cluster, or on any of its quotas."""
        return any(grant.role >= role and grant.cluster_id in (None, cluster.pk) for grant in self.grants)

    def require(self, role: Role, cluster: Cluster | None = None) -> None:
        if not self.has(role, cluster):
            target = f"all of cluster {cluster.name}" if cluster else "everything"
            raise PermissionDenied(f"This needs the {role.label.lower()} role on {target}.")

    def require_may_grant(self) -> None:
        if not self.may_grant:
            raise PermissionDenied("This needs the admin role on a quota, on a cluster or on everything.")

    def subtrees(self, role: Role, cluster: Cluster) -> set[str]:
        """The names of the quotas on which the user was granted the role, without their descendants."""
        return {grant.quota for grant in self._on_subtrees(role, cluster)}

    def subtree_keys(self, role: Role, cluster: Cluster) -> set[str]:
        """The same quotas as `subtrees`, by the keys that scopes hold."""
        return {grant.quota_key for grant in self._on_subtrees(role, cluster)}

    def _on_subtrees(self, role: Role, cluster: Cluster) -> list[Grant]:
        return [grant for grant in self.grants if grant.quota and grant.cluster_id == cluster.pk and grant.role >= role]

    def within(self, role: Role, cluster: Cluster, field: str = "path") -> Q:
        """`has` as a filter. `field` holds a quota's path or, if its name ends in ``scope``, a scope."""
        if self.has(role, cluster):
            return EVERYTHING
        allowed = NOTHING
        for quota in (self.subtree_keys if field.endswith("scope") else self.subtrees)(role, cluster):
            allowed |= Q(**{f"{field}__contains": f"/{quota}/"})
        return allowed

    def clusters(self) -> QuerySet[Cluster]:
        """The clusters in which the user has any role."""
        clusters = Cluster.objects.filter(configured=True).order_by("name")
        ids = {grant.cluster_id for grant in self.grants}
        return clusters if None in ids else clusters.filter(pk__in=filter(None, ids))

    def cluster(self, name: str) -> Cluster:
        if cluster := self.clusters().filter(name=name).first():
            return cluster
        raise Http404("There is no such cluster, or you have no role in it.")


def client_address(request: HttpRequest) -> str:
    """Each trusted proxy appends its client's address to X-Forwarded-For. Earlier addresses could be forged."""
    forwarded = [address.strip() for address in request.headers.get("X-Forwarded-For", "").split(",") if address]
    hops = [*forwarded, request.META.get("REMOTE_ADDR", "")]
    # A dual-stack socket reports an IPv4 client as ::ffff:1.2.3.4.
    return str(hops[max(len(hops) - 1 - settings.TRUSTED_PROXIES, 0)]).removeprefix("::ffff:")


def access_of(request: HttpRequest | Request) -> Access:
    """The `Access` of a signed-in request. It is cached on the request."""
    if "access" not in vars(request):
        assert isinstance(request.user, User)
        token = request.auth if isinstance(request, Request) and isinstance(request.auth, Token) else None
        vars(request)["access"] = Access(request.user, token, client_address(request))
    access: Access = vars(request)["access"]
    return access
