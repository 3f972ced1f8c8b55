"""Decides whether an ElasticQuota object is a quota that koordui already knows, or a new quota with a reused name.

It is a known quota if it has the same UID, if koordui created it to move or restore that quota, or if it has that
quota's name and parent. This is decided in the transaction that writes the mirror, so no request ever sees a new
quota with the roles of the old one.
"""

from collections.abc import Iterable

from django.utils import timezone
from msgspec.structs import replace

from koordui.accounts import grants
from koordui.accounts.models import QuotaIdentity
from koordui.audit.actors import KOORDUI
from koordui.audit.models import AuditEntry
from koordui.changes import journal
from koordui.changes.models import Change, LentObject, Pin
from koordui.changes.operations import Operation
from koordui.changes.outside_edits import EditRecorder
from koordui.changes.schedules.starts import stop_where
from koordui.cluster.models import Cluster, WatchStatus
from koordui.cluster.workqueue import enqueue
from koordui.core.problems import Problem
from koordui.db.bulk import batches
from quotas import models
from quotas.changes.operations import KIND, parent_in
from quotas.engine.records import PARENT, ROOT, Quota
from quotas.watches import QUOTAS


class Identities:
    """A cluster's `QuotaIdentity` rows by name. Each name is read from the database when it is first needed."""

    def __init__(self, cluster: Cluster, names: Iterable[str]) -> None:
        self.cluster = cluster
        self._named: dict[str, list[QuotaIdentity]] = {}
        self.load(names)

    def load(self, names: Iterable[str]) -> None:
        for batch in batches({name for name in names if name not in self._named}):
            self._named |= {name: [] for name in batch}
            for identity in QuotaIdentity.objects.filter(cluster=self.cluster, name__in=batch):
                self._named[identity.name].append(identity)

    def forget(self, name: str) -> None:
        self._named.pop(name, None)

    def named(self, name: str) -> list[QuotaIdentity]:
        """The current identity comes first, followed by the others from newest to oldest."""
        self.load([name])
        return sorted(self._named[name], key=lambda identity: (identity.current, identity.created), reverse=True)

    def current(self, name: str) -> QuotaIdentity | None:
        return next((identity for identity in self.named(name) if identity.current), None)

    def at(self, namespace: str, name: str) -> QuotaIdentity | None:
        return next((identity for identity in self.named(name) if namespace in identity.namespaces), None)

    def parent_key(self, parent: str) -> str:
        """The `parent_key` of a quota whose parent label has this name."""
        if parent in (ROOT, ""):
            return ""
        return identity.key if (identity := self.current(parent)) else parent

    def under(self, parent_key: str, name: str) -> QuotaIdentity:
        """The identity of a new object with this parent and name. If the identity is new too, it is not saved yet."""
        known = self.named(name)
        if returning := next((identity for identity in known if identity.parent_key == parent_key), None):
            return returning
        key = f"{name}~{len(known) + 1}" if known else name
        self._named[name].append(QuotaIdentity(cluster=self.cluster, name=name, key=key, parent_key=parent_key))
        return self._named[name][-1]


def was_replaced(cluster: Cluster, operation: Operation, live: Quota) -> bool:
    """Whether the quota that an operation edits was replaced by `live`, which the watcher may not have seen yet."""
    parents = {parent_in(side) for side in (operation.before, operation.after) if side}
    if not operation.before or (live.parent or ROOT) in parents:
        return False
    return QuotaIdentity.of(cluster, live.name).uid != live.observed.uid


def observe(cluster: Cluster, events: list[tuple[Quota | None, Quota | None]], listed: bool) -> bool:
    """The watch observer for quotas."""
    moved = (quota for old, new in events if _place(old) != _place(new) for quota in (old, new) if quota)
    identities = Identities(cluster, (name for quota in moved for name in (quota.name, quota.parent)))
    with EditRecorder(cluster, events, listed) as recorder:
        for old, new in events:
            # Recording an outside edit can store an identity too.
            if _observe_event(identities, recorder, old, new) and (quota := old or new):
                identities.forget(quota.name)
    return recorder.needs_reconciling


