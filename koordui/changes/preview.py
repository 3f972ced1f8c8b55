"""Working out what a change would do, without writing anything: rebase it, authorise it, validate it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes import loan_checks
from koordui.changes.handlers import HANDLERS, Handler, check_write, edit_digest, group_by_handler, is_reversible
from koordui.changes.models import Change, Pin, Schedule
from koordui.changes.operations import Operation, conflict_problem
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem, ValidationResult
from koordui.core.yaml_documents import dump_yaml
from koordui.web.errors import RequestRefused


@dataclass
class ChangePreview:
    """What a change would do. It holds nothing that its user may not see."""

    access: Access | None
    """None if koordui makes the change by itself."""
    cluster: Cluster
    operations: list[Operation] = field(default_factory=list)
    """As they would be applied: with defaults filled in, and without those that change nothing."""
    validation: ValidationResult = field(default_factory=ValidationResult)
    effects: dict[str, Any] = field(default_factory=dict)
    """By kind, what would follow from the change. REST returns it, and `Handler.preview_template` shows it."""
    requested: list[Operation] = field(default_factory=list)
    """The operations as they were submitted."""
    conflicts: list[Problem] = field(default_factory=list)
    """The fields that someone else has changed since the author saw them."""
    conflicting: list[Operation] = field(default_factory=list)
    """The operations that have such fields, starting from the present values."""
    forbidden: list[Problem] = field(default_factory=list)
    """Why the user may only propose the change."""
    expires_at: datetime | None = None
    ends_with: Change | None = None
    """The running loan that the change depends on, if `expires_at` comes from it."""
    starts_at: datetime | None = None
    schedule: Schedule | None = None
    """If this is the preview of one window, the schedule. It need not be stored yet."""
    ending: dict[str, Any] = field(default_factory=dict)
    """For a loan, by kind, what would follow from its end."""

    @property
    def errors(self) -> list[Problem]:
        return self.conflicts or self.validation.errors

    @property
    def harms(self) -> list[Problem]:
        return self.validation.harms

    @property
    def warnings(self) -> list[Problem]:
        return self.validation.warnings

    @property
    def needs_approval(self) -> bool:
        return self.access is not None and (bool(self.forbidden) or self.cluster.require_approval)

    @cached_property
    def digest(self) -> str:
        return edit_digest(self.operations)

    @property
    def effect_templates(self) -> list[tuple[str, Any]]:
        return [(HANDLERS[kind].preview_template, effect) for kind, effect in self.effects.items() if effect]

    @property
    def ending_templates(self) -> list[tuple[str, Any]]:
        return [(HANDLERS[kind].ending_template, ending) for kind, ending in self.ending.items()]

    @cached_property
    def manifests(self) -> str:
        """The YAML to commit for those edited objects that a GitOps tool manages."""
        managed = {harm.object for harm in self.harms if harm.code == "gitops"}
        manifests = [
            HANDLERS[operation.kind].manifest(self.cluster, operation.name, operation.after)
            for operation in self.operations
            if operation.name in managed and operation.after
        ]
        return dump_yaml(manifests) if manifests else ""

    def details(self) -> dict[str, Any]:
        """The JSON members that a dry run and a refusal both have."""
        return {"harms": self.harms, "warnings": self.warnings, "preview": self.effects}

    def raise_for_errors(self) -> None:
        if self.conflicts:
            raise RequestRefused(409, self.conflicts)
        if self.errors:
            raise RequestRefused(400, self.errors, **self.details())


Assessor = Callable[[Access | None, Cluster, list[Operation]], ChangePreview]
"""Validates operations of all kinds together. It fills in the preview's operations, validation and effects."""
_assess: Assessor


def register_assessor(assessor: Assessor) -> None:
    """The app that knows every kind calls this from its ``ready()``."""
    global _assess
    _assess = assessor


