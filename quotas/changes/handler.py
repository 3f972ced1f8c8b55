"""How the write path compares, authorises, orders and sends operations on quotas."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import msgspec
from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.concurrency import concurrently
from koordui.changes.handlers import Handler, Provenance
from koordui.changes.merge import Merge, merge_patch
from koordui.changes.operations import Document, Locks, Operation
from koordui.cluster.client import ApiClient, LiveObject
from koordui.cluster.models import Cluster
from koordui.core.grouping import grouped
from koordui.core.problems import Invalid, Problem
from koordui.core.resources import format_resources, parse_resources
from quotas import permissions
from quotas.changes import audit, client, namespaces, schedules
from quotas.changes.operations import (
    KIND,
    operations_for,
    parent_in,
    quota_operation,
    read_edits,
    spec_changes,
    spec_of,
    to_document,
)
from quotas.engine import fields, independence
from quotas.engine.manifests import quota_manifest
from quotas.engine.ordering import QuotaDiff
from quotas.engine.plan import ChangePlan, name_taken, plan_change
from quotas.engine.records import ROOT, Quota, quota_from, with_users_keys
from quotas.reconcile import identities
from quotas.redact import WITHHELD
from quotas.scope import QuotaScope
from quotas.snapshot import Snapshot, exclude_terminating, pod_locations, quotas_by_name
from quotas.watches import QUOTAS

_FEWEST_LISTED = 16
_LISTED_PER_READ = 3
"""Reading one quota takes about as long as this many take in a list."""


class QuotaHandler(Handler[Quota]):
    kind = KIND
    source = QUOTAS
    preview_template = "quotas/editor/preview.html"
    loan_harms = ("under_use", "pods_escape", "recreated")
    ending_template = "quotas/editor/ending.html"
    fixed_in_schedules = ("parent", "namespace")
    max_batch = 128
    withheld = WITHHELD

    def documents(self, record: Quota) -> Mapping[str, Document]:
        return {} if record.observed.deleting else {record.name: to_document(record.spec)}

    def provenance(self, record: Quota) -> Provenance:
        return Provenance(record.observed.writer, record.observed.gitops)

    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, Quota]:
        return {name: quotas[0] for name, quotas in quotas_by_name(cluster, names).items()}

    def targets(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, Quota]:
        namespace_of = {op.name: op.before["namespace"] for op in operations if op.before}
        return {
            name: next((quota for quota in quotas if quota.namespace == namespace_of.get(name)), quotas[0])
            for name, quotas in quotas_by_name(cluster, (op.name for op in operations)).items()
        }

    def is_damaged(self, record: Quota) -> bool:
        return bool(record.observed.malformed)

    def upgrade_record(self, old: Quota, new: Quota) -> Quota:
        return old if old.observed.has_users_keys else replace(old, spec=with_users_keys(old.spec, new.spec))

    def normalize(self, document: dict[str, Any]) -> object:
        return document | {side: format_resources(parse_resources(document.get(side, {}))) for side in ("min", "max")}

    def merge(self, operation: Operation, now: Document) -> tuple[Document, list[str]]:
        name = operation.name
        if not (operation.before and operation.after and now):
            return operation.after, [""]
        versions = [self.present(name, document) for document in (operation.before, operation.after, now)]
        merged = Merge(versions, normalize=fields.amount_at)
        return to_document(
            fields.apply_unchecked_patch(name, spec_of(now), merge_patch(versions[2], merged.value))
        ), merged.conflicts

    def conflict(self, operation: Operation, now: Document, fields: list[str]) -> Problem:
        if now and operation.after and not operation.before and now["namespace"] != operation.after["namespace"]:
            return name_taken(operation.name, now["namespace"])
        return super().conflict(operation, now, fields)

    def restore_pinned(self, document: dict[str, Any], now: Document) -> dict[str, Any]:
        """Other tools may add their own labels and annotations to a pinned quota."""
        return msgspec.to_builtins(with_users_keys(spec_of(document), spec_of(now))) if now else document

    def left_after_loan(self, document: dict[str, Any]) -> Document:
        """The quota is emptied and not deleted, because the webhook refuses to delete one that has pods."""
        spec = spec_of(document)
        patch = {"min": dict.fromkeys(spec.min, "0"), "namespaces": [], "allow_lent": True}
        return to_document(fields.apply_unchecked_patch("", spec, patch))

    def amounts(self, name: str, document: dict[str, Any]) -> Mapping[str, int]:
        return schedules.amounts(name, document)

    def with_amounts(self, name: str, document: dict[str, Any], amounts: Mapping[str, int]) -> Document:
        return schedules.with_amounts(name, document, amounts)

    def amount_groups(self, differences: Mapping[str, int]) -> Iterable[tuple[str, int, list[str]]]:
        return schedules.gpu_groups(differences)

    def present(self, name: str, document: dict[str, Any]) -> Any:
        return fields.spec_to_fields(name, spec_of(document))

    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        return quota_manifest(name, spec_of(document))

    def url(self, cluster: str, name: str) -> str:
        return reverse("quota", args=[cluster, name])

    def audit_scopes(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, str]:
        return audit.audit_scopes(cluster, operations)

    def replaced_names(self, cluster: Cluster, change_id: int) -> Collection[str]:
        return audit.replaced_names(cluster, change_id)

    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        return operations_for(QuotaScope(access, cluster), read_edits(requests))

    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        return permissions.check_write(access, cluster, operations, role, after)

    def visible_names(self, access: Access, cluster: Cluster, names: Collection[str]) -> Collection[str]:
        return QuotaScope(access, cluster).named(names).keys()

    def validate(self, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
        try:
            _plan(cluster, Snapshot(cluster).quotas, operations)
        except Invalid as invalid:
            return invalid.problems
        return []

    def joint_check(
        self, cluster: Cluster, bases: Mapping[str, Document]
    ) -> Callable[[Mapping[str, Document]], Iterable[Problem]]:
        return schedules.min_check(cluster, bases)

    def ending(self, cluster: Cluster, effect: Any) -> Any:
        return schedules.ending(cluster, effect)

    def locks(self, operation: Operation) -> Locks:
        """Besides the quota itself, an operation relies on whatever the webhook's rules compare it with."""
        diff, locks = _diff(operation), super().locks(operation)
        name, before, after = diff.name, diff.before, diff.after
        parents = {quota.parent for quota in (before, after) if quota} - {ROOT}
        if _structure(before) != _structure(after):
            locks |= {f"shape/{parent}": False for parent in parents} | {f"shape/{name}": True}
        # The mins of a parent's children must add up to no more than its own.
        if _claim_on_parent(before) != _claim_on_parent(after):
            locks |= {f"mins/{parent}": True for parent in (name, *parents)}
        # Any two moves could close a cycle between them.
        if before and after and before.parent != after.parent:
            locks["moves"] = True
        old, new = (set(quota.namespaces if quota else ()) for quota in (before, after))
        return locks | {f"namespace/{namespace}": True for namespace in old ^ new}

    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[Quota] | None:
        return self.fetch_all(api, cluster, [operation])[0]

    def fetch_all(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation]
    ) -> list[LiveObject[Quota] | None]:
        keys = [[(doc["namespace"], op.name) for doc in (op.before, op.after) if doc] for op in operations]
        found = _read_all(api, cluster, {key for candidates in keys for key in candidates})
        objects = (next(filter(None, map(found.get, candidates)), None) for candidates in keys)
        return [
            None if live and identities.was_replaced(cluster, operation, live.record) else live
            for operation, live in zip(operations, objects, strict=True)
        ]

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        namespaces.require_in_cluster(api, operations)
        quotas = _refreshed_mirror(api, cluster, operations) if mirror_current else None
        plan = _plan(cluster, client.list_all(api) if quotas is None else quotas, operations)
        return [quota_operation(step.name, step.before, step.after) for step in plan.steps]

    def group_sizes(self, cluster: Cluster, steps: list[Operation]) -> Iterable[int]:
        return independence.group_sizes(map(_diff, steps), cluster.config)

    def send(
        self, api: ApiClient, cluster: Cluster, step: Operation, live: LiveObject[Quota] | None
    ) -> LiveObject[Quota] | None:
        if step.after and not step.before:
            return client.create(api, step.name, spec_of(step.after))
        assert isinstance(live, client.LiveQuota)
        if step.after:
            return client.update(api, live, spec_of(step.after))
        client.delete(api, live)
        return None


