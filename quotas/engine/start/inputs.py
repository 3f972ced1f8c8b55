"""What the start engine needs to know about a cluster."""

from collections.abc import Mapping

from msgspec import Struct

from koordui.core.pods import Pod
from noderesources.engine.scheduling.snapshot import NodeSnapshot
from quotas.engine.demand import FetchPods
from quotas.engine.enforcement import Enforcement
from quotas.engine.gangs import PodGroup
from quotas.engine.status import SchedulerState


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
