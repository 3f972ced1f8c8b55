"""Revoking, in which the scheduler evicts pods from a quota that uses more than its runtime."""

import math
from collections.abc import Iterable

from koordui.core.grouping import grouped
from koordui.core.pods import Pod, request_of
from koordui.core.resources import mask, subtract, total
from noderesources.engine.inputs import priority_of
from quotas.engine.amounts import fits
from quotas.engine.demand import is_counted
from quotas.engine.status import SchedulerState


def victims(state: SchedulerState, pods: Iterable[Pod], now: float) -> dict[str, list[Pod]]:
    """The pods that revoking would evict, by quota, even if it is off. Pass all of a quota's pods or none.

    The scheduler's order among pods of equal priority is arbitrary; here the latest to start goes first.
    """
    over = {name for name, status in state.statuses.items() if not fits(status.used, status.runtime)}
    running = (pod for pod in pods if pod.node and pod.preemptible and is_counted(pod, state.config, now))
    candidates = grouped((state.tree.quota_of(pod), pod) for pod in running)
    return {
        name: chosen
        for name in sorted(over & candidates.keys())
        if (chosen := _victims_of(state, name, candidates[name]))
    }


def _victims_of(state: SchedulerState, name: str, pods: list[Pod]) -> list[Pod]:
    config, used, runtime = state.config, state.statuses[name].used, state.statuses[name].runtime
    chosen = []
    for pod in sorted(pods, key=lambda pod: (priority_of(pod, config), -(pod.started or math.inf), pod.key)):
        if fits(used, runtime):
            break
        request = request_of(pod, config)
        # Like the scheduler, this forgets every resource that the pod does not request, even an exceeded one.
        used = mask(subtract(used, request), request)
        chosen.append((pod, request))
    if not fits(used, runtime):
        return [pod for pod, _ in chosen]
    evicted = []
    for pod, request in reversed(chosen):
        used = mask(total((used, request)), request)
        if not fits(used, runtime):
            used = subtract(used, request)
            evicted.append(pod)
    return evicted[::-1]
