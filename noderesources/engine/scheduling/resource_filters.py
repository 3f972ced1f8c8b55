"""NodeResourcesFit, and what NodeNUMAResource adds to it for pinned cores."""

from collections.abc import Iterator
from itertools import compress, repeat
from operator import ge, lt

from koordui.core.quantity import UNIT, milli
from koordui.core.resources import is_extended
from koordui.core.scheduler_profiles import DEFAULT_PROFILE
from koordui.core.units import by_importance, humanize, unit_of
from koordui.core.wording import counted
from noderesources.engine.cpu_pinning import amplified_cpu
from noderesources.engine.scheduling.diagnosis import FilterResult
from noderesources.engine.scheduling.eligibility import nodes_that
from noderesources.engine.scheduling.filters import (
    FilterPlugin,
    PodView,
)
from noderesources.engine.scheduling.node_info import PODS, NodeInfo
from noderesources.engine.scheduling.snapshot import DERIVED_FROM


def amount_of(amount: int, resource: str) -> str:
    """Such as ``8 cards of nvidia.com/gpu`` or ``2 example.com/dongle``."""
    return f"{humanize(amount, resource)} {'of ' if unit_of(resource) else ''}{resource}"


def _less_than(amount: int, wanted: int, resource: str) -> str:
    """The smaller amount for people. Rounding must not make the two look equal."""
    text = humanize(max(amount, 0), resource)
    return "slightly less" if text == humanize(wanted, resource) else text


class ResourceFilter(FilterPlugin):
    plugin, code, label = "NodeResourcesFit", "resources", "have room for the request"

    def __init__(self, view: PodView) -> None:
        self._view = view
        self.request = {name: amount for name, amount in view.request.items() if not self._is_ignored(name)}
        self._sees_whole_node = view.profile is DEFAULT_PROFILE
        self._special = (
            view.reserved_nodes | view.snapshot.trimmed_nodes if self._sees_whole_node else view.reserved_nodes
        )
        # The rarest resources come first, because they reject the most nodes.
        self._checks = sorted(self.request.items(), key=lambda check: "/" not in check[0])
        self._measured: tuple[list[int], list[int]] = [], []

    def _is_ignored(self, resource: str) -> bool:
        args = self._view.profile.fit
        return is_extended(resource) and (
            resource in args.ignored_resources or resource.split("/")[0] in args.ignored_resource_groups
        )

    def free(self, resource: str, nodes: list[int]) -> Iterator[int]:
        """What each node has free for this pod. It is negative on a node whose pods request more than it has."""
        return map(self.column(resource, nodes).__getitem__, nodes)

    def column(self, resource: str, nodes: list[int]) -> list[int] | dict[int, int]:
        """`free` by position, for at least these nodes."""
        column = self._view.table.free[resource]
        if not self._special or not (special := self._special.intersection(nodes)):
            return column
        return {node: column[node] for node in nodes} | {
            node: column[node] + self._regained(resource, node) for node in special
        }

    def _regained(self, resource: str, node: int) -> int:
        info = self._view.table.infos[node]
        trimmed = self._allocatable(info, resource) - info.allocatable.get(resource, 0)
        return trimmed + sum(hold.left.get(resource, 0) for hold in self._view.usable_holds(node))

    def _allocatable(self, info: NodeInfo, resource: str) -> int:
        """kube-scheduler does not subtract what the Node's reservation annotation reserves."""
        seen = info.allocatable.get(resource, 0)
        return max(seen, info.node.allocatable.get(resource, 0)) if self._sees_whole_node else seen

    def sizes(self, resource: str, nodes: list[int]) -> Iterator[int]:
        """The most that each node could have free, with no pods on it."""
        infos = self._view.table.infos
        if resource in DERIVED_FROM:
            return map(self._view.snapshot.ceilings[resource].__getitem__, nodes)
        if self._sees_whole_node and self._special:
            return (self._allocatable(infos[node], resource) for node in nodes)
        return map(self._view.snapshot.allocatable[resource].__getitem__, nodes)

    def nodes_to_measure(self) -> list[int]:
        """The nodes that the pod may use, and the closed ones too if only those offer something that it requests."""
        usable, selected = self._view.eligibility.nodes, self._view.eligibility.selected
        absent = (name for name in self.request if not any(self.sizes(name, usable)))
        return selected if any(any(self.sizes(name, selected)) for name in absent) else usable

    def keep(self, nodes: list[int]) -> list[int]:
        for resource, amount in self._checks:
            free = self.column(resource, nodes)
            nodes = [node for node in nodes if free[node] >= amount]
        return nodes

    def large_enough(self, nodes: list[int]) -> list[int]:
        """No pod changes the result, and one diagnosis asks several times, so the last one is kept."""
        if self._measured[0] is not nodes:
            large = nodes
            for resource, amount in self._checks:
                large = list(compress(large, map(ge, self.sizes(resource, large), repeat(amount))))
            self._measured = nodes, large
        return self._measured[1]

    def result(self, tried: list[int], kept: list[int]) -> FilterResult:
        if len(kept) == len(tried):
            return super().result(tried, kept)
        short = self._short(tried)
        message = self._explain(tried, kept, short)
        return FilterResult(self.code, len(tried) - len(kept), len(kept), self.label, message, tuple(short))

    def explain(self, tried: list[int], kept: list[int]) -> str:
        return self._explain(tried, kept, self._short(tried))

    def _short(self, tried: list[int]) -> dict[str, int]:
        """How many nodes lack each resource, with the scarcest first."""
        counts = {
            name: sum(map(lt, self.free(name, tried), repeat(self.request[name])))
            for name in by_importance(self.request)
        }
        return {name: counts[name] for name in sorted(counts, key=lambda name: -counts[name]) if counts[name]}

    def _explain(self, tried: list[int], kept: list[int], short: dict[str, int]) -> str:
        eligible = self._view.eligibility.nodes
        if not kept and not self.large_enough(eligible):
            return self._too_large(eligible)
        if everywhere := [name for name, nodes in short.items() if nodes == len(tried)]:
            return " ".join(self._nowhere_free(name, tried) for name in everywhere)
        sentences = [
            f"{nodes_that(nodes, 'has', 'have')} as many pods as {'it allows' if nodes == 1 else 'they allow'}."
            if name == PODS
            else f"{nodes_that(nodes, 'has', 'have')} less than {amount_of(self.request[name], name)} free."
            for name, nodes in short.items()
        ]
        return " ".join(
            sentences if kept else [f"No node{self._among(tried)} has room for the whole request.", *sentences]
        )

    def _among(self, nodes: list[int]) -> str:
        return "" if len(nodes) == len(self._view.table.infos) else " that the pod may use"

    def _nowhere_free(self, resource: str, nodes: list[int]) -> str:
        among, wanted = self._among(nodes), self.request[resource]
        if resource == PODS:
            return f"Every node{among} already has as many pods as it allows."
        free = [amount for amount in self.free(resource, nodes) if amount > 0]
        if not free:
            return f"The pod requests {amount_of(wanted, resource)}, and no node{among} has any free."
        first = f"No node{among} has {amount_of(wanted, resource)} free."
        most = _less_than(max(free), wanted, resource)
        if sum(free) < wanted:
            return f"{first} The most on one node is {most}."
        subject = "Those nodes have" if among else "The cluster has"
        return f"{first} {subject} {humanize(sum(free), resource)} free, but the most on one node is {most}."

    def _too_large(self, nodes: list[int]) -> str:
        never = "" if self.large_enough(self._view.eligibility.selected) else ", so it can never fit"
        nodes = self.nodes_to_measure() if never else nodes
        among = " that it may use" if self._among(nodes) else ""
        for resource in by_importance(self.request):
            wanted = self.request[resource]
            if (largest := max(self.sizes(resource, nodes), default=0)) < wanted:
                if resource == PODS:
                    return f"No node{self._among(nodes)} allows any pods."
                but = f"the largest node{among} has {_less_than(largest, wanted, resource)}"
                but = but if largest else f"no node{among} offers that resource"
                return f"The pod requests {amount_of(wanted, resource)}, but {but}{never}."
        names = [name for name in by_importance(self.request) if min(self.sizes(name, nodes)) < self.request[name]]
        amounts = " and ".join(amount_of(self.request[name], name) for name in names if name != PODS)
        return f"The pod requests {amounts}, but no single node{among} has all of that{never}."


