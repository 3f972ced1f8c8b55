"""Runs the queue until the cluster comes to rest: the pods that the scheduler evicts are replaced, and queue too."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from msgspec.structs import replace

from koordui.core.pods import Pod
from noderesources.engine.inputs import priority_of
from quotas.engine import revoking
from quotas.engine.amounts import fits
from quotas.engine.demand import Demand, demand_of, is_counted
from quotas.engine.start import blockers
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import AnyWorkload, QueuedPods, in_queue_order, queued_pods
from quotas.engine.start.scheduler import Scheduler
from quotas.engine.workloads import group_pods

EvictedBy = Literal["drain", "taint", "preemption", "revocation"]
_MAX_DIAGNOSED = 500_000
"""How many nodes a run looks at to find why pods wait. That takes far longer than finding that they wait."""
_MAX_NOMINATED = 64


def is_replaced(pod: Pod) -> bool:
    """Whether a controller creates another pod when this one is evicted. One that is being deleted has had its turn."""
    return bool(pod.owner) and pod.deleted is None and not pod.belongs_to_node


class Settling(Scheduler):
    """Planned pods are created at once here, and so queue by their priority. The replacements join `workloads`."""

    def __init__(
        self,
        inputs: StartInputs,
        workloads: Iterable[AnyWorkload],
        explains: Callable[[QueuedPods], bool] = lambda _: False,
        finds_no_victims: Callable[[QueuedPods], bool] = lambda _: False,
    ) -> None:
        """`explains` chooses the pods that get a reason if they wait. `finds_no_victims` only saves time."""
        self._finds_no_victims = finds_no_victims
        self.evicted: dict[str, tuple[Pod, EvictedBy]] = {}
        """By key, the running pods that the scheduler evicts."""
        self._nominees: set[QueuedPods] = set()
        """The waiting pods for which it keeps room free."""
        self._explains, self._explained, self._revoked = explains, 0, False
        self._workloads = list(workloads)
        super().__init__(inputs, self._workloads)

    def pods(self) -> Iterator[tuple[int, QueuedPods]]:
        """Each set of pods that was in the queue, with the index of its workload."""
        for index, entries in enumerate(self.entries):
            yield from ((index, queued) for queued in entries if not self._is_superseded(queued))

    def takes_room(self, queued: QueuedPods) -> bool:
        """Whether these pods start, preempt or have room kept for them. The others change nothing in the run."""
        return bool(queued.started or queued.victims) or queued in self._nominees

    def demand_changes(self) -> Iterator[Demand]:
        """What the run adds to the sums of `inputs.quotas`."""
        config = self.inputs.quotas.config
        for pod in (*self._superseded, *(pod for pod, _ in self.evicted.values())):
            if is_counted(pod, config, self.inputs.now):
                yield demand_of(pod, -1, config)
        for _, queued in self.pods():
            is_new = not queued.existing or queued.pod.key in self.evicted
            if pending := (queued.count if is_new and not queued.refusal else 0) - queued.started:
                yield demand_of(replace(queued.pod, node=""), pending, config)
            if queued.started:
                yield demand_of(replace(queued.pod, node="any"), queued.started, config)

    @property
    def _superseded(self) -> Iterable[Pod]:
        """The existing pods whose place a planned workload takes."""
        return (pod for key, pod in self.replaced.items() if key not in self.evicted)

    def _is_superseded(self, queued: QueuedPods) -> bool:
        return self._is_replaced(queued) and queued.pod.key not in self.evicted

    def _run(self, entries: list[QueuedPods]) -> None:
        if uncreated := [queued for queued in entries if not queued.existing]:
            self._create(uncreated)
        queue, first = self._in_order([*entries, *self._replace(self._revoke(), "revocation")]), len(self.units)
        replacements: list[QueuedPods] = []
        while queue or replacements:
            # A replacement is the newest pod of its priority, so it need not join the queue before that is through.
            if replacements and (not queue or self._priority(queue[0]) < self._priority(replacements)):
                queue, replacements = self._in_order([*(one for unit in queue for one in unit), *replacements]), []
            unit = queue.popleft()
            self._take_turn(unit)
            replacements += self._replace([pod for queued in unit for pod in queued.victims], "preemption")
            self._hold_nominated_room(unit)
        if self.evicted:
            self._retry(queued for unit in self.units[first:] for queued in unit)

    def _priority(self, entries: list[QueuedPods]) -> int:
        return max(priority_of(queued.pod, self.inputs.quotas.config) for queued in entries)

    def _in_order(self, entries: list[QueuedPods]) -> deque[list[QueuedPods]]:
        queue: deque[list[QueuedPods]] = deque()
        for unit in in_queue_order(self.inputs, entries):
            position = len(queue)
            if not all(queued.existing for queued in unit):
                lower = (at for at, other in enumerate(queue) if self._priority(other) < self._priority(unit))
                position = next(lower, position)
            queue.insert(position, unit)
        return queue

    def _take_turn(self, unit: list[QueuedPods]) -> None:
        wanted = any(map(self._explains, unit))
        planned = not all(queued.existing for queued in unit)
        self.cycle.explains = wanted and (planned or self._explained * len(self.inputs.nodes.infos) < _MAX_DIAGNOSED)
        self.cycle.preempts = not (self._finds_no_victims(unit[0]) or self._has_preempted(unit[0]))
        super()._take_turn(unit)
        self._explained += wanted and any(queued.waiting for queued in unit)

    def _has_preempted(self, queued: QueuedPods) -> bool:
        """Whether job preemption has done all that it will for these pods, which have waited and lack quota.

        It starts over if the node that it found for them is taken out.
        """
        pod, nodes = queued.pod, self.inputs.nodes.infos
        if not queued.existing or queued.gang_key or pod.created == self.inputs.now:
            return False
        if pod.nominated_node and (pod.nominated_node not in nodes or nodes[pod.nominated_node].node.cordoned):
            return False
        return self._is_nominated_in_vain(queued)

    def _is_nominated_in_vain(self, queued: QueuedPods) -> bool:
        """Job preemption ignores quotas, and so finds a node for a pod that its quota then refuses."""
        if not (queued.profile and queued.uses("ElasticQuota") and queued.choices is None):
            return False
        return self.cycle.preemption.nominates(queued.pod, queued.profile) and not self.cycle.usage.room_for(
            queued.pod, 1
        )

    def _revoke(self) -> list[Pod]:
        """The scheduler waits a while before it does this, but the pods that need the room wait too."""
        state, usage = self.cycle.usage.state, self.cycle.usage
        if self._revoked or not state.config.revoking:
            return []
        self._revoked = True
        over = [name for name, status in state.statuses.items() if not fits(status.used, status.runtime)]
        running = (pod for name in over for pod in usage.assigned_pods(name) if pod.key not in self.replaced)
        victims = [pod for pods in revoking.victims(state, running, self.inputs.now).values() for pod in pods]
        self.cycle.evict(QueuedPods(Pod("", ""), 0, None), victims)
        return victims

    def _replace(self, victims: Sequence[Pod], cause: EvictedBy) -> list[QueuedPods]:
        """Records the victims, and returns the pods that their controllers create."""
        for pod in victims:
            self.evicted[pod.key] = pod, cause
            self.cycle.budgets.refund(pod)
        # Their gangs no longer count them as running.
        self.replaced.update((pod.key, pod) for pod in victims)
        workloads = group_pods(self.inputs.replacement(pod) for pod in victims if is_replaced(pod))
        entries = [self.cycle.budgets.behind_gate(queued_pods(self.inputs, workload)) for workload in workloads]
        self._workloads += workloads
        self.entries += entries
        return [queued for parts in entries for queued in parts]

    def _hold_nominated_room(self, unit: list[QueuedPods]) -> None:
        """The room that job preemption finds for a pod which its quota refuses stays free for good."""
        simulation = self.cycle.simulation
        for queued in filter(self._is_tried_alone, unit):
            if queued.pod.nominated_node or not self._is_nominated_in_vain(queued):
                continue
            for _ in range(min(queued.waiting, _MAX_NOMINATED)):
                if not (node := simulation.best_node(queued.pod)):
                    break
                simulation.hold_room(replace(queued.pod, nominated_node=node))
                self._nominees.add(queued)

    def _retry(self, entries: Iterable[QueuedPods]) -> None:
        """An eviction can free more of a node or of a quota than the pod that it was for needs."""
        for queued in filter(self._is_tried_alone, entries):
            self.cycle.place(queued, queued.waiting)

    @staticmethod
    def _is_tried_alone(queued: QueuedPods) -> bool:
        """Whether some of these pods wait although the scheduler has tried them, and they need no gang to start."""
        return bool(queued.waiting) and not queued.gang_key and not blockers.before_scheduling(queued)
