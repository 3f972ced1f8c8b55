"""Tests whether pods wait only because others hold their quota's min.

It takes the holders' pods off their nodes, and sees whether the waiting pods then fit. So a pod that would still wait,
for a taint or for the rest of its gang, is owed nothing.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from msgspec.structs import replace

from koordui.core.pods import Pod, node_request_of, request_of
from koordui.core.quantity import UNIT
from koordui.core.resources import Resources, mask, subtract, total
from noderesources.engine.cards import CARDS, GPU_ALIASES
from noderesources.engine.scheduling.node_info import PODS
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.admission import Shortfall, charge_of_sets, parent_check_error, shortfalls
from quotas.engine.demand import demand_of, merge_demand
from quotas.engine.records import BUILT_IN, DEFAULT
from quotas.engine.start.claims import Claim, Holder
from quotas.engine.start.holdings import Holding, Holdings, Share, amounts_of, limit_of, limits_of
from quotas.engine.start.queue import QueuedPods
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.status import SchedulerState, with_changes

_MAX_READ = 20_000
"""One search looks at no more than about this many of the holders' pods."""
_LEAST_READ = 1000
"""Each search that reads many in vain halves the limit for the next, down to this, so that a run stays short."""
_MAX_IN_VAIN = 64
"""It gives up after this many nodes in a row that would have the room, and that still do not take a pod."""
_FEW_NODES = 100
"""If the pods may use no more nodes than this, only the quotas that have pods on those nodes are looked at."""

PodSets = list[tuple[QueuedPods, int]]


class GangMinimum(NamedTuple):
    """How far a gang group got with its minimum."""

    placed: PodSets
    """All its sets of pods, each with how many found a node."""
    missing: Mapping[str, int]
    """By the key of each gang, how many more pods it needs."""

    def remaining(self) -> PodSets | None:
        """The pods that would complete the minimum. None if too few of them are ready to be scheduled."""
        missing, sets = dict(self.missing), []
        for queued, _ in self.placed:
            if (count := min(queued.waiting, missing[queued.gang_key])) > 0:
                sets.append((queued, count))
                missing[queued.gang_key] -= count
        return None if any(count > 0 for count in missing.values()) else sets


