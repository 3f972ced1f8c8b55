"""The handler of the kind ``quota``, whose document is a `Spec`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import REVIEWER, Handler, Provenance
from koordui.changes.merge import Merge, merge_patch
from koordui.changes.operations import Document, Locks, Operation
from koordui.cluster.client import ApiClient, LiveObject, decode
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.core.resources import format_resources, parse_resources
from quotas import permissions, snapshot
from quotas.changes import audit, client, namespaces
from quotas.changes.operations import (
    KIND,
    change_of,
    operation,
    operations_for,
    parent_in,
    parse_edits,
    spec_of,
    to_document,
)
from quotas.changes.preview import errors, review
from quotas.engine import fields
from quotas.engine.manifests import quota_manifest
from quotas.engine.plan import name_taken, plan_change
from quotas.engine.records import ELASTIC_QUOTA, ROOT, Quota, quota_from, with_users_keys
from quotas.reconcile import identities
from quotas.redact import WITHHELD
from quotas.scope import QuotaScope
from quotas.snapshot import exclude_terminating, quotas_by_name
from quotas.watches import QUOTAS


def tree_locks(operation: Operation) -> Locks:
    name = operation.name
    before, after = (quota_from(name, spec_of(side)) if side else None for side in (operation.before, operation.after))
    parents = {quota.parent for quota in (before, after) if quota} - {ROOT}
    locks: Locks = {}
    if _shape(before) != _shape(after):
        locks |= {f"shape/{parent}": False for parent in parents} | {f"shape/{name}": True}
    # A parent and its children share one sum of mins.
    if _share(before) != _share(after):
        locks |= {f"mins/{family}": True for family in (name, *parents)}
    # Two moves can close a cycle wherever they are.
    if before and after and before.parent != after.parent:
        locks["moves"] = True
    old, new = (set(quota.namespaces if quota else ()) for quota in (before, after))
    return locks | {f"namespace/{namespace}": True for namespace in old ^ new}


def _shape(quota: Quota | None) -> object:
    return quota and (quota.parent, quota.is_parent, quota.tree, quota.spec.min.keys(), quota.spec.max.keys())


def _share(quota: Quota | None) -> object:
    return (quota.parent, quota.min) if quota and any(quota.min.values()) else None


class QuotaHandler(Handler[Quota]):
    kind = KIND
    source = QUOTAS
    preview_template = "quotas/editor/preview.html"
    loan_harms = ("under_use", "pods_escape", "recreated")
    withheld = WITHHELD

    def documents(self, record: Quota) -> Mapping[str, Document]:
        return {} if record.observed.deleting else {record.name: to_document(record.spec)}

    def provenance(self, record: Quota) -> Provenance:
        return Provenance(record.observed.writer, record.observed.gitops)

    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, Quota]:
        return {name: quotas[0] for name, quotas in quotas_by_name(cluster, names).items()}

    def targets(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, Quota]:
        homes = {op.name: op.before["namespace"] for op in operations if op.before}
        return {
            name: next((quota for quota in quotas if quota.namespace == homes.get(name)), quotas[0])
            for name, quotas in quotas_by_name(cluster, (op.name for op in operations)).items()
        }

    def is_damaged(self, record: Quota) -> bool:
        return bool(record.observed.malformed)

    def normalize(self, document: dict[str, Any]) -> object:
        return document | {side: format_resources(parse_resources(document.get(side, {}))) for side in ("min", "max")}

    def merge(self, operation: Operation, now: Document) -> tuple[Document, list[str]]:
        name = operation.name
        if not (operation.before and operation.after and now):
            return operation.after, [""]
        versions = [self.present(name, side) for side in (operation.before, operation.after, now)]
        merged = Merge(versions, normalize=fields.amount_at)
        return to_document(fields.patched(name, spec_of(now), merge_patch(versions[2], merged.value))), merged.conflicts

    def conflict(self, operation: Operation, now: Document, fields: list[str]) -> Problem:
        if now and operation.after and not operation.before and now["namespace"] != operation.after["namespace"]:
            return name_taken(operation.name, now["namespace"])
        return super().conflict(operation, now, fields)

    def restore_pinned(self, document: dict[str, Any], now: Document) -> dict[str, Any]:
        """Other tools may add labels and annotations to a pinned quota."""
        return msgspec.to_builtins(with_users_keys(spec_of(document), spec_of(now))) if now else document

    def present(self, name: str, document: dict[str, Any]) -> Any:
        return fields.present(name, spec_of(document))

    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        return quota_manifest(name, spec_of(document))

    def url(self, cluster: str, name: str) -> str:
        return reverse("quota", args=[cluster, name])

    def audit_scopes(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, str]:
        return audit.scopes(cluster, operations)

    def replaced_names(self, cluster: Cluster, change_id: int) -> Collection[str]:
        return audit.replaced(cluster, change_id)

    def upgrade_record(self, old: Quota, new: Quota) -> Quota:
        return old if old.observed.has_users_keys else replace(old, spec=with_users_keys(old.spec, new.spec))

    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        return operations_for(access, cluster, parse_edits(requests))

    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        return permissions.check_write(access, cluster, operations, role, after)

    def left_after_loan(self, document: dict[str, Any]) -> Document:
        """It may have pods by then, which would keep it from being deleted."""
        spec = spec_of(document)
        patch = {"min": dict.fromkeys(spec.min, "0"), "namespaces": [], "allow_lent": True}
        emptied: Document = msgspec.to_builtins(fields.patched("", spec, patch))
        return emptied

    def visible_names(self, access: Access, cluster: Cluster, names: Collection[str]) -> Collection[str]:
        return QuotaScope(access, cluster).named(names).keys()

    def validate(self, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
        return errors(cluster, operations)

    def locks(self, operation: Operation) -> Locks:
        return super().locks(operation) | tree_locks(operation)

    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[Quota] | None:
        homes = dict.fromkeys(side["namespace"] for side in (operation.before, operation.after) if side)
        live = next(filter(None, (client.read(api, namespace, operation.name) for namespace in homes)), None)
        return None if live and identities.was_replaced(cluster, operation, live.record) else live

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        return steps(api, cluster, operations, mirror_current)

    def send(self, api: ApiClient, step: Operation, live: LiveObject[Quota] | None) -> LiveObject[Quota] | None:
        if step.after and not step.before:
            return client.create(api, step.name, spec_of(step.after))
        assert isinstance(live, client.LiveQuota)
        if step.after:
            return client.update(api, live, spec_of(step.after))
        client.delete(api, live)
        return None


REVIEWER.review = review


Quotas = dict[str, Quota]
"""By ``namespace/name``."""


def steps(api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool) -> list[Operation]:
    """Raises Invalid."""
    namespaces.require(api, operations)
    quotas = _from_mirror(api, cluster, operations) if mirror_current else _listed(api)
    plan = plan_change(
        exclude_terminating(quotas.values()), change_of(operations), snapshot.pod_locations(cluster), cluster.setup
    )
    return [operation(step.name, step.before, step.after) for step in plan.steps]


def _listed(api: ApiClient) -> Quotas:
    found = (decode(ELASTIC_QUOTA, item) for page in api.pages(QUOTAS.path) for item in page.items)
    return {live.metadata.key: live.record for live in found}


def _from_mirror(api: ApiClient, cluster: Cluster, operations: list[Operation]) -> Quotas:
    """The mirror can be a moment behind other tools, so what matters most is taken from the cluster."""
    quotas = {f"{quota.namespace}/{quota.name}": quota for quota in snapshot.Snapshot(cluster).quotas}
    new_parents = set()
    for op in operations:
        if op.before:
            key = f"{op.before['namespace']}/{op.name}"
            quotas[key] = quota_from(op.name, spec_of(op.before), quotas[key].observed if key in quotas else None)
        if op.before and op.after and parent_in(op.before) != parent_in(op.after):
            new_parents.add(parent_in(op.after))
    created = {op.name: parent_in(op.after) for op in operations if op.after and not op.before}
    return quotas if _refresh_ancestors(api, quotas, new_parents, created) else _listed(api)


def _refresh_ancestors(api: ApiClient, quotas: Quotas, names: set[str], created: dict[str, str]) -> bool:
    """The webhook lets a cycle through, and the scheduler dies of it. False if the mirror lacks an ancestor."""
    homes = {quota.name: quota.namespace for _, quota in sorted(quotas.items(), reverse=True)} if names else {}
    seen = {ROOT, ""}
    for name in names:
        while name not in seen:
            seen.add(name)
            if name in created:
                name = created[name]
            elif name in homes and (live := client.read(api, homes[name], name)):
                quotas[live.metadata.key] = live.record
                name = live.record.parent
            else:
                return False
    return True
