"""What a filter is, and the small ones: host ports and load thresholds.

A filter takes a list of nodes and returns those that pass. The same code thus serves one node and a whole cluster.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

from koordui.core.constraints import HostPort
from koordui.core.scheduler_profiles import SchedulerProfile
from koordui.core.units import by_importance
from koordui.core.wording import counted
from noderesources.engine.cpu_pinning import RESOURCE_SPEC
from noderesources.engine.scheduling.diagnosis import FilterCode, FilterResult
from noderesources.engine.scheduling.eligibility import Eligibility, nodes_that
from noderesources.engine.scheduling.load import EXPIRED, Room, exceeded_room, load_room
from noderesources.engine.scheduling.needs import PodNeeds
from noderesources.engine.scheduling.node_table import NodeTable
from noderesources.engine.scheduling.reservations import Hold
from noderesources.engine.scheduling.snapshot import NodeSnapshot


class FilterPlugin(ABC):
    plugin: str
    code: FilterCode
    label: str
    runs_first = False
    """Whether it belongs to the plug-in's PreFilter, which comes before every plug-in's Filter."""

    @property
    def applies(self) -> bool:
        """False if it is known to let every node pass."""
        return True

    @abstractmethod
    def keep(self, nodes: list[int]) -> list[int]:
        """The nodes that pass, in their order. It may be the same list."""

    @abstractmethod
    def explain(self, tried: list[int], kept: list[int]) -> str:
        """Why the other nodes are rejected. It is called only if there are some."""

    def curable(self, nodes: list[int]) -> list[int]:
        """The nodes that could pass if some of their own pods left. It may return more, but never fewer."""
        return nodes

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        """The resources that the rejected nodes lack."""
        return ()

    def result(self, tried: list[int], kept: list[int]) -> FilterResult:
        if len(kept) == len(tried):
            return FilterResult(self.code, 0, len(kept), self.label)
        message = self.explain(tried, kept)
        return FilterResult(self.code, len(tried) - len(kept), len(kept), self.label, message, self.lacking(tried))


class IncurableFilter(FilterPlugin):
    """A filter whose result the scheduler does not try to change by preemption."""

    def curable(self, nodes: list[int]) -> list[int]:
        return self.keep(nodes)


def kept_by(filters: Iterable[FilterPlugin], nodes: list[int]) -> list[int]:
    for plugin in filters:
        if not nodes:
            break
        nodes = plugin.keep(nodes)
    return nodes


def rejected(tried: list[int], kept: list[int]) -> list[int]:
    passed = set(kept)
    return [node for node in tried if node not in passed] if passed else tried


class PodView:
    """The nodes as pods with these needs see them. It reads the table, so it follows a simulation."""

    def __init__(self, snapshot: NodeSnapshot, table: NodeTable, profile: SchedulerProfile, needs: PodNeeds) -> None:
        self.snapshot, self.table, self.profile, self.needs = snapshot, table, profile, needs
        self.request = dict(needs.request)
        self.reserved_nodes = frozenset(node for node in table.reservations if self._may_use_any(node))
        """The nodes that have, or once had, a Reservation whose room the pod may use."""

    @cached_property
    def eligibility(self) -> Eligibility:
        return self.snapshot.eligibility(self.needs.rules)

    def _may_use_any(self, node: int) -> bool:
        records = self.table.reservations[node]
        return self.needs.ignores_reservations or any(record.name in self.needs.reservations for record in records)

    def usable_holds(self, node: int) -> list[Hold]:
        """The Reservations on the node whose room does not count as taken for this pod."""
        if node not in self.reserved_nodes:
            return []
        holds = self.table.holds[node]
        if self.needs.ignores_reservations:
            return holds
        return [hold for hold in holds if hold.reservation.name in self.needs.reservations]

    def pinned_cpu(self, node: int) -> int:
        """The cores that the scheduler would pin the pod to."""
        pins = self.needs.pins_cpu or node in self.snapshot.pinning_nodes
        return self.request.get("cpu", 0) if pins and self.profile.enabled("filter", "NodeNUMAResource") else 0


class AnnotationFilter(IncurableFilter):
    label, runs_first = "can take a pod with these annotations", True

    def __init__(self, annotation: str) -> None:
        self._annotation = annotation
        self.plugin = "NodeNUMAResource" if annotation == RESOURCE_SPEC else "Reservation"
        self.code = "resources" if annotation == RESOURCE_SPEC else "reserved"

    def keep(self, nodes: list[int]) -> list[int]:
        return []

    def explain(self, tried: list[int], kept: list[int]) -> str:
        return f"The scheduler cannot parse the pod's annotation {self._annotation}, so it tries no node."


class PortFilter(FilterPlugin):
    plugin, code, label = "NodePorts", "ports", "have the host ports free"

    def __init__(self, view: PodView) -> None:
        self._view = view

    def _taken(self, node: int) -> Iterator[HostPort]:
        view = self._view
        used = view.table.infos[node].ports
        for hold in view.table.holds.get(node, ()):
            if hold not in view.usable_holds(node):
                used += hold.reservation.pod.host_ports
        return (port for port in view.needs.ports if any(map(port.conflicts, used)))

    def keep(self, nodes: list[int]) -> list[int]:
        infos, holds = self._view.table.infos, self._view.table.holds
        return [node for node in nodes if not ((infos[node].ports or node in holds) and any(self._taken(node)))]

    def explain(self, tried: list[int], kept: list[int]) -> str:
        counts = Counter(port for node in rejected(tried, kept) for port in dict.fromkeys(self._taken(node)))
        return " ".join(
            f"The host port {port} is already taken on {counted(nodes, 'node')}."
            for port, nodes in counts.most_common(3)
        )


class LoadFilter(IncurableFilter):
    plugin, code, label = "LoadAwareScheduling", "load", "are below the usage thresholds"

    def __init__(self, view: PodView) -> None:
        self._view = view

    def _rooms(self, nodes: list[int], idle: bool = False) -> list[Room]:
        view = self._view
        infos, prod, profile, now = view.table.infos, view.needs.load.prod, view.profile, view.snapshot.now
        original, known = view.snapshot.table.infos, view.snapshot.load_rooms[profile.name, prod, idle]
        return [
            known[node]
            if (load := infos[node].load) is original[node].load
            else load_room(load, prod, profile, now, idle)
            for node in nodes
        ]

    def _exceeded(self, nodes: list[int]) -> list[tuple[str, ...]]:
        return [exceeded_room(room, self._view.needs.load) for room in self._rooms(nodes)]

    def keep(self, nodes: list[int], idle: bool = False) -> list[int]:
        (cpu, memory), rooms = self._view.needs.load.usage, self._rooms(nodes, idle)
        return [node for node, room in zip(nodes, rooms, strict=True) if cpu <= room[0] and memory <= room[1]]

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        return tuple(by_importance({name for names in set(self._exceeded(tried)) for name in names} - {EXPIRED}))

    def explain(self, tried: list[int], kept: list[int]) -> str:
        nodes = rejected(tried, kept)
        reasons = list(zip(nodes, self._exceeded(nodes), strict=True))
        sentences = []
        for position, name in enumerate(("cpu", "memory")):
            if hot := [node for node, exceeded in reasons if name in exceeded]:
                percents = {self._thresholds(node)[position] for node in hot}
                threshold = f"the threshold of {percents.pop()}%" if len(percents) == 1 else "their thresholds"
                sentences.append(
                    f"With this pod, the estimated {name} usage of {counted(len(hot), 'node')} "
                    f"would be above {threshold}."
                )
        if expired := sum(EXPIRED in exceeded for _, exceeded in reasons):
            sentences.append(f"{nodes_that(expired, 'has', 'have')} no recent usage report from koordlet.")
        return " ".join(sentences)

    def any_passes_if_idle(self, nodes: list[int]) -> bool:
        """Usually the first one does."""
        return any(self.keep(some, idle=True) for some in (nodes[:1], nodes))

    def explain_never(self, nodes: list[int]) -> str:
        """For a pod that would pass on none of these nodes even if they were idle. It tells of the closest one."""
        infos, usage = self._view.table.infos, self._view.needs.load.usage

        def worst(node: int) -> tuple[float, str, int, int]:
            sizes, thresholds = (load.allocatable if (load := infos[node].load) else (0, 0)), self._thresholds(node)
            return max(
                (used / size / threshold, name, round(100 * used / size), threshold)
                for name, used, size, threshold in zip(("cpu", "memory"), usage, sizes, thresholds, strict=True)
                if size and threshold
            )

        _, name, percent, threshold = min(map(worst, nodes))
        return (
            f"The pod can never pass the usage thresholds. Even on an idle node, its own estimated {name} usage would "
            f"be {max(percent, threshold + 1):,}%, and the threshold is {threshold}%."
        )

    def _thresholds(self, node: int) -> tuple[int, int]:
        load = self._view.table.infos[node].load
        seen = load.seen_by(self._view.profile) if load else None
        if seen is None:
            return 0, 0
        return seen.prod_thresholds if self._view.needs.load.prod and any(seen.prod_thresholds) else seen.thresholds
