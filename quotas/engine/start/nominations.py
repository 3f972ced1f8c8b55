"""Pending pods that preemption has nominated for a node. The scheduler keeps their room free until they start.

Job preemption nominates a pod that only its quota refuses, so such a pod can hold its room for good.
"""

from collections.abc import Iterable

from koordui.core.pods import Pod
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.start.inputs import StartInputs


class Nominations:
    def __init__(self, inputs: StartInputs, simulation: NodeSimulation) -> None:
        self._simulation, self._config = simulation, inputs.quotas.config
        self._pods = {pod.key: pod for pod in inputs.nominated if pod.deleted is None}
        self._priorities = {key: priority_of(pod, self._config) for key, pod in self._pods.items()}
        self._holding: set[str] = set()

    def hold_against(self, pod: Pod, own: Iterable[Pod]) -> None:
        """Only nominations of at least this pod's priority count, and not those of the pods whose turn it is.

        None count against a pod with a nodeName, because the kubelet does not know of them.
        """
        least = priority_of(pod, self._config)
        holding = {key for key, priority in self._priorities.items() if priority >= least and not pod.node}
        if holding:
            holding.difference_update(other.key for other in own)
        for key in sorted(self._holding - holding):
            self._simulation.release_room(self._pods[key])
        for key in sorted(holding - self._holding):
            self._simulation.hold_room(self._pods[key])
        self._holding = holding

    def end(self, pods: Iterable[Pod]) -> None:
        """These pods have started or are gone. Their room is released before the next turn."""
        for pod in pods if self._priorities else ():
            self._priorities.pop(pod.key, None)

    def in_the_way_of(self, pod: Pod) -> list[str]:
        """The keys of the pods that now hold room on nodes which this pod may use."""
        nodes = set(self._simulation.eligible_nodes(pod)) if self._holding else ()
        return sorted(key for key in self._holding if self._pods[key].nominated_node in nodes)
