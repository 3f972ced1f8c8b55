"""Building the operations of a quota change. A quota's document is its `Spec` as plain JSON."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from koordui.changes.handlers import HANDLERS
from koordui.changes.operations import Document, Operation, conflict_problem
from koordui.core.problems import Invalid, Problem
from koordui.core.wording import listed
from koordui.web.errors import RequestRefused
from quotas.changes.gpu_cards import with_gpu_cards
from quotas.engine import fields, gpu_field
from quotas.engine.records import PARENT, ROOT, Quota, Spec, quota_from
from quotas.engine.tree import lineage, subtrees
from quotas.scope import QuotaScope

KIND = "quota"


def to_document(spec: Spec | None) -> Document:
    document: Document = msgspec.to_builtins(spec)
    return document


def spec_of(document: dict[str, Any]) -> Spec:
    return msgspec.convert(document, Spec)


def parent_in(document: Mapping[str, Any]) -> str:
    return document.get("labels", {}).get(PARENT) or ROOT


def quota_operation(name: str, before: Spec | None, after: Spec | None) -> Operation:
    return Operation(KIND, name, to_document(before), to_document(after))


def recreates(operation: Operation) -> bool:
    """A quota can move to another namespace only by being deleted and created again."""
    return bool(operation.before and operation.after and operation.before["namespace"] != operation.after["namespace"])


def spec_changes(operations: Iterable[Operation]) -> dict[str, Spec | None]:
    """The operations as the engine takes them: a new spec by name, and None by ``namespace/name`` for a deletion."""
    changes: dict[str, Spec | None] = {}
    for operation in operations:
        if operation.before and (operation.after is None or recreates(operation)):
            changes[f"{operation.before['namespace']}/{operation.name}"] = None
        if operation.after:
            changes[operation.name] = spec_of(operation.after)
    return changes


class QuotaEdit(Struct, forbid_unknown_fields=True):
    """A request to create, update or delete one quota. This is also the JSON that ``changes/`` takes."""

    action: Literal["create", "update", "delete"]
    name: str
    kind: str = KIND
    namespace: str = ""
    """If two quotas have this name, it says which one is meant."""
    revision: str | None = None
    recursive: bool = False
    fields: dict[str, Any] = {}

    def __post_init__(self) -> None:
        unused = {
            "revision": self.revision is not None and self.action == "create",
            "fields": self.fields and self.action == "delete",
            "recursive": self.recursive and self.action != "delete",
        }
        if member := next((member for member, given in unused.items() if given), None):
            raise ValueError(f"The action {self.action} does not take `{member}`")


def read_edits(requests: list[dict[str, Any]]) -> list[QuotaEdit]:
    """Raises Invalid."""
    try:
        return msgspec.convert(requests, list[QuotaEdit])
    except msgspec.ValidationError as error:
        raise Invalid(
            [Problem("invalid", "", "operations", f"An operation on a quota is not valid: {error}.")]
        ) from None


def operations_for(scope: QuotaScope, edits: list[QuotaEdit]) -> list[Operation]:
    """Raises Invalid, with the problems of all the edits."""
    parents = {parent for edit in edits if isinstance(parent := edit.fields.get("parent"), str)}
    stored = scope.named(parents | {edit.name for edit in edits})
    operations, problems, cards = [], [], dict[str, gpu_field.CardsBySide]()
    for edit in edits:
        try:
            plain, typed = split_gpu_cards(edit.name, edit.fields)
            operations.append(_operation_for(scope, replace(edit, fields=plain), stored))
            cards |= typed
        except Invalid as invalid:
            if isinstance(invalid, RequestRefused) and invalid.status == 409:
                raise
            problems += invalid.problems
    if problems:
        raise Invalid(problems)
    operations = with_default_namespaces(apply_gpu_cards(scope, operations, cards), stored)
    # If another quota has the same name, the children stay with that one.
    deleted_roots = {edit.name for edit in edits if edit.recursive and len(stored[edit.name]) == 1}
    return operations + (_delete_descendants(scope, operations, deleted_roots) if deleted_roots else [])


def split_gpu_cards(name: str, patch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, gpu_field.CardsBySide]]:
    """The patch without the GPUs field, and that field by the quota's name if the patch has it. Raises Invalid."""
    plain = {field: value for field, value in patch.items() if field != gpu_field.FIELD}
    return plain, {name: gpu_field.read_cards(name, patch[gpu_field.FIELD])} if gpu_field.FIELD in patch else {}


