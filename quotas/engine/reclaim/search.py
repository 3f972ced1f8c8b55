"""Chooses the victims: as many owed pods as possible must start, with as few evictions as possible.

It makes room for one owed pod after another on the node where that takes the fewest victims, and then spares each
victim that the start engine shows to be needless. If there are few possible sets, it tries them all.
"""

from collections.abc import Collection, Iterator, Sequence
from heapq import nsmallest
from itertools import takewhile

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Invalid
from koordui.core.wording import listed
from noderesources.engine.cards import CARDS
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.reclaim.candidates import Candidates
from quotas.engine.reclaim.entitlements import Batch
from quotas.engine.reclaim.trials import Trials, refusal, workload_id
from quotas.engine.start.budgets import Budgets
from quotas.engine.start.queue import queue_rank, queued_pods
from quotas.engine.start.scheduler import assignments
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.workloads import Workload

MAX_VICTIMS = 64
"""One reclaim evicts at most this many pods. Another one can follow it."""
_ROUNDS = 6
"""How often more room is made, after other pods have taken what was freed."""
_NODES_COMPARED = 8
_MAX_IN_VAIN = 200
"""The search for one pod's node stops after this many on which evictions do not help."""


def choose_victims(trials: Trials, spared: Collection[str] = ()) -> list[Pod]:
    """Raises Invalid, with the reason, if no evictions help. `spared` workloads keep their pods."""
    candidates, victims = Candidates(trials, spared), list[Pod]()
    search = _Search(trials, candidates)
    for _ in range(_ROUNDS if candidates.pods else 0):
        # A quota that is within its runtime loses pods only if that starts more owed pods.
        victims = search.best(only_over_runtime=True)
        if trials.score(victims) < trials.most:
            victims = max(victims, search.best(only_over_runtime=False), key=trials.score)
        if not victims or trials.queue is trials.pending or not trials.add_competitors(trials.prove(victims).run):
            break
    if not victims:
        raise _why_not(trials, candidates, search.freed)
    return sorted(victims, key=lambda pod: pod.key)


class _Search:
    def __init__(self, trials: Trials, candidates: Candidates) -> None:
        self.trials, self.candidates = trials, candidates
        self.freed: list[Pod] = []
        """The first victims that made room for an owed pod, even if it did not get that room."""

    def best(self, only_over_runtime: bool) -> list[Pod]:
        trials, tried, best = self.trials, list[Pod](), list[Pod]()
        for _ in range(_ROUNDS):
            more = _RoomMaker(trials, self.candidates, tried, only_over_runtime).run()
            if len(more) == len(tried):
                break
            tried, self.freed = more, self.freed or more
            best = max(best, tried, key=trials.score)
            if trials.score(best) == trials.most:
                break
        best = self._without_needless(best)
        largest = len(best) - 1 if trials.score(best) == trials.most else MAX_VICTIMS
        sets = self.candidates.all_sets(largest, only_over_runtime)
        if sets is None:
            sets = self.candidates.all_sets(len(best) - 1, only_over_runtime)
        for victims in sets or ():
            if (trials.score(victims), -len(victims)) > (trials.score(best), -len(best)):
                best = victims
            if trials.score(best) == trials.most and len(victims) >= len(best):
                break
        return self._without_needless(best)

    def _without_needless(self, victims: list[Pod]) -> list[Pod]:
        """Sparing one victim can make another needless, so it goes on until none is."""
        score, count = self.trials.score, -1
        while count != len(victims):
            count = len(victims)
            for pod in sorted(victims, key=self.candidates.disruption, reverse=True):
                if score(rest := [other for other in victims if other is not pod]) >= score(victims):
                    victims = rest
        return victims


