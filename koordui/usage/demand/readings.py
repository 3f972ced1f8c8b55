"""What each quota asks for now."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from koordui.accounts.models import QuotaIdentity
from koordui.cluster.models import Cluster
from koordui.core.pods import Pod
from koordui.core.resources import Resources
from koordui.core.units import UNLIMITED
from koordui.usage.demand.records import TOP, Reading, Readings, grain_of
from noderesources.engine.cards import CARDS, GPU_ALIASES, cards_of
from quotas.engine.demand import demand_of
from quotas.engine.records import BUILT_IN, ROOT
from quotas.engine.start.holdings import limits_of
from quotas.engine.start.results import Start
from quotas.engine.status import SchedulerState, with_changes
from quotas.models import OwedQuota, PendingWorkload
from quotas.snapshot import Snapshot, pending_workloads, workload_key

_LASTING_BLOCKERS = {"gated", "budget", "webhook"}


def identity_keys(cluster: Cluster) -> dict[str, str]:
    return dict(QuotaIdentity.objects.filter(cluster=cluster, current=True).values_list("name", "key"))


def current(cluster: Cluster) -> Readings:
    keys, state = identity_keys(cluster), Snapshot(cluster).state
    # If a new quota took over a name in the meantime, its demand would go under the old quota's key.
    if not keys.items() <= identity_keys(cluster).items():
        return current(cluster)
    rows = OwedQuota.objects.filter(cluster=cluster, ended=None).values_list("owed", flat=True)
    return readings_of(state, keys, _stuck_pods(cluster, state), {owed.quota: owed.amounts for owed in rows})


def _stuck_pods(cluster: Cluster, state: SchedulerState) -> Iterator[Pod]:
    """The pending pods that no min would start."""
    rows = PendingWorkload.objects.filter(cluster=cluster).exclude(cause="")
    waiting, too_large = {}, {}
    for row in rows.only("namespace", "quota_label", "name", "quota", "start", "pod_sets").iterator():
        key, quota = (row.namespace, row.quota_label, row.name), state.tree.quotas.get(row.quota)
        if _cannot_start(row.start):
            waiting[key] = row.start.oversized or row.start.waiting
        elif quota and (sets := [pods for pods in row.pod_sets if _exceeds(pods.admission.charge, quota.max)]):
            too_large[key] = {name for pods in sets for name in pods.pods}
    for workload in pending_workloads(cluster, waiting.keys() | too_large.keys()):
        if (key := workload_key(workload)) in waiting:
            yield from workload.pods[-waiting[key] :]
        else:
            yield from (pod for pod in workload.pods if pod.name in too_large[key])


def _cannot_start(start: Start) -> bool:
    codes = {blocker.code for blocker in start.blockers if blocker.certain}
    steps = start.diagnosis.filters if start.diagnosis else ()
    no_node = any(step.code in ("taint", "selector") and step.rejected and not step.remaining for step in steps)
    # A gang that nothing else stops lacks members or its PodGroup.
    return bool(start.oversized or no_node or codes & _LASTING_BLOCKERS or codes == {"gang"})


def _exceeds(request: Resources, maximum: Resources) -> bool:
    return any(amount > maximum.get(resource, amount) for resource, amount in request.items())


def readings_of(
    state: SchedulerState,
    keys: Mapping[str, str],
    stuck: Iterable[Pod] = (),
    owed: Mapping[str, Collection[str]] | None = None,
) -> Readings:
    """`keys` has the identity key of each name, and `owed` the resources that each quota is owed."""
    removed = [demand_of(pod, -1, state.config) for pod in stuck]
    startable = with_changes(state, {}, removed) if removed else state
    all_cards = _cards(state)
    cards = _cards(startable) if removed else all_cards
    found: Readings = {
        resource: {TOP: Reading(0, room=_room(amount, resource))}
        for resource, amount in state.top_pools[""].available.items()
        if resource in state.top_pools[""].resources
    }
    paths = {ROOT: TOP}
    for name, status in state.statuses.items():
        if name == ROOT or name in state.tree.detached:
            continue
        path = paths[name] = f"{paths[state.tree.parents[name]]}{keys.get(name, name)}/"
        quota, wanted, limit = status.quota, startable.statuses[name], state.limit(status)
        is_owed, gpus_held_back = owed.get(name, ()) if owed else (), False
        for resource in state.top_pools[""].resources if name in BUILT_IN else quota.max:
            grain, demand = grain_of(resource), wanted.child_request.get(resource, 0)
            is_short = demand > max(limit.get(resource, demand), status.used.get(resource, 0))
            gpus_held_back |= is_short and resource in GPU_ALIASES
            room = max(status.runtime.get(resource, 0), status.scaled_min.get(resource, 0))
            found.setdefault(resource, {})[path] = Reading(
                demand=_grains(demand, grain),
                stuck=_grains(status.child_request.get(resource, 0) - demand, grain),
                non_preemptible=_grains(wanted.non_preemptible_request.get(resource, 0) + grain - 1, grain),
                held_back=is_short or resource in is_owed,
                room=_room(room, resource) if name in state.tree.children else None,
                min=_grains(quota.min.get(resource, 0), grain),
                lends=status.lends,
            )
        if name not in BUILT_IN and not GPU_ALIASES.isdisjoint(quota.max):
            grain = grain_of(CARDS)
            found.setdefault(CARDS, {})[path] = Reading(
                demand=_grains(cards[name], grain),
                stuck=_grains(all_cards[name] - cards[name], grain),
                non_preemptible=_grains(cards_of(wanted.non_preemptible_request), grain),
                held_back=gpus_held_back or CARDS in is_owed,
                min=_grains(limits_of(quota.min).get(CARDS, 0), grain),
                lends=status.lends,
            )
    return found


def _grains(amount: int, grain: int) -> int:
    """The limit keeps sums within the 64 bits that can be stored."""
    return min(amount // grain, 2**62) if amount > 0 else 0


def _room(amount: int, resource: str) -> int:
    """Room is rounded up and demand down, so that rounding never makes a quota look short."""
    grain = grain_of(resource)
    return _grains(amount + grain - 1, grain)


def _cards(state: SchedulerState) -> Counter[str]:
    """Like `QuotaStatus.child_request`, in cards under any name."""
    cards: Counter[str] = Counter()
    for sums in state.demand:
        if sums.gpu_requests and (name := state.tree.place(sums.key).quota):
            cards[name] += sum(gpus.held + gpus.waiting for gpus in sums.gpu_requests)
    for name, status in reversed(state.statuses.items()):
        if (cards[name] or not status.lends) and (parent := state.tree.parents.get(name)):
            claimed = max(cards[name], 0 if status.lends else limits_of(status.quota.min).get(CARDS, 0))
            cards[parent] += min(claimed, limits_of(status.quota.max).get(CARDS, UNLIMITED))
    return cards
