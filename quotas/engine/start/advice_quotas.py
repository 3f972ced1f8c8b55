"""Fixes for pods that wait for quota: a quota change, or the removal of other quotas' pods that are in the way."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest

from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod, request_of
from koordui.core.problems import WHOLE_CLUSTER, Invalid
from koordui.core.units import UNLIMITED, humanize
from koordui.core.wording import counted, listed
from noderesources.engine.inputs import priority_of
from quotas.engine import revoking
from quotas.engine.admission import QuotaCharge, Shortfall, charge_of_sets, lineage_statuses, shortfalls
from quotas.engine.conditions import overuse
from quotas.engine.demand import Demand, demand_key, demand_of, is_pending
from quotas.engine.gpu_field import MEASURED_NAMES, offer_of
from quotas.engine.plan import plan_change
from quotas.engine.records import Quota, quota_from
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_trials import Fix, Wait
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.preemption import is_nominated_despite_quota
from quotas.engine.start.queue import AnyWorkload, QueuedPods, queued_pods
from quotas.engine.start.scheduler import is_same, start_all
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.status import SchedulerState, with_changes
from quotas.engine.suggestions import Suggestion, instructions, suggest, with_gpu_maxes_alike
from quotas.engine.webhook import PodLocations
from quotas.engine.workloads import PlannedWorkload, Workload, group_pods, workload_name

_MAX_SIZES = 5
"""For how many different numbers of pods a suggestion is sought, if there is none for all that have room."""
_MAX_SUSPECT_KEYS = 20
_MAX_SUSPECTS = 6


def change_quotas(wait: Wait, may_take: bool = False) -> Iterator[Fix]:
    """A quota change, sized for the pods that the nodes have room for."""
    start = wait.start
    if not wait.blocker("quota") or start.never_fits:
        return
    state, earlier = _with_planned_ahead(wait), _earlier_in_same_quota(wait)
    # Usually the nodes have room for all the pods, and then one trial is enough.
    if not earlier and not start.diagnosis and (fix := _quota_fix(wait, state, start.count, may_take)):
        tried = wait.trials.run(fix.after)
        room = tried.pods
        if room == start.count:
            yield fix._replace(start=tried)
            return
    else:
        taken, room = _without_limits(wait, earlier)
        state = with_changes(state, {}, taken) if taken else state
    low, size, best = start.pods, room, None
    for _ in range(_MAX_SIZES):
        if size <= low:
            break
        if fix := _quota_fix(wait, state, size, may_take):
            low, best = size, fix
        else:
            room = size - 1
        size = (low + room + 1) // 2
    if best:
        yield best


def _with_planned_ahead(wait: Wait) -> SchedulerState:
    """Other planned workloads add to their quotas' requests too, and so change the runtimes."""
    others = (other for other in wait.others if isinstance(other, PlannedWorkload))
    pod_sets = [pods for other in others for pods in other.pod_sets if not (pods.refusal or pods.per_node)]
    demand = [demand_of(pods.pod, pods.count, wait.state.config) for pods in pod_sets]
    return with_changes(wait.state, {}, demand) if demand else wait.state


def _earlier_in_same_quota(wait: Wait) -> list[AnyWorkload]:
    """The workloads that get their part of a larger quota before this one does."""
    own, found, passed = wait.own_quotas, [], False
    for other in wait.contested.ahead:
        if is_same(other, wait.scenario.workload):
            passed = True
            continue
        exists = isinstance(other, Workload)
        pods = other.pods[:1] if isinstance(other, Workload) else [pods.pod for pods in other.pod_sets]
        if any(wait.quota_of(pod) in own and wait.is_earlier(pod, exists, wins_ties=not passed) for pod in pods):
            found.append(other)
    return found


