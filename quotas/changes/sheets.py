"""Turning the rows of a spreadsheet into the operations of one change.

A row's cells are compared with the quota as it was exported, so a stale sheet makes only its own edits.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from koordui.changes.handlers import HANDLERS
from koordui.changes.operations import Operation
from koordui.core.grouping import grouped
from koordui.core.problems import Invalid, Problem
from koordui.core.sheets import Row
from koordui.core.wording import listed
from quotas.changes.exports import changed_after, revision_in, revision_of, starting_points
from quotas.changes.operations import (
    KIND,
    apply_gpu_cards,
    quota_operation,
    spec_of,
    split_gpu_cards,
    to_document,
    with_default_namespaces,
)
from quotas.engine import fields
from quotas.engine.gpu_field import CardsBySide
from quotas.engine.records import BUILT_IN, Quota, Spec
from quotas.engine.sheet_columns import REVISION, Column
from quotas.engine.sheets import NAME, NAMESPACE, PARENT, QuotaSheet
from quotas.engine.tree import lineage, parents_of
from quotas.scope import QuotaScope

_LEFT_ALONE = (
    "Some quotas were changed or deleted after this sheet was exported, and the sheet does not edit them, so they stay "
    "as they are: {}. To go back to the sheet's version of one, empty its revision cell."
)
_NOT_PRUNED = (
    "Some quotas have no row, but they or their parents were created or changed after this sheet was exported, so they "
    "are not deleted: {}. To delete them, remove their rows from a new export."
)
_NOTE = re.compile(r"(?P<revision>[^/]*/[0-9a-f]+)(?:/(?P<time>[0-9]{1,13}))?")


@dataclass
class _Target:
    """The quota that a row is about."""

    row: Row
    name: str
    now: Spec | None
    revision: str
    """Empty unless the row was exported from this cluster."""
    exported_at: datetime | None
    base: Spec | None
    """What the cells are compared with."""
    stale: bool
    """The quota is not as it was exported."""


def import_sheet(scope: QuotaScope, source: str, data: bytes, prune: bool) -> tuple[list[Operation], list[Problem]]:
    """Returns the operations, and warnings about what was left out. Raises Invalid.

    With `prune`, the quotas in the scope that have no row are deleted, unless the sheet is older than they are.
    """
    quotas, totals = scope.records(), scope.gpu_totals()
    sheet = QuotaSheet(data, source, quotas, (row.model for row in totals.total) if totals else ())
    targets = _targets(scope, sheet, quotas)
    present = {(target.name, target.now.namespace) for target in targets if target.now}
    absent = [quota for quota in quotas if (quota.name, quota.namespace) not in present]
    _refuse_renames(sheet, targets, absent)
    edits = _edits(scope, sheet, targets)
    operations = [operation for target, edit in edits if (operation := _on_top_of_now(target, edit))]
    warnings = sheet.warnings
    if prune:
        absent = [quota for quota in absent if quota.name not in BUILT_IN]
        if newer := _newer_than_sheet(scope, targets, absent):
            warnings.append(Problem("not_pruned", "", "", _NOT_PRUNED.format(listed(newer))))
        operations += [quota_operation(quota.name, quota.spec, None) for quota in absent if quota.name not in newer]
    outdated = {target.name for target in targets if target.stale and target.base is not target.now}
    if left_alone := outdated - {target.name for target, _ in edits}:
        warnings.append(Problem("changed_since_export", "", "", _LEFT_ALONE.format(listed(left_alone))))
    return operations, warnings


def _newer_than_sheet(scope: QuotaScope, targets: list[_Target], absent: list[Quota]) -> set[str]:
    """The absent quotas that the sheet's author has not seen as they are now, with their absent descendants."""
    if not (times := [target.exported_at for target in targets if target.exported_at]):
        return set()
    parents = parents_of(absent)
    changed = changed_after(scope.cluster, parents, min(times))
    return {name for name in parents if not changed.isdisjoint(lineage(name, parents))}