class ClaimSearch:
    def __init__(self, simulation: NodeSimulation, usage: QuotaUsage, now: float) -> None:
        self._simulation, self._usage, self._now = simulation, usage, now
        self._holdings: Holdings | None = None
        self._without_default: dict[str, SchedulerState] = {}
        self._capacity: Resources = {}
        self._may_read = _MAX_READ

    @property
    def holdings(self) -> Holdings:
        if self._holdings is None or self._holdings.state is not self._usage.state:
            self._holdings, self._without_default = Holdings(self._usage, self._now), {}
        return self._holdings

    def claim(self, queued: QueuedPods, gang: GangMinimum | None) -> Claim | None:
        """What the next pods are owed, if anything. It leaves the simulation as it is."""
        usage, quota = self._usage, self._usage.quota_of(queued.pod)
        if quota is None or quota in BUILT_IN or queued.nodes is not None:
            return None
        status = usage.state.statuses[quota]
        mins = mask(limits_of(status.quota.min), self._request([(queued, 1)]))
        if not any(mins.values()) or not (sets := gang.remaining() if gang else [(queued, queued.waiting)]):
            return None
        room = mask(subtract(mins, self.holdings.own(quota)), mins)
        least = self._request(self._of(quota, sets) if gang else [(queued, 1)])
        if not (within := {name for name, left in room.items() if 0 < least.get(name, 0) <= left}):
            return None
        if not gang:
            most = min(queued.waiting, max(room[name] // least[name] for name in within))

            def is_refused(count: int) -> bool:
                return self._behind_refusals([(queued, count)], quota, within) is None

            sets = [(queued, bisect_left(range(1, most + 1), True, key=is_refused))]
        if not sets[0][1] or (refusing := self._behind_refusals(sets, quota, within)) is None:
            return None
        trial = _Trial(self._simulation, self.holdings, sets, self._may_read)
        trial.run(self._candidates(quota, within, self._request(sets)))
        if trial.waiting if gang else not trial.placed:
            if trial.read > self._may_read // 2:
                self._may_read = max(self._may_read // 2, _LEAST_READ)
            return None
        if gang:
            placed = self._of(quota, gang.placed)
            claimed, room = [*placed, *self._of(quota, sets)], total((room, self._request(placed)))
        else:
            claimed = [(queued, trial.placed)]
        request = self._request(claimed)
        found = [one for one in (*refusing, *trial.in_the_way) if request[one.resource] <= room[one.resource]]
        if not found and not gang and (found := [*refusing, *trial.in_the_way]):
            # The min of the resource that is held covers fewer pods than that of another resource.
            claimed = [(queued, min(room[one.resource] // least[one.resource] for one in found))]
            request = self._request(claimed)
        if not found:
            return None
        amounts = mask(request, {one.resource for one in found})
        holders = self._completed(found, quota, mask(room, amounts), trial)
        return Claim(quota, sum(count for _, count in claimed), amounts, mask(room, amounts), bool(gang), holders)

    def _request(self, sets: PodSets) -> Resources:
        config = self._usage.state.config
        requests = ((amounts_of(request_of(queued.pod, config)), count) for queued, count in sets)
        return total({name: amount * count for name, amount in request.items()} for request, count in requests)

    def _of(self, quota: str, sets: PodSets) -> PodSets:
        """The gangs of a group can belong to different quotas."""
        return [(queued, count) for queued, count in sets if self._usage.quota_of(queued.pod) == quota]

    def _behind_refusals(self, sets: PodSets, quota: str, within: Collection[str]) -> list[Holding] | None:
        """The holders that make the quota check refuse these pods. None if it would refuse them without those too."""
        checked = [(queued, count) for queued, count in sets if queued.uses("ElasticQuota")]
        found: list[Holding] = []
        for name in dict.fromkeys(filter(None, (self._usage.quota_of(queued.pod) for queued, _ in checked))):
            if parent_check_error(self._usage.state, name):
                return None
            pods = [(queued.pod, count) for queued, count in self._of(name, checked)]
            for short in self._shortfalls(self._usage.state, pods):
                resource = CARDS if short.resource in GPU_ALIASES else short.resource
                if name != quota or resource not in within or short.check not in ("runtime", "max"):
                    return None
                if not (holders := self._below(short, quota, resource) or self._in_default(short, pods, resource)):
                    return None
                found += holders
        return found

    def _shortfalls(self, state: SchedulerState, pods: list[tuple[Pod, int]]) -> list[Shortfall]:
        lineage = [
            replace(status, runtime=state.statuses[status.quota.name].runtime)
            for status in self._usage.lineage(pods[0][0])
        ]
        return shortfalls(state, charge_of_sets(state, pods), lineage)

    def _below(self, short: Shortfall, quota: str, resource: str) -> list[Holding]:
        """The holders that fill an ancestor, which counts with ``enableCheckParentQuota``."""
        if short.quota == quota:
            return []
        tree, found = self._usage.state.tree, []
        missing = amounts_of({short.resource: short.missing})[resource]
        for one in self.holdings.holders(quota, resource, "runtime" if short.check == "runtime" else "min"):
            if short.quota not in tree.lineage(one.quota):
                break
            found.append(one)
            if (missing := missing - one.excess) <= 0:
                return found
        return []

    def _in_default(self, short: Shortfall, pods: list[tuple[Pod, int]], resource: str) -> list[Holding]:
        """What the default quota uses is taken off the total before it is shared, and so lowers every runtime."""
        holdings, state = self.holdings, self._usage.state
        if short.check != "runtime" or not state.statuses[DEFAULT].used.get(short.resource):
            return []
        holding = Holding(DEFAULT, resource, holdings.own(DEFAULT)[resource])
        if resource not in self._without_default:
            leaving = islice(chain.from_iterable(holdings.pods(holding)), _MAX_READ)
            gone = merge_demand(demand_of(pod, -1, state.config) for pod in leaving)
            self._without_default[resource] = with_changes(state, {}, gone)
        left = self._shortfalls(self._without_default[resource], pods)
        return [] if any((one.quota, one.resource) == (short.quota, short.resource) for one in left) else [holding]

    def _candidates(self, quota: str, within: Collection[str], request: Resources) -> Iterator[Holding]:
        shares: tuple[Share, ...] = ("runtime", "min")
        for share in shares:
            for resource in sorted(within, key=lambda name: (name != CARDS, name)):
                if share == "runtime" or self._free(resource) < request[resource]:
                    yield from self.holdings.holders(quota, resource, share)

    def _free(self, resource: str) -> int:
        """What is free on all the nodes that are not cordoned."""
        simulation = self._simulation
        if resource not in self._capacity:
            sizes = (info.allocatable for info in simulation.snapshot.infos.values() if not info.node.cordoned)
            self._capacity[resource] = sum(limit_of(size, resource) for size in sizes)
        taken = {name: simulation.taken(name) for name in (GPU_ALIASES if resource == CARDS else [resource])}
        return self._capacity[resource] - amounts_of(taken)[resource]

    def _completed(self, found: list[Holding], quota: str, room: Resources, trial: "_Trial") -> tuple[Holder, ...]:
        """Adds holders until they cover all that the quota is short of, since its other workloads find the same few."""
        holders: dict[tuple[str, str], Holding] = {}
        for one in found:
            holders.setdefault((one.quota, one.resource), one)
        status = self._usage.state.statuses[quota]
        waiting = amounts_of(subtract(status.request, status.used))
        for resource, left in room.items():
            short = min(left, waiting.get(resource, 0))
            uncovered = short - sum(one.excess for one in holders.values() if one.resource == resource)
            for one in self._candidates(quota, [resource], {resource: short}) if uncovered > 0 else ():
                if (one.quota, resource) not in holders and next(trial.pods_of(one), None):
                    holders[one.quota, resource] = one
                    uncovered -= one.excess
                if uncovered <= 0 or trial.exhausted:
                    break
        return tuple(Holder(*one, self.holdings.outlook(one)) for one in holders.values())


@dataclass
class _Waiting:
    pod: Pod
    count: int


class _Trial:
    """Takes holders' pods off one node after another, and puts the waiting pods there."""

    def __init__(self, simulation: NodeSimulation, holdings: Holdings, sets: PodSets, may_read: int) -> None:
        self._simulation, self._holdings, self._may_read = simulation, holdings, may_read
        self._sets = [_Waiting(queued.pod, count) for queued, count in sets]
        self._eligible: set[str] | None = None
        self._present: set[str] | None = None
        self._leaving: dict[str, dict[tuple[str, str], tuple[Pod, Holding]]] = {}
        self._lacks: dict[str, tuple[list[Resources], set[str]]] = {}
        self.read = self._in_vain = self.placed = 0
        self.in_the_way: list[Holding] = []

    @property
    def waiting(self) -> list[_Waiting]:
        return [pods for pods in self._sets if pods.count]

    @property
    def exhausted(self) -> bool:
        return self.read > self._may_read or self._in_vain > _MAX_IN_VAIN

    def run(self, candidates: Iterator[Holding]) -> None:
        simulation, checkpoint = self._simulation, self._simulation.checkpoint()
        for pods in self._sets:
            while pods.count and simulation.place(pods.pod):
                pods.count, self.placed = pods.count - 1, self.placed + 1
        while self.waiting and not self.exhausted and (holding := next(candidates, None)):
            nodes = set()
            for pod in self.pods_of(holding):
                self._leaving.setdefault(pod.node, {}).setdefault((pod.key, holding.resource), (pod, holding))
                nodes.add(pod.node)
            for node in sorted(nodes):
                if self.waiting and self._in_vain <= _MAX_IN_VAIN:
                    self._try(node)
        simulation.rollback(checkpoint)

    def pods_of(self, holding: Holding) -> Iterator[Pod]:
        """The holder's pods that may leave, on the nodes that the waiting pods may use."""
        if self._eligible is None:
            self._eligible = {node for pods in self._sets for node in self._simulation.eligible_nodes(pods.pod)}
            if len(self._eligible) <= _FEW_NODES < len(self._simulation.snapshot.infos):
                running = chain.from_iterable(self._simulation.pods_on(self._eligible).values())
                self._present = {self._holdings.usage.quota_of(pod) or "" for pod in running}
        if self._present is None or holding.quota in self._present:
            for pods in self._holdings.pods(holding):
                self.read += max(len(pods), 1)
                yield from (pod for pod in pods if pod.node in self._eligible)
                if self.read > self._may_read:
                    return

    def _lack_on(self, node: str) -> tuple[list[Resources], set[str]]:
        """What the node lacks for each waiting set, and the names of all that. It stays so until a pod is placed."""
        if node not in self._lacks:
            simulation, lacking = self._simulation, set[str]()
            missing = [simulation.missing(pods.pod, node) for pods in self.waiting]
            for pods, short in zip(self.waiting, missing, strict=True):
                lacking.update(amounts_of(short), [CARDS] if simulation.lacks_devices(pods.pod, node) else [])
            self._lacks[node] = missing, lacking
        return self._lacks[node]

    def _try(self, node: str) -> None:
        simulation, config = self._simulation, self._holdings.state.config
        missing, lacking = self._lack_on(node)
        # A holder of one resource is not to blame if the node has enough of that one.
        blamed = [(pod, holding) for pod, holding in self._leaving[node].values() if holding.resource in lacking]
        leaving = {pod.key: pod for pod, _ in blamed}.values()
        freed = total(node_request_of(pod, config) for pod in leaving) | {PODS: len(leaving) * UNIT}
        # The nodes round each request up, so only a clear lack rules one out without a trial.
        if not blamed or all(
            any(freed.get(name, 0) < amount * 0.99 for name, amount in short.items()) for short in missing
        ):
            return
        checkpoint, before = simulation.checkpoint(), self.placed
        simulation.evict(*leaving)
        simulation.forget_load(node)
        for pods in self.waiting:
            while pods.count and simulation.place_on(pods.pod, node):
                pods.count, self.placed = pods.count - 1, self.placed + 1
        if self.placed == before:
            simulation.rollback(checkpoint)
            self._in_vain += 1
        else:
            self.in_the_way += dict.fromkeys(holding for _, holding in blamed)
            self._in_vain = 0
            self._lacks.clear()
            for pod, holding in blamed:
                del self._leaving[node][pod.key, holding.resource]