def _without_limits(wait: Wait, earlier: list[AnyWorkload]) -> tuple[list[Demand], int]:
    """What happens if the workload's quotas set no limit: what `earlier` then uses, and how many own pods start."""
    scenario, state = wait.scenario, wait.scenario.inputs.quotas
    unlimited: dict[str, Quota] = {}
    for name in filter(None, wait.own_quotas):
        limits = dict.fromkeys(state.tree.quotas[name].max, UNLIMITED)
        unlimited[name] = replace(state.tree.quotas[name], min=limits, max=limits)
    config = replace(state.config, enable_runtime_quota=False, enable_check_parent_quota=False)
    inputs = replace(scenario.inputs, quotas=with_changes(replace(state, config=config), unlimited))
    if not earlier:
        return [], wait.trials.run(replace(scenario, inputs=inputs)).pods
    unrelated = set(map(id, wait.competitors)) - set(map(id, earlier))
    queue = [other for other in wait.contested.ahead if id(other) not in unrelated]
    queue = [scenario.workload if is_same(other, scenario.workload) else other for other in queue]
    if not any(other is scenario.workload for other in queue):
        queue.append(scenario.workload)
    starts = {id(other): start.pods for other, start in zip(queue, start_all(inputs, queue), strict=True)}
    started = (pods for other in earlier for pods in _first(queued_pods(inputs, other), starts[id(other)]))
    return [_as_used(queued.pod, count, state) for queued, count in started], starts[id(scenario.workload)]


def _first(entries: list[QueuedPods], count: int) -> Iterator[tuple[QueuedPods, int]]:
    """How many of the first `count` pods are in each set."""
    for queued in entries:
        if taken := min(queued.count, count):
            yield queued, taken
        count -= taken


def _as_used(pod: Pod, count: int, state: SchedulerState) -> Demand:
    """What pending pods add to their quota when they get a node."""
    pending = demand_of(pod, count, state.config)
    return Demand(*pending.key, used=pending.request, non_preemptible_used=pending.non_preemptible_request)


def _charges(wait: Wait, state: SchedulerState, count: int) -> Iterator[QuotaCharge]:
    """What the first `count` pods request of each quota that limits them."""
    limited = ((queued.pod, taken) for queued, taken in _first(wait.queued, count) if queued.uses("ElasticQuota"))
    by_quota = grouped((wait.quota_of(pod), (pod, taken)) for pod, taken in limited)
    return (charge_of_sets(state, pod_sets) for quota, pod_sets in by_quota.items() if quota)


def _shortfalls(state: SchedulerState, charge: QuotaCharge) -> list[Shortfall]:
    return shortfalls(state, charge, lineage_statuses(state, charge))


def _quota_fix(wait: Wait, state: SchedulerState, count: int, may_take: bool) -> Fix | None:
    before, tree, editable = state, state.tree, None
    if wait.visible is not None:
        # What the top of a subtree gets depends on its siblings, which are hidden.
        editable = {name for name in wait.visible if tree.parents.get(name) in wait.visible}
    suggestion, edits = Suggestion({}, []), dict[str, Quota]()
    for charge in _charges(wait, state, count):
        if found := _shortfalls(state, charge):
            if (more := suggest(state, charge, found, may_take=may_take, editable=editable)) is None:
                return None
            if any(adjustment.resource in MEASURED_NAMES for adjustment in more.adjustments):
                offer = offer_of(info.allocatable for info in wait.scenario.inputs.nodes.infos.values())
                more = with_gpu_maxes_alike(more, state.tree.quotas, offer)
            suggestion = suggestion.followed_by(more)
            edits = {
                name: quota_from(name, spec, tree.quotas[name].observed) for name, spec in suggestion.specs.items()
            }
            state = with_changes(state, edits)
    if not edits or not _passes_validation(wait.state, suggestion):
        return None
    sentences = [instructions(suggestion), *_side_effects(wait, before, state, suggestion)]
    mentions = (WHOLE_CLUSTER,) if wait.visible is None and len(sentences) > 1 else tuple(edits)
    advice = Advice(
        "change_quota",
        " ".join(sentences),
        suggestion=suggestion,
        takes_guarantee=suggestion.takes_guarantee,
        mentions=mentions,
    )
    return Fix(advice, wait.contested.with_quotas(edits))


