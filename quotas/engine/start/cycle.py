"""The scheduling cycle for a set of equal pods: the quota check, the choice of nodes, and preemption."""

from collections.abc import Collection

from koordui.core.pods import Pod
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.start import blockers
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.preemption import CUT_SHORT, Preemption
from quotas.engine.start.queue import (
    QueuedPods,
)
from quotas.engine.start.usage import QuotaUsage

MAX_PLACED = 20_000
"""How many equal pods are tried on the nodes. Beyond that, only their quota is checked."""
SHARED_ONCE = "pods that race for one Reservation with allocateOnce"
"""It is `unchecked`, because timing can start more pods than the rules allow."""


class SchedulingCycle:
    """It holds the nodes and the quotas as the pods so far have left them."""

    def __init__(self, inputs: StartInputs) -> None:
        self.inputs = inputs
        self.simulation, self.usage = NodeSimulation(inputs.nodes), QuotaUsage(inputs)
        self.preemption = Preemption(inputs, self.simulation, self.usage)
        self.diagnoser = blockers.Diagnoser(inputs, self.simulation, self.usage)

    def schedule_one_by_one(self, queued: QueuedPods) -> None:
        self.place(queued, queued.waiting)
        while queued.waiting:
            victims, before = self.victims(queued), queued.started
            self.evict(queued, victims)
            self.place(queued, queued.waiting, {pod.node for pod in victims})
            if not victims and queued.started == before:
                queued.blockers, queued.diagnosis = self.diagnoser.blockers(queued)
                if queued.started and self.simulation.requires_single_use_reservation(queued.pod):
                    queued.unchecked.append(SHARED_ONCE)
                break

    def place(self, queued: QueuedPods, most: int, freed: Collection[str] = ()) -> None:
        """Gives up to `most` of the pods a node, for as long as their quota admits them.

        A DaemonSet tries only the `freed` nodes, if there are any.
        """
        pod, before = queued.pod, queued.started
        if queued.uses("ElasticQuota") and not pod.node:
            most = self.usage.room_for(pod, most)
        if pod.node and (self.inputs.hides_nodes or not self.inputs.nodes.infos):
            queued.started += most
        elif queued.nodes is not None:
            placed: set[str] = set()
            for name in sorted(set(freed).intersection(queued.nodes)) if freed else queued.nodes:
                if len(placed) < most and self.simulation.place_on(pod, name):
                    placed.add(name)
            queued.started += len(placed)
            queued.nodes = [name for name in queued.nodes if name not in placed]
        else:
            place = self.simulation.place_as_named if pod.node else self.simulation.place
            while queued.started - before < most and (assignment := place(pod)):
                queued.assignments.append(assignment)
                queued.started += 1
                if queued.started >= MAX_PLACED and queued.started - before < most:
                    queued.started = before + most
                    queued.unchecked.append(f"the nodes' room for more than {MAX_PLACED:,} pods")
        self.usage.use(pod, queued.started - before)

    def victims(self, queued: QueuedPods, needed: int = 0) -> list[Pod]:
        if not queued.profile or queued.pod.node:
            return []
        victims = self.preemption.victims(queued.pod, queued.profile, queued.nodes, queued.waiting, needed)
        if self.preemption.cut_short and not victims:
            queued.unchecked.append(CUT_SHORT)
        return victims

    def evict(self, preemptor: QueuedPods, victims: list[Pod]) -> None:
        for pod in victims:
            self.simulation.evict(pod)
            self.usage.use(pod, -1)
            # A controller replaces its pod, and the pending replacement still counts in the quota's request.
            if not pod.owner:
                self.usage.request(pod, -1)
        preemptor.victims += victims