def apply_gpu_cards(
    scope: QuotaScope, operations: list[Operation], cards: Mapping[str, gpu_field.CardsBySide]
) -> list[Operation]:
    """Raises Invalid."""
    if not cards:
        return operations
    edits = {op.name: (spec_of(op.before) if op.before else None, spec_of(op.after)) for op in operations if op.after}
    specs = with_gpu_cards(scope, edits, cards)
    return [
        replace(op, after=to_document(specs[op.name])) if op.after and op.name in specs else op for op in operations
    ]


def find_target(scope: QuotaScope, edit: QuotaEdit, stored: Mapping[str, list[Quota]]) -> Quota:
    """The quota that an update or a deletion is for. `stored` comes from `scope.named`. Raises RequestRefused."""
    name = edit.name
    candidates = [quota for quota in stored.get(name, ()) if edit.namespace in ("", quota.namespace)]
    if not candidates:
        place = f" in namespace {edit.namespace}" if edit.namespace else ""
        message = f"The quota {name} does not exist{place}{'' if scope.whole else ', or you have no role on it'}."
        raise RequestRefused.because(404, "not_found", message, object=name)
    if len(candidates) > 1 and edit.action == "delete":
        places = listed(quota.namespace for quota in candidates)
        message = f"Several namespaces have a quota named {name} ({places}). Give the namespace of the one to delete."
        raise RequestRefused.because(400, "duplicate_name", message, object=name, field="namespace")
    return candidates[0]


def _operation_for(scope: QuotaScope, edit: QuotaEdit, stored: Mapping[str, list[Quota]]) -> Operation:
    if edit.action == "create":
        return quota_operation(edit.name, None, fields.apply_patch(edit.name, Spec(edit.namespace), edit.fields))
    before = find_target(scope, edit, stored).spec
    after = fields.apply_patch(edit.name, before, edit.fields) if edit.action == "update" else None
    operation = replace(quota_operation(edit.name, before, after), exact=edit.revision is not None)
    if edit.revision is not None and edit.revision.strip('"') != HANDLERS[KIND].revision(operation.before):
        raise RequestRefused(409, [conflict_problem(operation)])
    return operation


def with_default_namespaces(operations: list[Operation], stored: Mapping[str, list[Quota]]) -> list[Operation]:
    """A new quota without a namespace gets that of its parent, which may be new too, or else ``default``."""
    written = {operation.name: operation.after for operation in operations if operation.after}
    namespaces = {name: quotas[0].namespace for name, quotas in stored.items() if name != ROOT}
    namespaces |= {name: after["namespace"] for name, after in written.items() if after["namespace"]}
    parents = {name: parent_in(after) for name, after in written.items()}

    def with_namespace(operation: Operation) -> Operation:
        if not operation.after or operation.after["namespace"]:
            return operation
        ancestors = (parents[name] for name in lineage(operation.name, parents))
        namespace = next((namespaces[name] for name in ancestors if name in namespaces), "default")
        return replace(operation, after=operation.after | {"namespace": namespace})

    return list(map(with_namespace, operations))


def _delete_descendants(scope: QuotaScope, operations: list[Operation], deleted_roots: set[str]) -> list[Operation]:
    """Deletes what is still below `deleted_roots`, once the other operations have moved quotas away."""
    quotas = sorted(scope.records(), key=lambda quota: quota.name)
    moved = {op.name: quota_from(op.name, spec_of(op.after)) for op in operations if op.after}
    below = subtrees((moved.get(quota.name, quota) for quota in quotas), deleted_roots) - {op.name for op in operations}
    return [quota_operation(quota.name, quota.spec, None) for quota in quotas if quota.name in below]