def preview_change(
    access: Access | None,
    cluster: Cluster,
    requested: list[Operation],
    expires_at: datetime | None = None,
    ends_with: Change | None = None,
) -> ChangePreview:
    """Raises RequestRefused if the user may not even see the objects. Any other problem is in the result."""
    if cluster.seen is None:
        message = f"koordui has not read cluster {cluster.name} yet. Try again shortly."
        raise RequestRefused.because(409, "not_synced", message)
    rebased = [
        item for handler, group in group_by_handler(requested).items() for item in _rebase(handler, cluster, group)
    ]
    current = [item.operation for item in rebased]
    # This comes first, because a conflict or an error would reveal something about a hidden object.
    if access:
        _require_viewer(access, cluster, requested)
        if current != requested:
            _require_viewer(access, cluster, current)

    conflicts = [item.conflict for item in rebased if item.conflict]
    operations = [item.operation for item in rebased if item.changes_something]
    preview = _assess(access, cluster, operations) if operations and not conflicts else ChangePreview(access, cluster)
    preview.requested, preview.expires_at, preview.ends_with = requested, expires_at, ends_with
    preview.conflicts, preview.conflicting = conflicts, [item.operation for item in rebased if item.conflict]
    preview.forbidden = check_write(access, cluster, current, Role.EDITOR) if access else []
    preview.harms.extend(_overwrite_harms(preview.operations))
    if preview.harms:
        preview.validation.edit = preview.digest

    if not is_reversible(requested):
        if expires_at:
            message = "An eviction cannot be undone, so it cannot have an end time."
            preview.validation.errors.append(Problem("irreversible", "", "expires_at", message))
        return preview
    if expires_at and not operations:
        preview.validation.errors += loan_checks.repeated_loan_errors(cluster, requested, expires_at)
    if preview.operations and not preview.errors:
        terms = loan_checks.loan_terms(access, cluster, preview.operations, expires_at, ends_with, preview.forbidden)
        preview.expires_at, preview.ends_with, preview.forbidden = terms.expires_at, terms.ends_with, terms.forbidden
        preview.validation.extend(terms.validation)
        preview.warnings.extend(_unpin_warnings(cluster, preview.operations))
        for handler, group in group_by_handler(preview.operations).items():
            preview.warnings.extend(handler.warnings(cluster, group))
    return preview


class _Rebased(NamedTuple):
    operation: Operation
    conflict: Problem | None
    changes_something: bool


def _rebase(handler: Handler[Any], cluster: Cluster, operations: list[Operation]) -> Iterator[_Rebased]:
    """Makes each operation's edits on top of the object as the mirror has it now."""
    if len({operation.name for operation in operations}) < len(operations):
        raise RequestRefused.because(400, "repeated", f"A change can name each {handler.kind} only once.")
    records = handler.targets(cluster, operations)
    for operation in operations:
        record = records.get(operation.name)
        now = handler.documents(record).get(operation.name) if record else None
        rebased, conflict = handler.rebase_or_conflict(operation, now)
        if operation.before is None and now and (conflict or handler.same(now, operation.after)):
            rebased, conflict = operation, conflict or conflict_problem(operation)
        repairs = bool(record and handler.is_damaged(record))
        yield _Rebased(rebased, conflict, repairs or not handler.same(rebased.before, rebased.after))


def _require_viewer(access: Access, cluster: Cluster, operations: list[Operation]) -> None:
    if problems := check_write(access, cluster, operations, Role.VIEWER):
        raise RequestRefused(403, problems)


def _overwrite_harms(operations: list[Operation]) -> Iterator[Problem]:
    for name in (operation.name for operation in operations if operation.overwrites):
        message = f"Someone has since edited the same fields of {name}, and this overwrites that later edit."
        yield Problem("overwrites", name, "", message)


def _unpin_warnings(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    deleted = {operation.key for operation in operations if operation.after is None}
    pinned = Pin.objects.filter(cluster=cluster).values_list("kind", "name") if deleted else ()
    return [
        Problem("unpins", name, "", f"{name} is pinned. Deleting it removes the pin too.")
        for _, name in sorted(deleted.intersection(pinned))
    ]
