"""The handler of the kind ``quota``, whose document is a `Spec`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import outside_edits
from koordui.changes.handlers import REVIEWER, Handler, Provenance
from koordui.changes.merge import Merge, merge_patch
from koordui.changes.operations import Document, Locks, Operation
from koordui.cluster.client import Api, Live
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.core.resources import parse_list, spell_list
from quotas import permissions
from quotas.changes import audit, client, recheck
from quotas.changes import operations as drafts
from quotas.changes.documents import KIND, quotas_by_name, spec_of, to_document
from quotas.changes.locks import tree_locks
from quotas.changes.review import errors, review
from quotas.engine import fields
from quotas.engine.change import name_taken
from quotas.engine.export import quota_manifest
from quotas.engine.records import Quota, with_users_keys
from quotas.reconcile import identities
from quotas.scope import WITHHELD, QuotaScope
from quotas.watches import QUOTAS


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

    def damaged(self, record: Quota) -> bool:
        return bool(record.observed.malformed)

    def comparable(self, to_document: dict[str, Any]) -> object:
        return to_document | {side: spell_list(parse_list(to_document.get(side, {}))) for side in ("min", "max")}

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

    def pinned(self, to_document: dict[str, Any], now: Document) -> dict[str, Any]:
        """Other tools may add labels and annotations to a pinned quota."""
        return msgspec.to_builtins(with_users_keys(spec_of(to_document), spec_of(now))) if now else to_document

    def present(self, name: str, to_document: dict[str, Any]) -> Any:
        return fields.present(name, spec_of(to_document))

    def manifest(self, cluster: Cluster, name: str, to_document: dict[str, Any]) -> dict[str, Any]:
        return quota_manifest(name, spec_of(to_document))

    def url(self, cluster: str, name: str) -> str:
        return reverse("quota", args=[cluster, name])

    def scopes(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, str]:
        return audit.scopes(cluster, operations)

    def replaced(self, cluster: Cluster, change_id: int) -> Collection[str]:
        return audit.replaced(cluster, change_id)

    def with_same_fields(self, old: Quota, new: Quota) -> Quota:
        return old if old.observed.has_users_keys else replace(old, spec=with_users_keys(old.spec, new.spec))

    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        return drafts.operations_for(access, cluster, drafts.parse_edits(requests))

    def authorise(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        return permissions.check_write(access, cluster, operations, role, after)

    def emptied(self, to_document: dict[str, Any]) -> Document:
        """It may have pods by then, which would keep it from being deleted."""
        spec = spec_of(to_document)
        patch = {"min": dict.fromkeys(spec.min, "0"), "namespaces": [], "allow_lent": True}
        emptied: Document = msgspec.to_builtins(fields.patched("", spec, patch))
        return emptied

    def visible(self, access: Access, cluster: Cluster, names: Collection[str]) -> Collection[str]:
        return QuotaScope(access, cluster).named(names).keys()

    def errors(self, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
        return errors(cluster, operations)

    def locks(self, operation: Operation) -> Locks:
        return super().locks(operation) | tree_locks(operation)

    def fetch(self, api: Api, cluster: Cluster, operation: Operation) -> Live[Quota] | None:
        homes = dict.fromkeys(side["namespace"] for side in (operation.before, operation.after) if side)
        live = next(filter(None, (client.read(api, namespace, operation.name) for namespace in homes)), None)
        return None if live and identities.is_another(cluster, operation, live.record) else live

    def plan(self, api: Api, cluster: Cluster, operations: list[Operation], mirror_current: bool) -> list[Operation]:
        return recheck.steps(api, cluster, operations, mirror_current)

    def send(self, api: Api, step: Operation, live: Live[Quota] | None) -> Live[Quota] | None:
        if step.after and not step.before:
            return client.create(api, step.name, spec_of(step.after))
        assert isinstance(live, client.LiveQuota)
        if step.after:
            return client.update(api, live, spec_of(step.after))
        client.delete(api, live)
        return None


outside_edits.register(QuotaHandler())
REVIEWER.review = review
