"""The errors, warnings and hints that ``quotas/editor.js`` shows beside an editor's inputs."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from koordui.changes.preview import ChangePreview
from koordui.core.problems import Problem
from koordui.core.quantity import QuantityError
from koordui.core.resources import subtract, total
from quotas.changes.operations import spec_of
from quotas.engine.amounts import format_amounts
from quotas.engine.records import ROOT, Spec, quota_from
from quotas.engine.typos import describe_quantity, typos_in_specs
from quotas.engine.webhook import written_min
from quotas.forms.editors import AmountInput, ScopedForm
from quotas.scope import QuotaScope

MOST_NOTES = 200


def field_notes(form: ScopedForm, preview: ChangePreview, parents: Collection[tuple[str, str]]) -> list[dict[str, str]]:
    """For each pair in `parents`, the second quota's min gets a hint of how much min the first has left to assign."""
    warnings = [*preview.forbidden, *preview.warnings] if preview.requested else [*_typos(form.amounts())]
    groups = {
        "bad": preview.errors[:MOST_NOTES],
        "warn": warnings[:MOST_NOTES],
        "hint": _unassigned(form.scope, preview, parents) if parents else (),
        "meaning": _meanings(form.amounts()),
    }
    return [
        {"tone": tone, "quota": problem.object, "field": problem.field, "message": problem.message}
        for tone, problems in groups.items()
        for problem in problems
        if problem.field
    ]


def _typos(amounts: Iterable[AmountInput]) -> Iterator[Problem]:
    """Checks each amount alone, for when errors keep the form from being previewed."""
    for name, side, key, text in amounts:
        if side in ("min", "max"):
            yield from typos_in_specs({name: replace(Spec(""), **{side: {key: text}})})


def _meanings(amounts: Iterable[AmountInput]) -> Iterator[Problem]:
    for name, side, key, text in amounts:
        with suppress(QuantityError):
            # A budget is in whole cards.
            if (words := describe_quantity("nvidia.com/gpu" if side == "budgets" else key, text)) != text:
                yield Problem("meaning", name, f"{side}.{key}", words)


def _unassigned(scope: QuotaScope, preview: ChangePreview, parents: Iterable[tuple[str, str]]) -> Iterator[Problem]:
    quotas = {quota.name: quota for quota in scope.records()}
    quotas |= {op.name: quota_from(op.name, spec_of(op.after)) for op in preview.operations if op.after}
    for parent, name in parents:
        if parent == ROOT or parent not in quotas or not quotas[parent].is_parent:
            continue
        own = written_min(quotas[parent])
        assigned = total(written_min(quota) for quota in quotas.values() if quota.parent == parent)
        for key, room in subtract(own, assigned).items():
            if room > 0 and key in own:
                message = f"The {key} min of {parent} has {format_amounts(key, room, 0)[0]} left for its children."
                yield Problem("room", name, f"min.{key}", message)
            elif room == 0 and key in own:
                yield Problem("room", name, f"min.{key}", f"All of {parent}'s {key} min is assigned to its children.")
