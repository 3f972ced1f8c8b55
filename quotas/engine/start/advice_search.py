"""Finds what would start a workload's pods. A fix is offered only if the start engine confirms that it does."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from quotas.engine.start import advice_budgets, advice_hints, advice_nodes, advice_pods, advice_quotas
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_trials import Fix, Wait
from quotas.engine.start.coscheduling import BEYOND_MINIMUM
from quotas.engine.start.results import Start

FixFinder = Callable[[Wait], Iterator[Fix]]
"""Yields alternative fixes of one kind, the best first. It yields nothing if that kind cannot help."""

_FINDERS: tuple[tuple[FixFinder, bool], ...] = (
    (advice_pods.use_leaf_quota, False),
    (advice_pods.use_koord_scheduler, False),
    (advice_pods.remove_node_name, False),
    (advice_pods.remove_gates, False),
    (advice_pods.create_pod_group, False),
    (advice_budgets.raise_budget, False),
    (advice_quotas.delete_hopeless_pods, False),
    (advice_quotas.change_quotas, False),
    (advice_pods.add_toleration, False),
    (advice_nodes.uncordon, True),
    (advice_quotas.reclaim_borrowed, False),
    (advice_pods.drop_selector, False),
    (advice_budgets.use_any_model, False),
    (advice_pods.relax_constraint, False),
    (advice_nodes.free_a_node, True),
    (advice_pods.lower_gang_minimum, False),
    (advice_pods.request_less, True),
)
"""From the one that disturbs least, each with whether its advice shows the nodes, which a subtree user may not see."""
_MAX_STEPS = 3


def advise(wait: Wait) -> list[Advice]:
    """The best first."""
    start = wait.start
    found: list[Advice] = []
    if start.waiting and wait.queued and wait.scenario.inputs.nodes.infos:
        for advice in sorted(_confirmed(wait, start.pods, _MAX_STEPS), key=lambda advice: advice.steps):
            if advice.steps == 1 or all((advice.starts or 0) > (simpler.starts or 0) for simpler in found):
                found.append(advice)
    if start.cause == "borrowed":
        # The workload is entitled to the room, so it should not be the one to give way.
        found.sort(key=lambda advice: not (advice.suggestion or advice.pods))
    # If the quota or the nodes are simply full, say so before any way to squeeze in.
    squeezing = all(advice.code in ("free_node", "request_less", "lower_min_available") for advice in found)
    giving_way = start.cause == "borrowed" and not any(advice.suggestion or advice.pods for advice in found)
    if start.waiting and (
        not found or giving_way or (squeezing and (start.cause in ("quota", "budget") or advice_hints.is_full(wait)))
    ):
        found = [*advice_hints.no_fix_hint(wait), *found]
    found += advice_hints.never_fits_hint(wait)
    found += advice_hints.retry_hint(wait)
    most = max((advice.starts or start.pods for advice in found), default=start.pods)
    if most < start.count and wait.scenario.inputs.nodes.infos and not wait.trials.exhausted:
        last_resort = _first_that_works(wait, partial(advice_quotas.change_quotas, may_take=True), most, 1)
        found += [last_resort] if last_resort and last_resort.takes_guarantee else []
    return found


def _confirmed(wait: Wait, baseline: int, steps: int) -> Iterator[Advice]:
    for finder, shows_nodes in _FINDERS:
        if wait.trials.exhausted:
            return
        if not (shows_nodes and wait.visible is not None) and (
            advice := _first_that_works(wait, finder, baseline, steps)
        ):
            yield advice


def _first_that_works(wait: Wait, finder: FixFinder, baseline: int, steps: int) -> Advice | None:
    """A fix that starts more than `baseline` pods, if need be with up to `steps` - 1 other fixes after it."""
    failed: list[tuple[Fix, Start]] = []
    for fix in finder(wait):
        start = fix.start or wait.trials.run(fix.after)
        if start.pods > baseline:
            message = fix.advice.message
            if BEYOND_MINIMUM in start.unchecked:
                message += f" {advice_hints.RECREATE_BEYOND_MINIMUM}"
            return replace(fix.advice, message=message, starts=start.pods, outcome=_outcome(start))
        failed.append((fix, start))
        if wait.trials.exhausted:
            break
    if not failed:
        return None
    fix, start = failed[0]
    # The fix may have removed one of two obstacles. Deleting pods is worth suggesting only if that is enough.
    if steps > 1 and not fix.advice.pods and start.waiting and (fix.required or _codes(start) != _codes(wait.start)):
        followers = _confirmed(Wait(fix.after, start, wait.visible, wait.trials), baseline, steps - 1)
        if follower := next((advice for advice in followers if advice.starts), None):
            return _in_two_steps(fix.advice, follower)
    if not fix.required:
        return None
    remaining = f" {start.blockers[0].message}" if start.blockers and wait.visible is None else ""
    return replace(fix.advice, message=f"{fix.advice.message} That is needed, but not enough.{remaining}")


def _codes(start: Start) -> set[str]:
    return {blocker.code for blocker in start.blockers}


def _in_two_steps(first: Advice, second: Advice) -> Advice:
    return Advice(
        code=first.code,
        message=f"{first.message} That alone is not enough, so also do this: {second.message}",
        starts=second.starts,
        outcome=second.outcome,
        steps=1 + second.steps,
        mentions=tuple(dict.fromkeys((*first.mentions, *second.mentions))),
        yaml="---\n".join(filter(None, (first.yaml, second.yaml))),
        pods=second.pods,
        nodes=(*first.nodes, *second.nodes),
        requests=first.requests | second.requests,
    )


def _outcome(start: Start) -> str:
    return f"Then {start.outcome[0].lower()}{start.outcome[1:]}"
