"""What the start engine needs to know about a cluster."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from noderesources.engine.scheduling.devices import DEVICE_ALLOCATED
from noderesources.engine.scheduling.node_info import RESERVATION_ALLOCATED
from noderesources.engine.scheduling.snapshot import NodeSnapshot
from quotas.engine.demand import DemandKey, FetchPods, PodSelection, demand_key
from quotas.engine.enforcement import Enforcement, as_created
from quotas.engine.gangs import PodGroup
from quotas.engine.status import SchedulerState

_WRITTEN_BY_SCHEDULER = (DEVICE_ALLOCATED, RESERVATION_ALLOCATED, "scheduling.koordinator.sh/resource-status")


class StartInputs(Struct, frozen=True):
    """Use ``replace`` on it to ask what would start after a change."""

    quotas: SchedulerState
    nodes: NodeSnapshot
    pod_groups: Mapping[str, PodGroup]
    """By ``namespace/name``."""
    fetch: FetchPods
    now: float
    missing: tuple[str, ...] = ()
    """The kinds that koordui may not read, in the plural, such as ``Reservations``."""
    nominated: tuple[Pod, ...] = ()
    """The pending pods that have a ``nominatedNodeName``."""
    deleted: tuple[Pod, ...] = ()
    """Running pods whose room on their nodes counts as free. Take them out of `quotas` too."""
    hides_nodes: bool = False
    """Whether a planned pod's nodeName is left unchecked, so that the reader cannot learn a node's name or size."""
    enforcement: Enforcement | None = None
    """None unless budgets are enforced. The caps themselves come from `quotas`, so they follow an edit of that."""

    def as_created(self, pod: Pod) -> Pod:
        """A new pod, with the gate for budgets if it gets one."""
        return as_created(pod, self.quotas.tree, self.enforcement.decorators) if self.enforcement else pod

    def replacement(self, pod: Pod) -> Pod:
        """The pending pod that a controller creates for one that has left its node. It keeps the name."""
        annotations = {key: value for key, value in pod.annotations.items() if key not in _WRITTEN_BY_SCHEDULER}
        unstarted = replace(pod, started=None, scheduled=None, initialized=None, nominated_node="", disruption=None)
        return self.as_created(replace(unstarted, node="", phase="Pending", created=self.now, annotations=annotations))

    def with_pending(self, pods: tuple[Pod, ...]) -> "StartInputs":
        """Every question about pending pods gets its answer from these."""
        by_key = grouped((demand_key(pod), pod) for pod in pods)

        def fetch(keys: Sequence[DemandKey], selection: PodSelection) -> Iterable[Pod]:
            if selection == "assigned":
                return self.fetch(keys, selection)
            return [pod for key in keys for pod in by_key.get(key, ())]

        return replace(self, fetch=fetch, enforcement=self.enforcement and replace(self.enforcement, pending=pods))

    def without_pods(self, gone: Collection[str]) -> "StartInputs":
        """The pods with these keys are no longer found. The sums stay as they are."""

        def fetch(keys: Sequence[DemandKey], selection: PodSelection) -> Iterable[Pod]:
            return (pod for pod in self.fetch(keys, selection) if pod.key not in gone)

        enforcement = self.enforcement
        if enforcement and enforcement.pending:
            enforcement = replace(enforcement, pending=tuple(pod for pod in enforcement.pending if pod.key not in gone))
        return replace(self, fetch=fetch, enforcement=enforcement)