def _passes_validation(state: SchedulerState, suggestion: Suggestion) -> bool:
    """Where pods are matters only to a change that deletes a quota or makes it a parent."""
    try:
        plan_change(state.tree.quotas.values(), suggestion.specs, PodLocations(), state.config)
    except Invalid:
        return False
    return True


def _side_effects(wait: Wait, before: SchedulerState, after: SchedulerState, suggestion: Suggestion) -> Iterator[str]:
    if suggestion.takes_guarantee and not any(adjustment.lowers for adjustment in suggestion.adjustments):
        yield "The mins then add up to more than the cluster has, so the scheduler scales the other quotas' mins down."
    squeezed = [
        name
        for name, status in after.statuses.items()
        if status.runtime != before.statuses[name].runtime and name not in after.tree.children and wait.sees(name)
        if overuse(after, status).keys() - overuse(before, before.statuses[name]).keys()
    ]
    if squeezed:
        pods = "the scheduler evicts some of those pods" if after.config.revoking else "those pods keep running"
        yield f"That leaves {listed(squeezed)} with less runtime than is in use there, and {pods}."


def delete_hopeless_pods(wait: Wait) -> Iterator[Fix]:
    """A pending pod counts in its quota's request even if it can never run, and so takes runtime from other quotas."""
    if not wait.blocker("quota"):
        return
    charges = list(_charges(wait, wait.state, wait.start.count))
    short = {
        found.resource for charge in charges for found in _shortfalls(wait.state, charge) if found.check == "runtime"
    }

    def missing(deleted: list[Workload]) -> int:
        demand = [demand_of(other.pods[0], -len(other.pods), wait.state.config) for other in deleted]
        state = with_changes(wait.state, {}, demand)
        return sum(found.missing for charge in charges for found in _shortfalls(state, charge))

    hopeless = [other for other in _suspects(wait, short) if wait.simulation.diagnose(other.pods[0]).never_fits]
    if not hopeless or (least := missing(hopeless)) >= missing([]):
        return
    for spared in hopeless[::-1] if len(hopeless) > 1 else ():
        if missing(rest := [other for other in hopeless if other is not spared]) <= least:
            hopeless = rest
    pods = [pod for other in hopeless for pod in other.pods]
    yield Fix(_deletion_advice(wait, pods, short), wait.contested.without(pods))


def _suspects(wait: Wait, resources: set[str]) -> list[Workload]:
    """The pending pods of other quotas that request the most of these resources, in sets of equal requests."""
    state, own = wait.scenario.inputs.quotas, wait.own_quotas
    if not resources:
        return []

    def size(amounts: Iterable[tuple[str, int]]) -> float:
        return sum(amount / max(state.total.get(name, 0), 1) for name, amount in amounts if name in resources)

    def per_pod(sums: Demand) -> float:
        return (size(sums.request.items()) - size(sums.used.items())) / sums.pending

    def is_rival(quota: str | None) -> bool:
        return quota is not None and quota not in own and _shares_a_visible_parent(wait, quota)

    waiting = [sums for sums in state.demand if sums.pending and per_pod(sums) > 0]
    rivals = (sums for sums in waiting if is_rival(state.tree.place(sums.key).quota))
    keys = {sums.key for sums in nlargest(_MAX_SUSPECT_KEYS, rivals, key=per_pod)}
    pods = wait.scenario.inputs.fetch(sorted(keys), "pending") if keys else ()
    found = [
        replace(workload, pods=equal)
        for workload in group_pods(pod for pod in pods if is_pending(pod) and demand_key(pod) in keys)
        for equal in grouped((repr(pod.request), pod) for pod in workload.pods).values()
    ]
    sized = [(size(request_of(workload.pods[0], state.config).items()), workload) for workload in found]
    return [workload for amount, workload in sorted(sized, key=lambda pair: -pair[0]) if amount][:_MAX_SUSPECTS]