class _RoomMaker:
    """Adds victims for the owed pods that still wait once the `victims` so far are gone. It is only a first guess."""

    def __init__(self, trials: Trials, candidates: Candidates, victims: list[Pod], only_over_runtime: bool) -> None:
        self.trials, self.entitlements, self.candidates = trials, trials.entitlements, candidates
        self.victims, self.only_over_runtime = list(victims), only_over_runtime
        inputs, queue = trials.scenario(victims, trials.queue)
        self.inputs = inputs
        self.simulation, self.usage = NodeSimulation(inputs.nodes), QuotaUsage(inputs)
        self.budgets = Budgets(inputs, self.simulation)
        self._size = self.entitlements.size
        self.pods = [pod for pod in candidates.pods if self.entitlements.allows([pod], only_over_runtime)]
        self.by_node = grouped((pod.node, pod) for pod in self.pods if pod.node in inputs.nodes.infos)
        self.largest = {node: max(map(self._size, pods)) for node, pods in self.by_node.items()}
        self.free = {node: trials.free_on(node) for node in self.by_node}
        """Roughly, to tell which nodes to try first."""
        self.useless: set[tuple[int, str]] = set()
        self.owed: list[Batch] = []
        last = max(queue_rank(inputs, batch.pods[-1], True) for batch in trials.batches)
        earlier = [one for one in queue if min(queue_rank(inputs, pod, True) for pod in one.pods) <= last]
        self.placed = self._replay(earlier)
        self.waiting = [batch for batch in trials.batches if any(pod.key not in self.placed for pod in batch.pods)]
        self.remaining = sum(self._size(pod) for batch in self.waiting for pod in batch.pods)

    def _replay(self, workloads: list[Workload]) -> set[str]:
        """Does what the scheduler does with these workloads. Returns the keys of the pods that start."""
        placed, preempted = assignments(self.inputs, workloads)
        for pod in (*self.inputs.deleted, *preempted):
            self.simulation.evict(pod)
            self._add_free(pod.node, self._size(pod))
        for pod in self.inputs.deleted:
            self.budgets.refund(pod)
        for pod in preempted:
            self.usage.use(pod, -1)
        for pod in (pod for workload in workloads for pod in workload.pods if pod.key in placed):
            self.simulation.place_on(pod, placed[pod.key].node)
            self.usage.use(pod, 1)
            self.budgets.spend_on(pod, placed[pod.key].node)
            self._add_free(placed[pod.key].node, -self._size(pod))
        for pod in self.inputs.nominated:
            if pod.key not in placed and self.entitlements.quota_of(pod) != self.entitlements.quota:
                self.simulation.hold_room(pod)
        return set(placed)

    def run(self) -> list[Pod]:
        entries = (queued for workload in self.trials.own for queued in queued_pods(self.inputs, workload))
        alike = {pod.key: queued.pod for queued in entries for pod in queued.existing}
        self.owed = [batch for batch in self.trials.batches if batch.pods[0].key in self.placed]
        failed: set[int] = set()
        for batch in self.waiting:
            pods = [alike[pod.key] for pod in batch.pods]
            self.owed.append(batch)
            ways = () if failed.intersection(map(id, pods)) else self.budgets.selections(pods)
            if not any(self._start_all(pods, narrowed) for narrowed in ways):
                failed.update(map(id, pods))
                self.owed.pop()
        return self.victims

    def _start_all(self, pods: list[Pod], narrowed: list[Pod]) -> bool:
        """`narrowed` has the same pods, kept to the nodes that they have budget for."""
        checkpoints = self.simulation.checkpoint(), self.usage.checkpoint()
        saved = list(self.victims), dict(self.free), self.remaining
        nodes = list(takewhile(bool, map(self._start, narrowed)))
        if len(nodes) < len(pods):
            self.simulation.rollback(checkpoints[0])
            self.usage.rollback(checkpoints[1])
            self.victims, self.free, self.remaining = saved
            return False
        for pod, node in zip(pods, nodes, strict=True):
            self.budgets.spend_on(pod, node)
        return True

    def _start(self, pod: Pod) -> str:
        """The pod's node, or empty if it gets none."""
        if not self.simulation.can_place(pod):
            self._evict(min(self._options(pod), key=self._cost, default=[]))
        if not (assignment := self.simulation.place(pod)):
            return ""
        # An ancestor that is over its runtime refuses the pod, wherever the borrowed pods below it run.
        while not self.usage.room_for(pod, 1):
            full = [short.quota for short in self.usage.admission(pod).shortfalls]
            if not full or self.entitlements.quota in full:
                return ""
            below = (other for other in self._in_order(self.pods) if full[0] in self._lineage(other))
            if not (victim := next((other for other in below if self._may_add([other])), None)):
                return ""
            self._evict([victim])
        self.usage.use(pod, 1)
        self._add_free(assignment.node, -self._size(pod))
        self.remaining -= self._size(pod)
        return assignment.node

    def _options(self, pod: Pod) -> Iterator[list[Pod]]:
        """For a few of the most promising nodes, the victims with which the pod fits there."""
        size = self._size(pod)

        def promise(node: str) -> tuple[int, int, int]:
            largest = self.largest[node]
            count = max(-((self.free[node] - size) // largest), 1) if largest else MAX_VICTIMS
            return count, -min(largest + self.free[node], self.remaining), largest

        eligible = self.simulation.eligible_nodes(pod)
        nodes = (node for node in eligible if node in self.by_node and (id(pod), node) not in self.useless)
        found = 0
        for node in nsmallest(_MAX_IN_VAIN, nodes, key=promise):
            order = self._in_order(self.by_node[node])
            # A large victim can use up all that its quota may lose, where several small ones would do.
            if victims := self._victims_on(pod, node, order) or self._victims_on(pod, node, order[::-1]):
                yield victims
                if (found := found + 1) == _NODES_COMPARED:
                    return
            else:
                self.useless.add((id(pod), node))

    def _victims_on(self, pod: Pod, node: str, order: list[Pod]) -> list[Pod]:
        simulation, checkpoint, victims = self.simulation, self.simulation.checkpoint(), list[Pod]()
        try:
            for other in order:
                if self._may_add([*victims, other]):
                    simulation.evict(other)
                    victims.append(other)
                    if simulation.fits(pod, node):
                        break
            else:
                return []
            for other in victims[:-1]:
                simulation.restore(other)
                if simulation.fits(pod, node):
                    victims.remove(other)
                else:
                    simulation.evict(other)
            return victims
        finally:
            simulation.rollback(checkpoint)

    def _may_add(self, more: list[Pod]) -> bool:
        victims, entitlements = [*self.victims, *more], self.entitlements
        if len(victims) > MAX_VICTIMS or not entitlements.allows(victims, self.only_over_runtime):
            return False
        return len(entitlements.within_min(self.owed, victims, started=True)) == len(self.owed)

    def _in_order(self, pods: Sequence[Pod]) -> list[Pod]:
        gone = {pod.key for pod in self.victims}
        return sorted((pod for pod in pods if pod.key not in gone), key=lambda pod: self._cost([pod]))

    def _cost(self, victims: list[Pod]) -> tuple[object, ...]:
        """The fewest pods, which free the most that is still needed, disrupt the least and waste the least."""
        freed = sum(map(self._size, victims))
        return len(victims), -min(freed, self.remaining), max(map(self.candidates.disruption, victims)), freed

    def _evict(self, victims: list[Pod]) -> None:
        for pod in victims:
            self.simulation.evict(pod)
            self.usage.use(pod, -1)
            self._add_free(pod.node, self._size(pod))
        self.victims += victims

    def _lineage(self, pod: Pod) -> list[str]:
        return self.inputs.quotas.tree.lineage(self.entitlements.quota_of(pod))

    def _add_free(self, node: str, amount: int) -> None:
        if node in self.free:
            self.free[node] += amount


def _why_not(trials: Trials, candidates: Candidates, freed: list[Pod]) -> Invalid:
    entitlements, quota = trials.entitlements, trials.goal.quota
    resources = " or ".join("GPUs" if name == CARDS else name for name in sorted(entitlements.wanted))
    holders = listed(name for name in candidates.holders if name not in trials.inputs.quotas.tree.children)
    first = trials.batches[0].pods[0]
    waits = next((one for one in trials.waiting if first in one.workload.pods), trials.waiting[0]).start.summary
    if not resources:
        return refusal("beyond_min", f"The pods wait for something of which {quota} has used up its min. {waits}")
    if not holders:
        message = (
            f"No quota that {quota} could take from holds more than its min of {resources}. koordui does not evict "
            "pods that are outside the quota tree, or in a department that keeps to its own min."
        )
        return refusal("nothing_borrowed", message)
    if not candidates.evictable:
        return refusal("not_preemptible", f"The pods of {holders} that hold {resources} are not preemptible.")
    if not candidates.borrowed:
        message = f"Each pod of {holders} that could be evicted is so large that its quota would fall below its min."
        return refusal("below_min", message)
    if not candidates.pods:
        return refusal("all_spared", "All the borrowed pods belong to workloads that you chose to spare.")
    if freed:
        nominated = trials.newly_nominated(trials.scenario(freed, [])[0])
        if takers := set(map(workload_id, (*trials.prove(freed).others, *nominated))):
            message = (
                f"Evicting {listed(pod.key for pod in freed)} would make room, but the scheduler would "
                f"{'keep it for' if nominated else 'give it to'} waiting or recreated pods of {listed(takers)}. "
                "Suspend or scale down those workloads, so that none of their pods waits."
            )
            if nominated and CARDS in entitlements.wanted:
                message += " Or give their quota an enforced GPU budget, so that its new pods wait behind a gate."
            if nominated:
                message += (
                    " The cause is job preemption, which ignores quotas. To turn it off for the whole cluster, set "
                    "enablePreemption to false in the Coscheduling arguments of koord-scheduler."
                )
            return refusal("taken_first", message)
    message = (
        f"koordui found no set of up to {MAX_VICTIMS} borrowed pods whose eviction starts the pods of {quota} and "
        f"leaves every quota its min. {waits}"
    )
    return refusal("no_room", message)
