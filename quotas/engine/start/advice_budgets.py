"""Fixes for pods that wait for an enforced budget: a higher budget, or another GPU model."""

from collections.abc import Iterator
from functools import partial

from koordui.core.quantity import UNIT
from koordui.core.resources import GPU_MODEL_PREFIX
from koordui.core.units import UNLIMITED
from noderesources.engine.cards import PER_CARD
from noderesources.engine.records import GPU_MODEL
from quotas.engine.enforcement import NARROWED_LABEL
from quotas.engine.fields import apply_unchecked_patch
from quotas.engine.gpu_model import budgets
from quotas.engine.records import Quota, quota_from
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_pods import recreating, without_selector
from quotas.engine.start.advice_trials import Fix, StartScenario, Wait
from quotas.engine.start.budgets import Spending
from quotas.engine.start.scheduler import budget_use
from quotas.engine.suggestions import Adjustment, Suggestion, instructions

_MAX_MODELS = 3
_CARD = UNIT * PER_CARD
"""One card of a decorated resource."""


def raise_budget(wait: Wait) -> Iterator[Fix]:
    """For one model, sized for the pods that quota and nodes have room for. A budget of 0 is the last to be raised."""
    if not (blocker := wait.blocker("budget")):
        return
    short = sorted(blocker.budgets, key=lambda one: not one.limit)
    hidden = {one.resource for one in short if not wait.sees(one.quota)}
    resources = dict.fromkeys(one.resource for one in short if one.resource.startswith(GPU_MODEL_PREFIX))
    for resource in [name for name in resources if name not in hidden][:_MAX_MODELS]:
        if fix := _higher_budget(wait, resource):
            yield fix


def _higher_budget(wait: Wait, resource: str) -> Fix | None:
    scenario, model = wait.contested, resource.removeprefix(GPU_MODEL_PREFIX)
    tree = scenario.inputs.quotas.tree
    above = filter(wait.sees, tree.with_ancestors(filter(None, wait.own_quotas)))
    limits = {name: limit for name in above if (limit := budgets(tree.quotas[name]).get(model)) is not None}
    unlimited = {name: _with_budget(tree.quotas[name], model, UNLIMITED // UNIT) for name in limits}
    before, after = _use(wait, scenario), _use(wait, scenario.with_quotas(unlimited))
    adjustments = []
    for name, limit in limits.items():
        # Without a limit, pods leave other models for this one. Only the cards that they take in addition are needed.
        more = sum(after[cap] - before[cap] for cap in after if cap[0] == name and cap[1].startswith(GPU_MODEL_PREFIX))
        if more > 0 and (cards := -(-(before[name, resource] + more) // _CARD)) * UNIT > limit:
            adjustments.append(Adjustment(name, "budgets", model, limit, cards * UNIT))
    if not adjustments:
        # The quota or the nodes refuse the pods as well. A budget that is just enough lets the search find that fix.
        adjustments = _just_enough(wait, resource, limits)
    if not adjustments:
        return None
    edits = {one.quota: _with_budget(tree.quotas[one.quota], model, one.after // UNIT) for one in adjustments}
    suggestion = Suggestion({name: quota.spec for name, quota in edits.items()}, adjustments)
    advice = Advice("raise_budget", instructions(suggestion), suggestion=suggestion, mentions=tuple(edits))
    return Fix(advice, scenario.with_quotas(edits))


def _just_enough(wait: Wait, resource: str, limits: dict[str, int]) -> list[Adjustment]:
    model, blocker = resource.removeprefix(GPU_MODEL_PREFIX), wait.blocker("budget")
    short = {one.quota: one for one in (blocker.budgets if blocker else ()) if one.resource == resource}
    return [
        Adjustment(name, "budgets", model, limits[name], -(-(one.held + one.promised + one.asked) // _CARD) * UNIT)
        for name, one in short.items()
        if name in limits
    ]


def _use(wait: Wait, scenario: StartScenario) -> Spending:
    start, use = budget_use(scenario.inputs, scenario.workload, scenario.ahead)
    wait.trials.count(start)
    return use


def _with_budget(quota: Quota, model: str, cards: int) -> Quota:
    spec = apply_unchecked_patch(quota.name, quota.spec, {"budgets": {model: str(cards)}})
    return quota_from(quota.name, spec, quota.observed)


def use_any_model(wait: Wait) -> Iterator[Fix]:
    own = (queued.pod for queued in wait.queued if NARROWED_LABEL not in queued.pod.labels)
    if wait.blocker("budget") and (model := next(filter(None, (pod.node_selector.get(GPU_MODEL) for pod in own)), "")):
        message = (
            f"If {wait.subject} can run on another GPU model, remove {GPU_MODEL}={model} from the node selector. "
            f"koordui then chooses a model that has room and budget left.{recreating(wait)}"
        )
        yield Fix(Advice("drop_selector", message), wait.scenario.with_pods(partial(without_selector, GPU_MODEL)))