def _place(quota: Quota | None) -> tuple[str, str] | None:
    return (quota.observed.uid, quota.parent) if quota and not quota.observed.deleting else None


def _observe_event(identities: Identities, recorder: EditRecorder, old: Quota | None, new: Quota | None) -> bool:
    """Updates identities, and records the edit while the name means the quota that it is about."""
    # A deleted quota counts as gone, even while a finalizer keeps its object.
    before, after = (quota if quota and not quota.observed.deleting else None for quota in (old, new))
    if _place(before) == _place(after):
        return recorder.record(old, new)
    previous = before and identities.at(before.namespace, before.name)
    relabelled = before and after and before.observed.uid == after.observed.uid
    identity = previous if previous and relabelled else after and _identify(identities, recorder, after)
    edited = False
    if before and previous and previous is not identity:
        edited, old = recorder.record(old, None), None
        _remove(identities, previous, before)
    if after and identity:
        identity.namespaces = sorted({*identity.namespaces, after.namespace})
        identity.uid, identity.parent_key = after.observed.uid, identities.parent_key(after.parent)
        identity.deleted = None
        identity.current |= len(identities.named(after.name)) == 1
        identity.save()
    if quota := before or after:
        _assign_name(identities, quota.name)
    return recorder.record(old, new) | edited


def _identify(identities: Identities, recorder: EditRecorder, quota: Quota) -> QuotaIdentity:
    known = identities.named(quota.name)
    if same_object := next((identity for identity in known if identity.uid == quota.observed.uid), None):
        return same_object
    if known and (key := _moved_or_restored(identities, recorder, quota)):
        for identity in known:
            if identity.key == key:
                identity.returned = None
                return identity
    identity = identities.under(identities.parent_key(quota.parent), quota.name)
    identity.returned = timezone.now() if identity.pk else None
    return identity


def _moved_or_restored(identities: Identities, recorder: EditRecorder, quota: Quota) -> str | None:
    """The key of the quota, if koordui created this object to move it or to restore it."""
    awaited = recorder.awaited(quota.name)
    steps = [step for step in awaited if (step.operation.after or {}).get("namespace") == quota.namespace]
    creation = next((step for step in reversed(steps) if step.operation.before is None), None)
    if not creation or quota.parent not in {parent_in(step.operation.after or {}) for step in steps}:
        return None
    change = creation.change
    has_existed = any(identity.namespaces or identity.deleted for identity in identities.named(quota.name))
    if (has_existed and _edits_existing(change, quota.name)) or change.source == Change.Source.PIN:
        return current.key if (current := identities.current(quota.name)) else None
    # A change that reverts or resumes another is about the same quota as the original change.
    while earlier := change.reverts or change.resumes:
        change = earlier
    if change is creation.change:
        return None
    entries = AuditEntry.objects.filter(change=change.pk, object=quota.name, action__startswith=f"{KIND}.")
    entry = entries.exclude(scope="").order_by("pk").last()
    return entry.scope.split("/")[-2] if entry else None


def _remove(identities: Identities, identity: QuotaIdentity, quota: Quota) -> None:
    identity.namespaces.remove(quota.namespace)
    if not identity.namespaces:
        cluster = identities.cluster
        if WatchStatus.objects.filter(cluster=cluster, resource=QUOTAS.name, state=WatchStatus.State.WATCHING).exists():
            identity.deleted, identity.parent_key = timezone.now(), identities.parent_key(quota.parent)
        else:
            # A fresh list does not tell when the quota was deleted, nor whether its parent was replaced after that.
            identity.deleted = cluster.seen or timezone.now()
    identity.save()


