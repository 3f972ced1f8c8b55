"""Explains why pods wait behind koordui's gate: for a budget, or for room on the nodes that they have budget for."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.resources import GPU_MODEL_PREFIX
from noderesources.engine.scheduling.diagnosis import NodeDiagnosis
from quotas.engine.amounts import format_amounts
from quotas.engine.start.budgets import Budgets
from quotas.engine.start.node_choices import on_any_of
from quotas.engine.start.queue import QueuedPods
from quotas.engine.start.results import Blocker, BudgetShortfall

Reasons = tuple[list[Blocker], NodeDiagnosis | None]


def explain(
    budgets: Budgets, queued: QueuedPods, together: Sequence[QueuedPods], diagnose: Callable[[], Reasons]
) -> Reasons:
    """`diagnose` explains `queued` as the scheduler would. `together` has the sets of pods that it reads."""
    choices = queued.choices or []
    short = [found for choice in choices for found in budgets.shortfalls(choice.charge)]
    if choices and not any(budgets.room_for(choice, 1) for choice in choices):
        found, diagnosis = diagnose()
        # Pods that are over their budget could not use what their quota is owed.
        return [budget_blocker(short), *(one for one in found if one.code != "borrowed")], diagnosis
    actual = [(one, one.pod, one.count) for one in together if one.choices]
    for one, _, _ in actual:
        if open_choices := [choice for choice in one.choices or () if budgets.room_for(choice, 1)]:
            one.count = one.started + max(budgets.room_for(choice, one.waiting) for choice in open_choices)
            if one.one_model or len(open_choices) < len(one.choices or ()):
                one.pod = on_any_of(one.pod, open_choices)
    explained = queued.pod
    try:
        found, diagnosis = diagnose()
    finally:
        for one, pod, count in actual:
            one.pod, one.count = pod, count
    if explained != queued.pod and diagnosis:
        found, diagnosis = _without_blaming_selector(found, diagnosis)
    return [*found, *([budget_blocker(short)] if short else [])], diagnosis


def _without_blaming_selector(found: list[Blocker], diagnosis: NodeDiagnosis) -> Reasons:
    """The pod's own node selection is not what rules out the other nodes."""
    label = "match the node selection that koordui would give the pod"
    steps = [replace(step, label=label, message="") if step.code == "selector" else step for step in diagnosis.filters]
    return [one for one in found if one.code != "selector"] or found, replace(diagnosis, filters=steps)


def budget_blocker(shortfalls: Iterable[BudgetShortfall]) -> Blocker:
    """It tells of the nearest budget that is short, for each resource."""
    found = tuple(dict.fromkeys(shortfalls))
    nearest = [same[0] for _, same in sorted(grouped((short.resource, short) for short in found).items())]
    return Blocker(
        "budget",
        " ".join(map(_sentence, nearest)),
        resources=tuple(short.resource for short in nearest),
        mentions=tuple(dict.fromkeys(short.quota for short in nearest)),
        budgets=found,
    )


def _sentence(short: BudgetShortfall) -> str:
    limit, held, promised, asked = format_amounts(short.resource, short.limit, short.held, short.promised, short.asked)
    fact = f"The {short.resource.removeprefix(GPU_MODEL_PREFIX)} budget of {short.quota} is {limit}"
    if not short.limit and not short.held:
        return f"{fact}."
    uses = [f"running pods hold {held}"] * bool(short.held)
    uses += [f"pending pods that are ahead take {promised}"] * (short.promised > 0)
    if not uses:
        return f"{fact}, which is too little for {asked}."
    use = " and ".join(uses)
    return f"{fact}. {use[0].upper()}{use[1:]}, so there is no room for {asked} more."
