"""The errors, warnings and hints that ``quotas/editor.js`` shows beside an editor's inputs."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from koordui.changes.preview import ChangePreview
from koordui.core.problems import Problem
from koordui.core.quantity import QuantityError
from koordui.core.resources import subtract, total
from quotas.changes.gpu_cards import why_not_added
from quotas.changes.operations import spec_of
from quotas.engine.amounts import format_amounts
from quotas.engine.gpu_field import FIELD, MEASURED_NAMES, SIDES, cards_in, unlimited_names
from quotas.engine.gpu_limits import sorted_gpu_names
from quotas.engine.records import BUILT_IN, ROOT, Spec, quota_from
from quotas.engine.typos import describe_quantity, typos_in_specs
from quotas.engine.webhook import written_min
from quotas.forms.editors import AmountInput, ScopedForm, UpdateForm
from quotas.scope import QuotaScope

MOST_NOTES = 200


def field_notes(form: ScopedForm, preview: ChangePreview, parents: Collection[tuple[str, str]]) -> list[dict[str, str]]:
    """For each pair in `parents`, the second quota's min gets a hint of how much min the first has left to assign."""
    warnings = [*preview.forbidden, *preview.warnings] if preview.requested else [*_typos(form.amounts())]
    groups = {
        "bad": preview.errors[:MOST_NOTES],
        "warn": warnings[:MOST_NOTES],
        "hint": list(_unassigned(form.scope, preview, parents)) if parents else [],
        "meaning": list(_meanings(form.amounts())),
    }
    for tone in ("bad", "warn", "hint"):
        groups[tone] += _for_gpu_field(groups[tone])
    # In a table, the parent speaks for its children, which cannot limit a name that it does not.
    for name in {name for _, name in parents}:
        groups["warn"] += _unlimited_gpus(form, preview, name)
    return [
        {"tone": tone, "quota": problem.object, "field": problem.field, "message": problem.message}
        for tone, problems in groups.items()
        for problem in problems
        if problem.field
    ]


def _for_gpu_field(problems: Iterable[Problem]) -> list[Problem]:
    """The field stands for several keys, which share most problems, so it repeats each kind for only one of them."""
    by_kind: dict[tuple[str, str, str], dict[str, Problem]] = {}
    for problem in problems:
        side, _, key = problem.field.partition(".")
        if side in SIDES and key in MEASURED_NAMES:
            by_kind.setdefault((problem.object, problem.code, side), {})[key] = problem
    return [replace(same[sorted_gpu_names(same)[0]], field=f"{FIELD}.{side}") for (_, _, side), same in by_kind.items()]


def _unlimited_gpus(form: ScopedForm, preview: ChangePreview, name: str) -> list[Problem]:
    """What a quota that limits GPUs would still leave open, whether or not its pods use that."""
    scope, config = form.scope, form.scope.cluster.config
    edited = [quota_from(name, spec_of(op.after)) for op in preview.operations if op.after and op.name == name]
    quota = next(iter(edited or scope.named([name]).get(name, [])), None)
    if preview.errors or not quota or MEASURED_NAMES.isdisjoint(quota.max):
        return []
    if name in BUILT_IN and config.enable_runtime_quota:
        message = f"The scheduler does not enforce the max of {name} while enableRuntimeQuota is on."
    elif names := unlimited_names(quota.max, scope.gpu_offer, config):
        either = " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
        message = f"This max does not limit pods that ask for {either}."
        if quota.parent == ROOT and not scope.with_children([name]):
            message += " Enter a max in cards to limit every name." * (cards_in(quota.max, "max") is None)
        elif not (isinstance(form, UpdateForm) and form.gpu_keys_to_add.get(name, set()).intersection(names)):
            message += f" {why_not_added(scope, quota)}"
    else:
        return []
    return [Problem("unlimited_gpus", name, f"{FIELD}.max", message)]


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