def _shares_a_visible_parent(wait: Wait, quota: str) -> bool:
    """Between two separate subtrees, what one quota leaves to the other depends on hidden quotas."""
    if wait.visible is None:
        return True
    tree = wait.state.tree
    own = tree.with_ancestors(filter(None, wait.own_quotas))
    return any(name in wait.visible and name in own for name in tree.lineage(quota))


def _deletion_advice(wait: Wait, pods: Sequence[Pod], resources: set[str]) -> Advice:
    config, keys = wait.state.config, tuple(pod.key for pod in pods)
    quotas = sorted({wait.quota_of(pod) or "" for pod in pods})
    requested = {name: sum(request_of(pod, config).get(name, 0) for pod in pods) for name in sorted(resources)}
    amounts = " and ".join(f"{humanize(amount, name)} of {name}" for name, amount in requested.items() if amount)
    subject = f"the pending pod {keys[0]}. It is" if len(pods) == 1 else f"the pending pods {listed(keys)}. They are"
    message = (
        f"Delete {subject} too large for every node and can never start. The request for {amounts} still counts "
        f"towards {listed(quotas)}, and so takes runtime from this workload's quota."
    )
    if owners := sorted({pod.owner for pod in pods if pod.owner}):
        message += f" Fix or delete {listed(owners)}, or else the pods come back."
    return Advice("delete_pending_pods", message, mentions=tuple(quotas), pods=keys)


def reclaim_borrowed(wait: Wait) -> Iterator[Fix]:
    """The pods that revoking would evict from the quotas that still hold what this one is owed."""
    if not (blocker := wait.blocker("borrowed")):
        return
    inputs, state = wait.scenario.inputs, wait.state
    borrowers = {name for name in blocker.mentions[1:] if name in state.statuses}
    if not borrowers or not all(_shares_a_visible_parent(wait, name) for name in borrowers):
        return
    keys = [sums.key for sums in inputs.quotas.demand if state.tree.place(sums.key).quota in borrowers]
    running = [pod for pod in inputs.fetch(keys, "assigned") if wait.quota_of(pod) in borrowers]
    by_quota = revoking.victims(state, running, inputs.now)
    if not (victims := [pod for pods in by_quota.values() for pod in pods]):
        return
    names = tuple(pod.key for pod in victims)
    which = f"{counted(len(names), 'pod')} of {listed(by_quota)} ({listed(names)})"
    if state.config.revoking:
        message = (
            f"Wait. Revoking is on, so the scheduler evicts {which} once the excess has lasted for "
            f"{state.config.delay_evict_time}."
        )
    else:
        message = (
            f"Take back what is borrowed: delete {which}. Or turn on monitorAllQuotas in koord-scheduler's "
            "configuration, which makes the scheduler evict pods from every quota that is over its runtime."
        )
    after = wait.contested.without(victims)
    if takers := _takers(wait, after.inputs, victims, borrowers):
        message += (
            f" You must also suspend or scale down {listed(takers)}. Otherwise the scheduler can keep the room for "
            "the pods that wait or are recreated there."
        )
    yield Fix(Advice("reclaim_borrowed", message, mentions=tuple(sorted(borrowers)), pods=names), after)


def _takers(wait: Wait, after: StartInputs, victims: list[Pod], borrowers: set[str]) -> set[str]:
    """The borrowers' workloads whose waiting or recreated pods could get the room that the victims leave."""
    config, usage = wait.state.config, QuotaUsage(after)
    least = min(priority_of(queued.pod, config) for queued in wait.queued)
    waiting = (other.pods[0] for other in wait.competitors if wait.quota_of(other.pods[0]) in borrowers)
    return {
        f"{pod.namespace}/{workload_name(pod)}"
        for pod in (*(pod for pod in victims if pod.owner), *waiting)
        if priority_of(pod, config) >= least and (usage.room_for(pod, 1) or is_nominated_despite_quota(after, pod))
    }