def _read_all(
    api: ApiClient, cluster: Cluster, keys: set[tuple[str, str]]
) -> dict[tuple[str, str], client.LiveQuota | None]:
    """The quotas by namespace and name. If they are much of their namespace, one list is cheaper than a read each."""
    found: dict[tuple[str, str], client.LiveQuota | None] = {}
    for namespace, names in grouped(keys).items():
        mirrored = QUOTAS.rows(cluster).filter(key__startswith=f"{namespace}/")
        if len(names) >= _FEWEST_LISTED and mirrored.count() <= _LISTED_PER_READ * len(names):
            listed = client.read_among_all(api, namespace, set(names))
            found |= {(namespace, name): listed.get(name) for name in names}
    unread = keys - found.keys()
    return found | dict(zip(unread, concurrently(lambda key: client.read(api, *key), unread), strict=True))


def _plan(cluster: Cluster, quotas: list[Quota], operations: list[Operation]) -> ChangePlan:
    return plan_change(exclude_terminating(quotas), spec_changes(operations), pod_locations(cluster), cluster.config)


def _diff(operation: Operation) -> QuotaDiff:
    name, sides = operation.name, (operation.before, operation.after)
    return QuotaDiff(name, *(quota_from(name, spec_of(document)) if document else None for document in sides))


def _structure(quota: Quota | None) -> object:
    return quota and (quota.parent, quota.is_parent, quota.tree, quota.spec.min.keys(), quota.spec.max.keys())


def _claim_on_parent(quota: Quota | None) -> object:
    return (quota.parent, quota.min) if quota and any(quota.min.values()) else None


def _refreshed_mirror(api: ApiClient, cluster: Cluster, operations: list[Operation]) -> list[Quota] | None:
    """The mirrored quotas, with live versions of the edited ones and of the new ancestors of any that move.

    The mirror can be a moment behind other tools. The webhook accepts a cycle, and the scheduler crashes on one, so a
    move must not rely on stale parents. Returns None if the mirror lacks one of those ancestors.
    """
    quotas = {(quota.namespace, quota.name): quota for quota in Snapshot(cluster).quotas}
    new_parents = set()
    for op in operations:
        if op.before:
            key = op.before["namespace"], op.name
            quotas[key] = quota_from(op.name, spec_of(op.before), quotas[key].observed if key in quotas else None)
            if op.after and parent_in(op.before) != parent_in(op.after):
                new_parents.add(parent_in(op.after))
    created = {op.name: parent_in(op.after) for op in operations if op.after and not op.before}
    namespace_of = {name: namespace for namespace, name in sorted(quotas, reverse=True)} if new_parents else {}
    seen = {ROOT, ""}
    for name in new_parents:
        while name not in seen:
            seen.add(name)
            if name in created:
                name = created[name]
            elif name in namespace_of and (live := client.read(api, namespace_of[name], name)):
                quotas[namespace_of[name], name] = live.record
                name = live.record.parent
            else:
                return None
    return list(quotas.values())
