"""The scheduling cycle for a set of equal pods: the quota check, the choice of nodes, and preemption."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from koordui.core.pods import Pod
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.start import blockers, budget_blockers
from quotas.engine.start.budget_blockers import Reasons
from quotas.engine.start.budgets import Budgets, Spending
from quotas.engine.start.claim_search import GangMinimum
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.preemption import CUT_SHORT, Preemption
from quotas.engine.start.queue import (
    QueuedPods,
)
from quotas.engine.start.usage import QuotaUsage, UsageCheckpoint

MAX_PLACED = 20_000
"""How many equal pods are tried on the nodes. Beyond that, only their quota is checked."""
SHARED_ONCE = "pods that race for one Reservation with allocateOnce"
"""It is `unchecked`, because timing can start more pods than the rules allow."""


class Checkpoint(NamedTuple):
    nodes: int
    usage: UsageCheckpoint
    spending: Spending


class SchedulingCycle:
    """It holds the nodes and the quotas as the pods so far have left them."""

    def __init__(self, inputs: StartInputs, explains: bool = True) -> None:
        """Unless it `explains`, pods that find no place get no blockers. That is much quicker."""
        self.inputs, self.explains = inputs, explains
        self.preempts = True
        """A caller turns it off for pods that it knows to have no more victims."""
        self.simulation, self.usage = NodeSimulation(inputs.nodes), QuotaUsage(inputs)
        self.preemption = Preemption(inputs, self.simulation, self.usage)
        self.diagnoser = blockers.Diagnoser(inputs, self.simulation, self.usage)
        self.budgets = Budgets(inputs, self.simulation)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.simulation.checkpoint(), self.usage.checkpoint(), self.budgets.checkpoint())

    def rollback(self, checkpoint: Checkpoint) -> None:
        self.simulation.rollback(checkpoint.nodes)
        self.usage.rollback(checkpoint.usage)
        self.budgets.rollback(checkpoint.spending)

    def schedule_one_by_one(self, queued: QueuedPods) -> None:
        self.place(queued, queued.waiting)
        in_vain: tuple[Checkpoint, int] | None = None
        while queued.waiting:
            victims, before = self.victims(queued), queued.started
            if victims and queued.choices is not None:
                in_vain = in_vain or (self.checkpoint(), len(queued.victims))
            self.evict(queued, victims)
            self.place(queued, queued.waiting, {pod.node for pod in victims})
            if queued.started > before:
                in_vain = None
            elif not victims:
                if in_vain:
                    # A pod that stays behind the gate preempts nothing.
                    self.rollback(in_vain[0])
                    del queued.victims[in_vain[1] :]
                queued.blockers, queued.diagnosis = self.explain(queued)
                if queued.started and self.simulation.requires_single_use_reservation(queued.pod):
                    queued.unchecked.append(SHARED_ONCE)
                break

    def explain(self, queued: QueuedPods, gang: GangMinimum | None = None) -> Reasons:
        """Why the next pod waits. Pass `gang` if it is needed for the minimum of its gang."""
        if not self.explains:
            return [], None
        together = [one for one, _ in gang.placed] if gang else [queued]
        diagnose = partial(self.diagnoser.blockers, queued, gang)
        if all(one.choices is None for one in together):
            return diagnose()
        return budget_blockers.explain(self.budgets, queued, together, diagnose)

    def place(self, queued: QueuedPods, most: int, freed: Collection[str] = ()) -> None:
        """Gives up to `most` of the pods a node, for as long as their quota admits them and their budgets last.

        A DaemonSet tries only the `freed` nodes, if there are any.
        """
        if queued.choices is None:
            self._place_as(queued, queued.pod, most, freed)
            return
        goal = queued.started + most
        for choice in self.budgets.best_first(queued.choices):
            before = queued.started
            if count := self.budgets.room_for(choice, goal - before):
                self._place_as(queued, choice.pod, count, freed)
                self.budgets.spend(choice, queued.started - before)
                queued.chosen += [choice] * (queued.started - before)

    def _place_as(self, queued: QueuedPods, pod: Pod, most: int, freed: Collection[str]) -> None:
        before = queued.started
        if queued.uses("ElasticQuota") and not pod.node:
            most = self.usage.room_for(pod, most)
        if pod.node and (self.inputs.hides_nodes or not self.inputs.nodes.infos):
            queued.started += most
        elif queued.nodes is not None:
            placed: set[str] = set()
            for name in sorted(queued.nodes.intersection(freed) if freed else queued.nodes):
                if len(placed) < most and self.simulation.place_on(pod, name):
                    placed.add(name)
            queued.started += len(placed)
            queued.nodes -= placed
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
        if not (self.preempts and queued.profile) or queued.pod.node:
            return []
        attempts = [(queued.pod, queued.waiting)]
        if queued.choices is not None:
            # The scheduler may choose other victims, so the budget that these would give back does not count.
            choices = self.budgets.best_first(queued.choices)
            attempts = [(one.pod, count) for one in choices if (count := self.budgets.room_for(one, queued.waiting))]
        cut_short = False
        for pod, count in attempts:
            if victims := self.preemption.victims(pod, queued.profile, queued.nodes, count, needed):
                return victims
            cut_short |= self.preemption.cut_short
        if cut_short:
            queued.unchecked.append(CUT_SHORT)
        return []

    def evict(self, preemptor: QueuedPods, victims: list[Pod]) -> None:
        self.simulation.evict(*victims)
        for pod in victims:
            self.usage.use(pod, -1)
            # A controller replaces its pod, and the pending replacement still counts in the quota's request.
            if not pod.owner:
                self.usage.request(pod, -1)
        preemptor.victims += victims
