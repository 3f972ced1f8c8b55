"""Whose min the nodes can no longer cover.

Koordinator counts a cordoned node in full, and so promises room that no pod can take. Here that room does not count.
"""

from collections.abc import Iterator

from msgspec import Struct

from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.quantity import step_of
from koordui.core.resources import Resources, subtract, total
from noderesources.engine.scheduling.snapshot import NodeSnapshot
from quotas.engine.amounts import format_amounts
from quotas.engine.records import BUILT_IN
from quotas.engine.shares import scale_mins
from quotas.engine.status import SchedulerState


class UnfitMin(Struct, frozen=True, gc=False):
    quota: str
    resource: str
    min: int
    before: int
    """How much of its min fitted before."""
    after: int
    """How much fits afterwards, if siblings share the lack in proportion to their mins, as Koordinator's do."""

    @property
    def problem(self) -> Problem:
        low, fitting = format_amounts(self.resource, self.min, self.after)
        message = f"The {self.resource} min of {self.quota} is {low}, but the nodes could give it only {fitting}."
        return Problem("min_does_not_fit", self.quota, f"min.{self.resource}", message, (WHOLE_CLUSTER,))


def unfit_mins(
    before: SchedulerState, nodes_before: NodeSnapshot, after: SchedulerState, nodes_after: NodeSnapshot
) -> list[UnfitMin]:
    """The mins that lack more than they did, parents first. Without any node, the cluster's size is unknown."""
    if not (nodes_before.infos or nodes_after.infos) or not (new := dict(_lacking(after, nodes_after))):
        return []
    old, found = dict(_lacking(before, nodes_before)), []
    for (name, resource), lack in new.items():
        if lack > (lacked := old.get((name, resource), 0)):
            low, earlier = after.tree.quotas[name].min[resource], before.tree.quotas.get(name)
            fitted = earlier.min.get(resource, 0) - lacked if earlier else 0
            found.append(UnfitMin(name, resource, low, fitted, low - lack))
    return found


def _lacking(state: SchedulerState, nodes: NodeSnapshot) -> Iterator[tuple[tuple[str, str], int]]:
    """By quota and resource, how much of each min does not fit."""
    tree, unusable = state.tree, _free_on_cordoned(nodes)
    pools = [
        (pool.members, pool.available if key else subtract(pool.available, unusable))
        for key, pool in state.top_pools.items()
    ]
    for members, available in pools:
        mins = {name: tree.quotas[name].min for name in members if name not in BUILT_IN}
        fitting = dict(mins)
        for resource, promised in sorted(total(mins.values()).items()):
            if promised > (room := max(available.get(resource, 0), 0)):
                asked = [amounts.get(resource, 0) for amounts in mins.values()]
                for name, low, fits in zip(mins, asked, scale_mins(asked, room, step_of(resource)), strict=True):
                    if fits < low:
                        fitting[name] = fitting[name] | {resource: fits}
                        yield (name, resource), low - fits
        pools += ((tree.children[name], fitting[name]) for name in mins if name in tree.children)


def _free_on_cordoned(nodes: NodeSnapshot) -> Resources:
    infos = (info for info in nodes.infos.values() if info.node.cordoned and not info.node.deleting)
    free = (subtract(info.allocatable, info.requested) for info in infos)
    return total({resource: max(amount, 0) for resource, amount in amounts.items()} for amounts in free)
