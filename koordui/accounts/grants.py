"""Granting roles, for pages and REST alike. An admin may grant any role, but only where they are an admin."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.contrib.auth.models import Group, User
from django.db import transaction
from django.db.models import Q, QuerySet

from koordui.accounts.access import NOTHING, Access, quota_paths
from koordui.accounts.models import Grant, QuotaIdentity, Role
from koordui.accounts.tokens import SERVICE_ACCOUNT
from koordui.audit.actors import KOORDUI, Actor
from koordui.cluster.models import Cluster
from koordui.db.bulk import batches
from koordui.web.errors import RequestRefused

LAST_ADMIN = (
    "This would leave nobody as an admin of everything. Grant that role to another active user first. "
    "A service account does not count, nor does a role that depends on the identity provider's groups."
)


def _someone_is_admin() -> bool:
    direct = Q(grants__role=Role.ADMIN, grants__cluster=None)
    by_group = Q(groups__grants__role=Role.ADMIN, groups__grants__cluster=None, socialaccount=None)
    return User.objects.filter(direct | by_group, is_active=True).exclude(username__startswith=SERVICE_ACCOUNT).exists()


@contextmanager
def protect_last_admin() -> Iterator[None]:
    """A transaction that is refused if it removes the last admin. Only one of these runs at a time."""
    with transaction.atomic():
        list(Grant.objects.filter(role=Role.ADMIN, cluster=None).order_by("pk").select_for_update())
        had_admin = _someone_is_admin()
        yield
        if had_admin and not _someone_is_admin():
            raise RequestRefused.because(409, "last_admin", LAST_ADMIN)


def holder_name(holder: User | Group | None) -> str:
    """The name of a user or a group in the audit history. No username begins with ``group:``."""
    return f"group:{holder}" if isinstance(holder, Group) else str(holder)


def _audit_fields(grant: Grant) -> dict[str, object]:
    cluster = grant.cluster and grant.cluster.name
    return {"role": grant.role_name, "cluster": cluster or "(all)", "quota": grant.quota}


def revocable(access: Access) -> QuerySet[Grant]:
    """The grants that the user may see and revoke, annotated with ``lapsed``."""
    access.require_may_grant()
    grants = Grant.objects.with_lapsed().select_related("user", "group", "cluster")
    if access.has(Role.ADMIN):
        return grants
    allowed = NOTHING
    for cluster in access.clusters():
        if access.has(Role.ADMIN, cluster):
            allowed |= Q(cluster=cluster)
        elif access.subtrees(Role.ADMIN, cluster):
            allowed |= Q(cluster=cluster, quota_key__in=_administered_keys(access, cluster))
    return grants.filter(allowed)


def _administered_keys(access: Access, cluster: Cluster) -> list[str]:
    """The keys of the quotas that have grants and are in the user's subtrees, or were when they were deleted."""
    granted = set(Grant.objects.filter(cluster=cluster).exclude(quota="").values_list("quota_key", flat=True))
    identities = QuotaIdentity.objects.filter(cluster=cluster)
    parents: dict[str, str | None] = {}
    existing, wanted = {}, granted
    while wanted:
        parents |= dict.fromkeys(wanted)
        for identity in (row for batch in batches(wanted) for row in identities.filter(key__in=batch)):
            parents[identity.key] = identity.parent_key
            if identity.current and identity.namespaces and identity.key in granted:
                existing[identity.key] = identity.name
        wanted = set(filter(None, parents.values())) - parents.keys()
    paths, own = quota_paths(existing.values()), access.subtree_keys(Role.ADMIN, cluster)

    def administered(key: str | None) -> bool:
        if key in existing:
            return access.has(Role.ADMIN, cluster, paths.get((cluster.pk, existing[key]), ""))
        lineage = set()
        while key and key not in lineage:
            lineage.add(key)
            key = parents[key]
        return not own.isdisjoint(lineage)

    return list(filter(administered, granted))


