"""From what people and scripts ask for to operations."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.changes.handlers import HANDLERS
from koordui.changes.operations import Document, Operation, conflict_problem
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem
from koordui.core.wording import listed
from koordui.web.errors import RequestRefused
from quotas.engine import fields
from quotas.engine.records import PARENT, ROOT, Quota, Spec, quota_from
from quotas.engine.tree import lineage, subtrees
from quotas.scope import QuotaScope

KIND = "quota"


def to_document(spec: Spec | None) -> Document:
    built: Document = msgspec.to_builtins(spec)
    return built


def spec_of(document: dict[str, Any]) -> Spec:
    return msgspec.convert(document, Spec)


def operation(name: str, before: Spec | None, after: Spec | None) -> Operation:
    return Operation(KIND, name, to_document(before), to_document(after))


def recreates(operation: Operation) -> bool:
    """A quota gets into another namespace only by being deleted and created."""
    return bool(operation.before and operation.after and operation.before["namespace"] != operation.after["namespace"])


def change_of(operations: Iterable[Operation]) -> dict[str, Spec | None]:
    change: dict[str, Spec | None] = {}
    for each in operations:
        if each.before and (each.after is None or recreates(each)):
            change[f"{each.before['namespace']}/{each.name}"] = None
        if each.after:
            change[each.name] = spec_of(each.after)
    return change


def parent_in(document: Mapping[str, Any]) -> str:
    return document.get("labels", {}).get(PARENT) or ROOT


class QuotaEdit(Struct, forbid_unknown_fields=True):
    """One operation of a change, as ``changes/`` takes it."""

    action: Literal["create", "update", "delete"]
    name: str
    kind: str = KIND
    namespace: str = ""
    """Picks one of two quotas that share a name."""
    revision: str | None = None
    recursive: bool = False
    fields: dict[str, Any] = {}

    def __post_init__(self) -> None:
        needless = {
            "revision": self.revision is not None and self.action == "create",
            "fields": self.fields and self.action == "delete",
            "recursive": self.recursive and self.action != "delete",
        }
        if member := next((member for member, given in needless.items() if given), None):
            raise ValueError(f"To {self.action} a quota takes no `{member}`")


def find_target(wish: QuotaEdit, found: Mapping[str, list[Quota]], whole: bool) -> Quota:
    """The quota that an update or a deletion means. `whole` is that of the user's scope. Raises Refused."""
    name = wish.name
    candidates = [quota for quota in found.get(name, ()) if wish.namespace in ("", quota.namespace)]
    if not candidates:
        place = f" in namespace {wish.namespace}" if wish.namespace else ""
        message = f"The quota {name} does not exist{place}{'' if whole else ', or you have no role on it'}."
        raise RequestRefused.because(404, "not_found", message, object=name)
    if len(candidates) > 1 and wish.action == "delete":
        places = listed(quota.namespace for quota in candidates)
        message = f"Quotas named {name} live in several namespaces ({places}). Give the namespace of the one to delete."
        raise RequestRefused.because(400, "duplicate_name", message, object=name, field="namespace")
    return candidates[0]


def parse_edits(requests: list[dict[str, Any]]) -> list[QuotaEdit]:
    try:
        return msgspec.convert(requests, list[QuotaEdit])
    except msgspec.ValidationError as error:
        raise Invalid(
            [Problem("invalid", "", "operations", f"Cannot read an operation on a quota: {error}.")]
        ) from None


def operations_for(access: Access, cluster: Cluster, wishes: list[QuotaEdit]) -> list[Operation]:
    """Raises Invalid, with the problems of all the wishes."""
    parents = {parent for wish in wishes if isinstance(parent := wish.fields.get("parent"), str)}
    scope = QuotaScope(access, cluster)
    found = scope.named(parents | {wish.name for wish in wishes})
    operations, problems = [], []
    for wish in wishes:
        try:
            operations.append(_operation(wish, found, scope.whole))
        except Invalid as invalid:
            if isinstance(invalid, RequestRefused) and invalid.status == 409:
                raise
            problems += invalid.problems
    if problems:
        raise Invalid(problems)
    _settle_namespaces(operations, found)
    # A namesake that stays keeps the children.
    felled = {wish.name for wish in wishes if wish.action == "delete" and wish.recursive and len(found[wish.name]) == 1}
    return operations + (_descendants(scope, operations, felled) if felled else [])


def _operation(wish: QuotaEdit, found: Mapping[str, list[Quota]], whole: bool) -> Operation:
    if wish.action == "create":
        return operation(wish.name, None, fields.merge(wish.name, Spec(wish.namespace), wish.fields))
    before = find_target(wish, found, whole).spec
    after = fields.merge(wish.name, before, wish.fields) if wish.action == "update" else None
    made = replace(operation(wish.name, before, after), exact=wish.revision is not None)
    if wish.revision is not None and wish.revision.strip('"') != HANDLERS[KIND].revision(to_document(before)):
        raise RequestRefused(409, [conflict_problem(made)])
    return made


def _settle_namespaces(operations: list[Operation], found: Mapping[str, list[Quota]]) -> None:
    """A new quota that names no namespace lives in its parent's, which may be new too, or else in ``default``."""
    written = {op.name: op.after for op in operations if op.after}
    homes = {name: quotas[0].namespace for name, quotas in found.items() if name != ROOT}
    homes |= {name: after["namespace"] for name, after in written.items() if after["namespace"]}
    parents = {name: parent_in(after) for name, after in written.items()}
    for name, after in written.items():
        if not after["namespace"]:
            above = (parents[each] for each in lineage(name, parents))
            after["namespace"] = next((homes[each] for each in above if each in homes), "default")


def _descendants(scope: QuotaScope, operations: list[Operation], felled: set[str]) -> list[Operation]:
    """Deletions of what is still below the felled quotas once the operations have moved others away."""
    quotas = scope.records()
    moved = {op.name: quota_from(op.name, spec_of(op.after)) for op in operations if op.after}
    below = subtrees((moved.get(quota.name, quota) for quota in quotas), felled) - {op.name for op in operations}
    return [
        operation(quota.name, quota.spec, None) for quota in sorted(quotas, key=lambda q: q.name) if quota.name in below
    ]