class PinnedCpuFilter(FilterPlugin):
    """The part of NodeNUMAResource that needs no CPU topology: whole cores, and their cost on an amplified node."""

    plugin, code, label = "NodeNUMAResource", "resources", "have room once pinned cores are counted"

    def __init__(self, view: PodView, resources: ResourceFilter) -> None:
        self._view, self._resources = view, resources
        self._cpu = view.request["cpu"]

    def _is_fractional(self, node: int) -> bool:
        return bool(self._view.pinned_cpu(node) % UNIT)

    def _fits_amplified(self, node: int, ratio: float) -> bool:
        view = self._view
        info, wanted = view.table.infos[node], amplified_cpu(self._cpu, ratio) if view.pinned_cpu(node) else self._cpu
        free = next(self._resources.free("cpu", [node]))
        if info.allocatable.get("cpu", 0) - free >= info.pinned_cpu:
            free -= amplified_cpu(info.pinned_cpu, ratio) - info.pinned_cpu
        return wanted <= free

    def keep(self, nodes: list[int]) -> list[int]:
        if self._cpu % UNIT and (self._view.needs.pins_cpu or self._view.snapshot.pinning_nodes):
            nodes = [node for node in nodes if not self._is_fractional(node)]
        ratios = self._view.snapshot.cpu_ratios
        infos, pins = self._view.table.infos, self._view.needs.pins_cpu
        pinning = self._view.snapshot.pinning_nodes
        # Where no cores are pinned, this is the comparison that NodeResourcesFit makes.
        return [
            node
            for node in nodes
            if node not in ratios
            or not (pins or infos[node].pinned_cpu or node in pinning)
            or self._fits_amplified(node, ratios[node])
        ]

    def lacking(self, tried: list[int]) -> tuple[str, ...]:
        return ("cpu",)

    def explain(self, tried: list[int], kept: list[int]) -> str:
        fractional, sentences = sum(map(self._is_fractional, tried)), []
        if fractional:
            sentences.append(
                f"On {counted(fractional, 'node')} the scheduler would pin the pod to whole cores, "
                f"but it requests {milli(self._cpu)}m of cpu."
            )
        if amplified := len(tried) - len(kept) - fractional:
            sentences.append(
                f"{nodes_that(amplified, 'has', 'have')} too little cpu free, because a pinned core takes as much of "
                "an amplified node's cpu as its amplification ratio."
            )
        return " ".join(sentences)