def _holder(user: str, group: str) -> User | Group:
    if bool(user) == bool(group):
        raise RequestRefused.because(400, "invalid", "Name either a user or a group.")
    holder = User.objects.filter(username__iexact=user).first() if user else Group.objects.filter(name=group).first()
    if not holder:
        field = "user" if user else "group"
        raise RequestRefused.because(400, "unknown", f"There is no {field} named {user or group}.", field=field)
    return holder


def _target(access: Access, name: str, quota: str) -> tuple[Cluster | None, str]:
    """Check that the user may grant roles there. Returns the cluster and the value for `Grant.within`."""
    cluster = access.clusters().filter(name=name).first()
    if (name or quota) and not cluster:
        message = f"There is no cluster {name}, or you have no role in it." if name else "Name the quota's cluster."
        raise RequestRefused.because(400, "unknown", message, field="cluster")
    if not cluster or not quota:
        access.require(Role.ADMIN, cluster)
        return cluster, ""
    path = quota_paths([quota]).get((cluster.pk, quota), "")
    if not path or not access.has(Role.ADMIN, cluster, path):
        message = f"There is no quota {quota} in {name}, or you are not an admin of it."
        raise RequestRefused.because(400, "unknown", message, field="quota")
    if access.has(Role.ADMIN, cluster):
        return cluster, ""
    own = (
        grant
        for grant in access.grants
        if grant.role == Role.ADMIN and grant.cluster_id == cluster.pk and f"/{grant.quota}/" in path
    )
    return cluster, min((grant.within or grant.quota for grant in own), key=lambda root: path.find(f"/{root}/"))


@protect_last_admin()
def create(access: Access, role: str, user: str = "", group: str = "", cluster: str = "", quota: str = "") -> Grant:
    """The new role replaces any role that the user or group has on the same cluster and quota."""
    # The lock keeps another quota from taking the name between this check and the grant.
    named = QuotaIdentity.objects.filter(cluster__name=cluster, name=quota).order_by("pk")
    list(named.select_for_update(of=["self"]))
    in_cluster, within = _target(access, cluster, quota)
    quota_key, within_key = (
        QuotaIdentity.of(in_cluster, name).key if in_cluster and name else "" for name in (quota, within)
    )
    holder = _holder(user, group)
    target = {"cluster": in_cluster, "quota": quota or "", "quota_key": quota_key}
    grant, created = holder.grants.get_or_create(**target, defaults={"role": Role[role.upper()]})
    before = None if created else _audit_fields(grant)
    grant.role, grant.within, grant.within_key, grant.replaced = Role[role.upper()], within, within_key, False
    grant.save()
    action = "grant.create" if created else "grant.update"
    access.actor.record(action, object=holder_name(holder), before=before, after=_audit_fields(grant))
    return Grant.objects.with_lapsed().get(pk=grant.pk)


def update_after_name_reuse(cluster: Cluster, name: str) -> None:
    """Make roles lapse, or apply again. Call it in the transaction in which another quota takes the name."""
    naming = Grant.objects.filter(Q(quota=name) | Q(within=name), cluster=cluster)
    grants = list(naming.select_related("user", "group", "cluster"))
    names = {named for grant in grants for named in (grant.quota, grant.within)}
    superseded = QuotaIdentity.objects.filter(cluster=cluster, name__in=names, current=False)
    keys = set(superseded.values_list("key", flat=True))
    for grant in grants:
        if (replaced := not keys.isdisjoint([grant.quota_key, grant.within_key])) != grant.replaced:
            Grant.objects.filter(pk=grant.pk).update(replaced=replaced)
            holder, role = holder_name(grant.holder), _audit_fields(grant)
            if replaced:
                reason = f"The name {name} now belongs to another quota, so this role no longer applies."
                KOORDUI.record("grant.lapse", object=holder, before=role, reason=reason)
            else:
                reason = f"The original quota {name} exists again, so this role applies again."
                KOORDUI.record("grant.resume", object=holder, after=role, reason=reason)


def remove(by: Actor, grant: Grant) -> None:
    """`revoke` for a caller that has its own transaction."""
    by.record("grant.delete", object=holder_name(grant.holder), before=_audit_fields(grant))
    grant.delete()


@protect_last_admin()
def revoke(by: Actor, grant: Grant) -> None:
    remove(by, grant)
