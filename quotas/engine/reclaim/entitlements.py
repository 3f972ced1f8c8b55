"""The rules of a reclaim: which waiting pods are within their quota's min, and which running pods are borrowed.

Amounts here have one resource, `CARDS`, for GPUs under all their names.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from koordui.core.grouping import grouped
from koordui.core.pods import Pod, request_of
from koordui.core.resources import Resources, max_resources, rounding_margin, subtract, total
from noderesources.engine.cards import CARDS, cards_of_pod
from noderesources.engine.scheduling.node_info import is_protected
from quotas.engine.records import BUILT_IN
from quotas.engine.start.holdings import Holdings, amounts_of, is_overhead, limits_of
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.usage import QuotaUsage
from quotas.engine.tree import tree_id


class Batch(NamedTuple):
    """Waiting pods that start together or not at all: one pod, or the minimum of a gang."""

    pods: list[Pod]
    lacking: frozenset[str]
    """The resources that they wait for."""


class Entitlements:
    """What the quotas hold and may keep, for a reclaim on behalf of `quota`."""

    def __init__(self, inputs: StartInputs, quota: str, stuck: Sequence[Pod] = ()) -> None:
        """`stuck` pods are being deleted and still count as used. Their quotas have lost them already."""
        self.state, self.quota = inputs.quotas, quota
        self.lineage = self.state.tree.lineage(quota)
        self.wanted: set[str] = set()
        """The resources that the owed pods wait for. Set it before you ask about borrowed pods."""
        self._holdings = Holdings(QuotaUsage(inputs), inputs.now)
        self._amounts: dict[str, Resources] = {}
        self._mins: dict[str, Resources] = {}
        self._stuck = self.by_subtree(stuck)

    def amounts(self, pod: Pod) -> Resources:
        """What the pod holds or asks for, without zeros."""
        if (key := f"{pod.key}@{pod.node}") not in self._amounts:
            request = request_of(pod, self.state.config)
            amounts = amounts_of(request) | {CARDS: cards_of_pod(pod, request)}
            self._amounts[key] = {resource: amount for resource, amount in amounts.items() if amount}
        return self._amounts[key]

    @property
    def main_resource(self) -> str:
        return CARDS if CARDS in self.wanted else min(self.wanted, default="")

    def size(self, pod: Pod) -> int:
        return self.amounts(pod).get(self.main_resource, 0)

    def held(self, name: str, resource: str) -> int:
        return self._holdings.held_by_subtree(resource).get(name, 0) - self._stuck.get(name, {}).get(resource, 0)

    def min(self, name: str, resource: str) -> int:
        """The min as the scheduler applies it: scaled down in a cluster that is too small, or raised by usage."""
        if name not in self._mins:
            status = self.state.statuses[name]
            self._mins[name] = limits_of(max_resources(status.scaled_min, status.guaranteed))
        return self._mins[name].get(resource, 0)

    def _runtime(self, name: str, resource: str) -> int:
        """0 if no runtime limits the resource."""
        return limits_of(self.state.statuses[name].runtime).get(resource, 0)

    def quota_of(self, pod: Pod) -> str:
        return self.state.tree.quota_of(pod) or ""

    def by_subtree(self, pods: Iterable[Pod]) -> dict[str, Resources]:
        """What these pods hold of each quota and each ancestor."""
        lineage = self.state.tree.lineage
        members = grouped((name, self.amounts(pod)) for pod in pods for name in lineage(self.quota_of(pod)))
        return {name: total(amounts) for name, amounts in members.items()}

    # The waiting pods

    def deciding(self, batch: Batch) -> set[str]:
        """The resources in which a batch must be within min. For GPU pods, the cards alone decide."""
        if any(CARDS in self.amounts(pod) for pod in batch.pods):
            return {CARDS}
        return {resource for resource in batch.lacking if self.min(self.quota, resource)}

    def within_min(
        self, batches: Iterable[Batch], victims: Sequence[Pod] = (), others: Iterable[Pod] = (), *, started: bool
    ) -> list[Batch]:
        """The batches that are within min, in turn. If they have `started`, the others use up the min too.

        To take from another department, the quota's own department must be within its min as well. It gains the
        `others`, which are the pods of other quotas that start.
        """
        reach = max((self._outside(self.quota_of(pod)) for pod in victims), default=1)
        lost, gained = self.by_subtree(victims), self.by_subtree(others if reach > 1 else ())
        change = {name: subtract(gained.get(name, {}), lost.get(name, {})) for name in self.lineage[:reach]}
        added, found = Resources(), []
        for batch in batches:
            after, deciding = total((added, *map(self.amounts, batch.pods))), self.deciding(batch)
            if within := bool(deciding) and all(
                self.held(name, resource) + change[name].get(resource, 0) + after.get(resource, 0)
                <= self.min(name, resource)
                for name in change
                for resource in deciding
            ):
                found.append(batch)
            added = after if within or started else added
        return found

    def _outside(self, holder: str) -> int:
        """How many of the quota and its ancestors the holder is not in."""
        return max(len(set(self.lineage).difference(self.state.tree.lineage(holder))), 1)

    # The running pods

    def holders(self) -> list[str]:
        """The quotas that hold more than their min of a wanted resource. The nearest in the tree come first."""
        tree, config = self.state.tree, self.state.config
        own_tree, excess = tree_id(tree.quotas[self.quota], config), dict[str, int]()
        for resource in sorted(self.wanted, key=lambda resource: resource == CARDS):
            for name in self._holdings.held_by_subtree(resource):
                if (
                    not name
                    or name in BUILT_IN
                    or name in self.lineage
                    or tree_id(tree.quotas[name], config) != own_tree
                ):
                    continue
                over = [self.held(member, resource) - self.min(member, resource) for member in self._apart(name)]
                if min(over) >= rounding_margin(resource):
                    excess[name] = over[0]
        return sorted(excess, key=lambda name: (self._outside(name), -excess[name], name))

    def _apart(self, holder: str) -> Iterator[str]:
        """The holder, and those of its ancestors that the quota does not share."""
        return (name for name in self.state.tree.lineage(holder) if name not in self.lineage)

    def taken(self, pod: Pod) -> Collection[str]:
        """The resources that the pod must have borrowed to be a victim. Empty if it holds none that is wanted."""
        wanted = self.wanted & self.amounts(pod).keys()
        if CARDS in wanted:
            return (CARDS,)
        return wanted | {CARDS} if wanted and CARDS in self.amounts(pod) else wanted

    def is_evictable(self, pod: Pod) -> bool:
        return bool(pod.node) and pod.deleted is None and not (pod.finished or is_protected(pod) or is_overhead(pod))

    def below_min(self, victims: Sequence[Pod]) -> list[str]:
        """The quotas that these evictions would leave with less than their min."""
        lost = self.by_subtree(victims)
        taken = {
            (name, resource)
            for pod in victims
            for name in self._apart(self.quota_of(pod))
            for resource in self.taken(pod)
        }
        return sorted(
            {
                name
                for name, resource in taken
                if self.held(name, resource) - lost[name][resource] < self.min(name, resource)
            }
        )

    def within_runtime(self, victims: Sequence[Pod]) -> list[str]:
        """The quotas that would lose a pod although, without their other victims, they are within their runtime."""
        found = []
        for name, pods in sorted(grouped((self.quota_of(pod), pod) for pod in victims).items()):
            lost = total(map(self.amounts, pods))
            if not all(
                any(
                    self.held(name, resource) - lost[resource] + self.amounts(pod)[resource]
                    > self._runtime(name, resource)
                    for resource in self.taken(pod)
                )
                for pod in pods
            ):
                found.append(name)
        return found

    def allows(self, victims: Sequence[Pod], only_over_runtime: bool = False) -> bool:
        """Whatever it allows, it also allows with fewer victims."""
        return not self.below_min(victims) and not (only_over_runtime and self.within_runtime(victims))
