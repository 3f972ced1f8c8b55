"""Every walk of the quota tree, and the tree as the scheduler builds it.

The walks take a plain mapping from each quota's name to its parent's name. The webhook can be bypassed, so they all
accept missing parents and cycles.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal

from msgspec import Struct

from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from quotas.engine.demand import DemandKey, demand_key
from quotas.engine.records import ALLOW_LENT, BUILT_IN, DEFAULT, IS_PARENT, ROOT, SYSTEM, Quota, Spec, quota_from

Parents = Mapping[str, str]
"""The name of each quota's parent. A quota that is not a key does not exist."""
Children = Mapping[str, Collection[str]]

IN_CYCLE = -1
"""The depth of a quota that is in a cycle or below one."""


def parents_of(quotas: Iterable[Quota]) -> dict[str, str]:
    """If several quotas share a name, the one whose namespace sorts first counts."""
    return {quota.name: quota.parent for quota in sorted(quotas, key=lambda quota: quota.namespace, reverse=True)}


def children_by_parent(parents: Parents) -> dict[str, list[str]]:
    """The children of each quota that has any, sorted by name."""
    return grouped((parents[name], name) for name in sorted(parents))


def lineage(name: str, parents: Parents) -> list[str]:
    """The quota and its ancestors, nearest first. It stops before the root, a missing parent or a repeated name."""
    names = {name: None}
    while (name := parents.get(name, ROOT)) != ROOT and name in parents and name not in names:
        names[name] = None
    return list(names)


def with_ancestors(names: Iterable[str], parents: Parents) -> set[str]:
    """The quotas among `names` that exist, and all their ancestors except the root."""
    return set(depths(names, parents))


def load_ancestors(parents: Parents, read_parents: Callable[[set[str]], Parents]) -> dict[str, str]:
    """Completes `parents` with every ancestor. It calls `read_parents` once per level, with the names it lacks."""
    known, found = dict(parents), parents
    while wanted := set(found.values()) - known.keys() - {ROOT, ""}:
        found = read_parents(wanted)
        known.update(found)
    return known


def depths(names: Iterable[str], parents: Parents) -> dict[str, int]:
    """The depth of these quotas and their ancestors: 1 below the root or a missing parent, or else `IN_CYCLE`."""
    found: dict[str, int] = {}
    for name in names:
        path: dict[str, None] = {}
        while name not in found and name not in path and name in parents and name != ROOT:
            path[name] = None
            name = parents[name]
        depth = IN_CYCLE if name in path else found.get(name, 0)
        for member in reversed(path):
            found[member] = depth = IN_CYCLE if depth == IN_CYCLE else depth + 1
    return found


def cycle_members(parents: Parents) -> set[str]:
    """The quotas that are their own ancestors. Quotas that only hang below a cycle are not included."""
    child_counts = Counter(parents.values())
    removed = [name for name in parents if not child_counts[name]]
    for name in removed:
        parent = parents[name]
        child_counts[parent] -= 1
        if parent in parents and not child_counts[parent]:
            removed.append(parent)
    return parents.keys() - removed