def _targets(scope: QuotaScope, sheet: QuotaSheet, quotas: list[Quota]) -> list[_Target]:
    stored, targets = grouped((quota.name, quota.spec) for quota in quotas), dict[tuple[str, str], _Target]()
    for row in sheet.rows:
        name, namespace, note = (sheet.text(row, column) for column in (NAME, NAMESPACE, Column(REVISION)))
        specs = [spec for spec in stored.get(name, ()) if namespace in ("", spec.namespace)]
        if name in stored and len(specs) != 1:
            places = listed(spec.namespace for spec in stored[name])
            advice = "Say which one is meant." if specs else "A quota cannot change its namespace."
            sheet.refuse("duplicate_name", row, NAMESPACE, f"{name} is in the namespace {places}. {advice}")
            continue
        if not (parts := _NOTE.fullmatch(note)) and note:
            sheet.refuse("invalid_cell", row, Column(REVISION), "This is not the revision that was exported. Empty it.")
        now, revision = next(iter(specs), None), revision_in(scope.cluster, parts["revision"] if parts else "")
        time = datetime.fromtimestamp(int(parts["time"]) / 1000, UTC) if revision and parts and parts["time"] else None
        stale = bool(revision) and (now is None or revision_of(now) != revision)
        key = name, now.namespace if now else ""
        first = targets.setdefault(key, _Target(row, name, now, revision, time, now, stale))
        if first.row.cells != row.cells:
            sheet.refuse("duplicate_row", row, NAME, f"Row {first.row.number} is also about {name}. Keep one of them.")
    changed = {target.name: target.revision for target in targets.values() if target.stale}
    bases = starting_points(scope, changed)
    for target in targets.values():
        if target.stale and (base := bases.get(target.name)):
            target.base = spec_of(base)
    return list(targets.values())


def _refuse_renames(sheet: QuotaSheet, targets: list[_Target], absent: list[Quota]) -> None:
    """A copied row makes a new quota. But if the original row is gone, a person or a spreadsheet changed the name."""
    if new := [target for target in targets if target.revision and not target.base]:
        gone = {revision_of(quota.spec): quota.name for quota in absent}
        for target in new:
            if old := gone.get(target.revision):
                message = (
                    f"This row was exported for {old}, and a quota cannot be renamed. To create {target.name}, empty "
                    "the row's revision cell."
                )
                sheet.refuse("immutable", target.row, NAME, message)


def _edits(scope: QuotaScope, sheet: QuotaSheet, targets: list[_Target]) -> list[tuple[_Target, Operation]]:
    """For each row that was edited, the operation from its base. Raises Invalid."""
    edited, operations, cards = dict[str, _Target](), list[Operation](), dict[str, CardsBySide]()
    for target in targets:
        name, row, base = target.name, target.row, target.base
        patch = sheet.patch(row, base, scope.gpu_offer)
        if base and not patch:
            continue
        if base and not target.now:
            message = (
                f"{name} was deleted, or moved to where you have no role, after this sheet was exported. To create it "
                "again, empty this cell."
            )
            sheet.refuse("conflict", row, Column(REVISION), message)
        elif not base and not (sheet.text(row, PARENT) or "max" in patch):
            message = f"{scope.no_such_quota} Correct the name, or give {name} a parent or a max to create it."
            sheet.refuse("not_found", row, NAME, message)
        elif edited.setdefault(name, target) is not target:
            sheet.refuse("duplicate_name", row, NAME, f"One change can edit only one of the quotas named {name}.")
        else:
            try:
                plain, typed = split_gpu_cards(name, patch)
                operations.append(quota_operation(name, base, fields.apply_patch(name, base or Spec(""), plain)))
                cards |= typed
            except Invalid as invalid:
                _refuse_cells(sheet, edited, invalid)
    sheet.raise_problems()
    try:
        operations = apply_gpu_cards(scope, operations, cards)
    except Invalid as invalid:
        _refuse_cells(sheet, edited, invalid)
        sheet.raise_problems()
    parents = scope.named(sheet.text(target.row, PARENT) for target in edited.values() if not target.base)
    return [(edited[edit.name], edit) for edit in with_default_namespaces(operations, parents)]


def _refuse_cells(sheet: QuotaSheet, targets: Mapping[str, _Target], invalid: Invalid) -> None:
    for problem in invalid.problems:
        field, _, key = problem.field.partition(".")
        sheet.refuse(problem.code, targets[problem.object].row, Column(field, key), problem.message)


def _on_top_of_now(target: _Target, edit: Operation) -> Operation | None:
    """None if the quota is already as the row says."""
    handler, now = HANDLERS[KIND], to_document(target.now)
    operation, conflicts = handler.rebase(edit, now)
    if handler.same(now, operation.after):
        return None
    # If the history lacks the exported quota, any cell that differs may undo someone's edit.
    unknown_base = target.stale and target.base is target.now
    imported = (target.revision, edit.after) if target.revision else None
    return replace(operation, overwrites=bool(now and (conflicts or unknown_base)), imported=imported)