def _assign_name(identities: Identities, name: str) -> None:
    """Decides which identity the name means. If several objects share it, the first by namespace gets it."""
    existing = [identity for identity in identities.named(name) if identity.namespaces]
    first = min(existing, key=lambda identity: identity.namespaces[0], default=None)
    cluster, previous = identities.cluster, identities.current(name)
    if not first or first is previous:
        return
    for identity in filter(None, (previous, first)):
        identity.current = identity is first
        identity.save(update_fields=["current"])
    grants.update_after_name_reuse(cluster, name)
    _cancel_pending_writes(cluster, name)
    # Otherwise, until the reconciler runs, the row would show the old quota's path and usage for the new quota.
    models.Quota.objects.filter(cluster=cluster, name=name).delete()
    enqueue(cluster, QUOTAS.name, [name])
    if previous:
        _replace_children(identities, previous, first)


def _cancel_pending_writes(cluster: Cluster, name: str) -> None:
    """The old quota's pin, loans, proposals and schedules must not be written to the new one."""
    reason = f"Another quota has taken the name {name}, so this no longer applies."
    if Pin.objects.filter(cluster=cluster, kind=KIND, name=name, stopped="").update(stopped=reason):
        KOORDUI.record(f"{KIND}.restore", cluster=cluster.name, object=name, outcome="failed", detail=reason)
    LentObject.objects.filter(change__cluster=cluster, kind=KIND, name=name).delete()
    for proposal in Change.objects.filter(cluster=cluster, state=Change.State.PROPOSED).select_for_update():
        if _relies_on(proposal.operations, name):
            journal.decline(proposal, KOORDUI, reason)
    stop_where(cluster, lambda operations: _relies_on(operations, name), Problem("replaced", name, "", reason))
    for lent in LentObject.objects.filter(change__cluster=cluster, kind=KIND):
        if _moves_under(lent.undo, name):
            _keep_current_parent(lent, reason)


def _moves_under(operation: Operation, parent: str) -> bool:
    """Whether the operation creates a quota under this parent or moves one there."""
    before, after = (side and parent_in(side) for side in (operation.before, operation.after))
    return operation.kind == KIND and after == parent != before


def _keep_current_parent(lent: LentObject, reason: str) -> None:
    """When the loan ends, it will not move or recreate the quota. It will still restore the other fields."""
    now, wanted = lent.undo.before, lent.undo.after
    if now and wanted:
        lent.undo = replace(lent.undo, after=wanted | {"labels": wanted["labels"] | {PARENT: parent_in(now)}})
        lent.save()
    else:
        lent.delete()
    detail = f"{lent.name} cannot return to its old parent. {reason}"
    journal.record_action(lent.change, KOORDUI, "expire", outcome="failed", detail=detail)


def _edits_existing(change: Change, name: str) -> bool:
    return any(operation.key == (KIND, name) for operation in change.operations if operation.before)


def _relies_on(operations: list[Operation], name: str) -> bool:
    """Whether the operations edit the existing quota of this name, or put another one below it."""
    return any((op.before and op.key == (KIND, name)) or _moves_under(op, name) for op in operations)


def _replace_children(identities: Identities, previous: QuotaIdentity, parent: QuotaIdentity) -> None:
    """A child's event can arrive before its new parent's. Such a child was mistaken for the old parent's child."""
    cluster = identities.cluster
    last_seen = previous.deleted or cluster.seen or timezone.now()
    mistaken = QuotaIdentity.objects.filter(cluster=cluster, parent_key=previous.key, returned__gt=last_seen)
    for name, key in list(mistaken.filter(deleted=None).values_list("name", "key")):
        old = next(identity for identity in identities.named(name) if identity.key == key)
        new = identities.under(parent.key, name)
        new.uid, new.namespaces, new.deleted = old.uid, sorted({*new.namespaces, *old.namespaces}), None
        old.uid, old.namespaces, old.deleted, old.returned = "", [], last_seen, None
        old.save()
        new.save()
        _assign_name(identities, name)