def with_descendants(roots: Iterable[str], children: Children) -> list[str]:
    """`roots` and every quota below them, each once, level by level."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for name in found:
        if below := children.get(name):
            unseen = sorted(child for child in below if child not in seen)
            seen.update(unseen)
            found += unseen
    return found


def subtrees(quotas: Iterable[Quota], roots: Iterable[str]) -> set[str]:
    """The quotas among `roots` that exist, and every quota below them. The built-in root is ignored."""
    parents = parents_of(quotas)
    existing = (name for name in roots if name in parents and name != ROOT)
    return set(with_descendants(existing, children_by_parent(parents)))


def depth_first(root: str, children: Mapping[str, list[str]], depth: int = 0) -> dict[str, int]:
    """The depth of `root` and of every quota below it, in outline order: each quota is followed by its subtree."""
    found: dict[str, int] = {}
    stack = [(root, depth)]
    while stack:
        name, depth = stack.pop()
        if name not in found:
            found[name] = depth
            if name in children:
                stack += [(child, depth + 1) for child in reversed(children[name])]
    return found


PlacementRule = Literal["label", "namespace_name", "namespace_list", "unknown_label", "unmatched"]
PLACEMENT_RULES: dict[PlacementRule, str] = {
    "label": "The pod's quota label names this quota.",
    "namespace_name": "This quota is named after the pod's namespace, and is stored there.",
    "namespace_list": "This quota lists the pod's namespace.",
    "unknown_label": "The pod's quota label names a quota that does not exist.",
    "unmatched": "The pod has no quota label, and no quota applies to its namespace.",
}


class Placement(Struct, frozen=True, gc=False):
    """The quota that a pod is charged to, and the rule that chose it."""

    quota: str | None
    """None if no quota counts or limits the pod, which happens only with ``DisableDefaultQuota``."""
    rule: PlacementRule


class QuotaTree(Struct, frozen=True):
    """Every quota that the scheduler knows, including the built-in ones, with cycles cut. See `build_tree`."""

    quotas: dict[str, Quota]
    """In outline order, with siblings sorted by name. The root comes first, and detached quotas come last."""
    parents: dict[str, str]
    """The root and the top of each detached subtree have no entry."""
    children: dict[str, list[str]]
    """Leaves have no entry."""
    depths: dict[str, int]
    """0 for the root, and 1 for a top-level quota or the top of a detached subtree."""
    detached: set[str]
    """Quotas that a missing parent or a cycle cuts off from the root. They have no runtime."""
    by_namespace: dict[str, Placement]
    fallback: str | None
    """The quota of pods that match no other."""

    def place(self, key: DemandKey) -> Placement:
        """The quota that pods with this namespace and quota label are charged to."""
        namespace, label = key
        if not label:
            return self.by_namespace.get(namespace) or Placement(self.fallback, "unmatched")
        return Placement(label, "label") if label in self.quotas else Placement(self.fallback, "unknown_label")

    def quota_of(self, pod: Pod) -> str | None:
        return self.place(demand_key(pod)).quota

    def lineage(self, name: str) -> list[str]:
        """The quota and its ancestors, nearest first, without the root."""
        names = [name]
        while (name := self.parents.get(name, ROOT)) != ROOT:
            names.append(name)
        return names

    def with_ancestors(self, names: Iterable[str]) -> list[str]:
        """These quotas and their ancestors, each once and without the root. Children come before their parents."""
        found: dict[str, int] = {}
        for name in names:
            while name not in found and name != ROOT:
                found[name] = self.depths[name]
                name = self.parents.get(name, ROOT)
        return sorted(found, key=found.__getitem__, reverse=True)


def tree_id(quota: Quota, config: KoordinatorConfig) -> str:
    """The id of the tree in which the scheduler computes this quota. The default tree's id is empty."""
    return quota.tree if config.multi_quota_tree and quota.name not in BUILT_IN else ""


def built_in_quotas(config: KoordinatorConfig) -> list[Quota]:
    """The quotas that the scheduler creates when it starts."""
    namespace = config.quota_group_namespace
    return [
        quota_from(ROOT, Spec(namespace, labels={IS_PARENT: "true", ALLOW_LENT: "false"})),
        quota_from(SYSTEM, Spec(namespace, max=config.system_quota_group_max)),
        quota_from(DEFAULT, Spec(namespace, max=config.default_quota_group_max)),
    ]


def build_tree(quotas: Iterable[Quota], config: KoordinatorConfig) -> QuotaTree:
    """Leaves out quotas that are being deleted. If several share a name, the one whose namespace sorts first counts."""
    stored = sorted(quotas, key=lambda quota: (quota.name, quota.spec.namespace), reverse=True)
    known = {quota.name: quota for quota in built_in_quotas(config) + stored if not quota.observed.deleting}
    parents = _scheduler_parents(known, config)
    children = children_by_parent(parents)

    depth_by_name = depth_first(ROOT, children)
    detached = known.keys() - depth_by_name.keys()
    for name in sorted(detached):
        if name not in depth_by_name:
            depth_by_name |= depth_first(_detach_top(name, parents, children), children, 1)

    ordered = {name: known[name] for name in depth_by_name}
    if config.disable_default_quota:
        return QuotaTree(ordered, parents, children, depth_by_name, detached, {}, None)
    return QuotaTree(ordered, parents, children, depth_by_name, detached, _by_namespace(stored, known), DEFAULT)


def _scheduler_parents(known: dict[str, Quota], config: KoordinatorConfig) -> dict[str, str]:
    """The scheduler ignores a parent that is missing, is built in or belongs to another tree."""
    parents = {}
    for name, quota in known.items():
        parent = None if quota.parent in BUILT_IN else known.get(quota.parent)
        if quota.parent == ROOT or name in (SYSTEM, DEFAULT):
            parents[name] = ROOT
        elif parent and tree_id(parent, config) == tree_id(quota, config):
            parents[name] = parent.name
    return parents


def _detach_top(name: str, parents: dict[str, str], children: dict[str, list[str]]) -> str:
    """Finds the top of a detached quota's subtree. A cycle is cut above the first of its members on the way up."""
    top = parents.get(lineage(name, parents)[-1], name)
    if top in parents:
        children[parents.pop(top)].remove(top)
    return top


def _by_namespace(stored: list[Quota], known: dict[str, Quota]) -> dict[str, Placement]:
    # A quota that is being deleted still claims its namespaces, and so sends their pods to the default quota.
    def claim(name: str, rule: PlacementRule) -> Placement:
        return Placement(name, rule) if name in known else Placement(DEFAULT, "unmatched")

    listed = {namespace: claim(quota.name, "namespace_list") for quota in stored for namespace in quota.namespaces}
    return listed | {
        quota.name: claim(quota.name, "namespace_name") for quota in stored if quota.name == quota.spec.namespace
    }
