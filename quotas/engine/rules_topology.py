"""The quota tree as the webhook sees it, indexed so that checking or changing one quota never visits its siblings."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from koordui.core.resources import Resources, parse_resources
from quotas.engine.records import ROOT, Quota


def written_min(quota: Quota) -> Resources:
    """The webhook does not rename deprecated resources, so it cannot use `Quota.min`."""
    return parse_resources(quota.spec.min)


class Family:
    """Totals over the children of one quota."""

    def __init__(self) -> None:
        self.min: Counter[str] = Counter()
        self.guaranteed: Counter[str] = Counter()
        self.min_keys: Counter[str] = Counter()
        self.max_keys: Counter[str] = Counter()
        self.trees: Counter[str] = Counter()

    def count(self, child: Quota, sign: int) -> None:
        for key, amount in written_min(child).items():
            self.min[key] += sign * amount
            self.min_keys[key] += sign
        for key in child.spec.max:
            self.max_keys[key] += sign
        for key, amount in child.observed.guaranteed.items():
            self.guaranteed[key] += sign * amount
        self.trees[child.tree] += sign


class Topology:
    """A mutable index by name. Of quotas that share a name, `quotas` has the first by namespace and `twins` has all."""

    def __init__(self, quotas: Iterable[Quota]) -> None:
        self.quotas: dict[str, Quota] = {}
        self.twins: dict[str, list[Quota]] = {}
        self.children: defaultdict[str, set[str]] = defaultdict(set)
        self.holders: defaultdict[str, set[str]] = defaultdict(set)
        """The quotas that list each namespace."""
        self._families: dict[str, Family] = {}
        for quota in quotas:
            if first := self.quotas.get(quota.name):
                self.twins.setdefault(quota.name, [first]).append(quota)
            if first is None or quota.namespace < first.namespace:
                self.put(quota.name, quota)

    def put(self, name: str, quota: Quota | None) -> Quota | None:
        """Stores or removes a quota, and returns the one it replaces."""
        if old := self.quotas.pop(name, None):
            self.children[old.parent].discard(name)
            for namespace in old.namespaces:
                self.holders[namespace].discard(name)
            if family := self._families.get(old.parent):
                family.count(old, -1)
        if quota:
            self.quotas[name] = quota
            self.children[quota.parent].add(name)
            for namespace in quota.namespaces:
                self.holders[namespace].add(name)
            if family := self._families.get(quota.parent):
                family.count(quota, 1)
        return old

    def family(self, name: str) -> Family:
        if name not in self._families:
            family = self._families[name] = Family()
            for child in self.children[name]:
                family.count(self.quotas[child], 1)
        return self._families[name]

    def parent_of(self, quota: Quota) -> Quota | None:
        """None for a top-level quota, which the root does not constrain, and for an orphan."""
        return None if quota.parent == ROOT else self.quotas.get(quota.parent)

    def room(self, parent: Quota, child: str) -> Resources:
        """The most min that `child` can have under `parent`. It is negative where the other children overfill it."""
        limit, taken = written_min(parent), self.family(parent.name).min
        own = written_min(self.quotas[child]) if child in self.children[parent.name] else {}
        return {key: limit.get(key, 0) - taken[key] + own.get(key, 0) for key in {*limit, *taken}}

    def depths(self, names: Iterable[str]) -> dict[str, int]:
        """The depth of these quotas and their ancestors. A quota in or under a cycle has -1."""
        depths: dict[str, int] = {}
        for name in names:
            path: dict[str, None] = {}
            while name not in depths and name not in path and name in self.quotas and name != ROOT:
                path[name] = None
                name = self.quotas[name].parent
            depth = -1 if name in path else depths.get(name, 0)
            for member in reversed(path):
                depths[member] = depth = -1 if depth < 0 else depth + 1
        return depths

    def descendants(self, name: str) -> list[str]:
        """Parents before their children. The quota must not be in a cycle."""
        found = sorted(self.children[name])
        for member in found:
            found += sorted(self.children[member])
        return found
