"""The quotas as the scheduler links them, and the quota that each pod lands in."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from koordui.core.koordinator_config import KoordinatorConfig
from quotas.engine.demand import DemandKey
from quotas.engine.records import ALLOW_LENT, BUILT_IN, DEFAULT, IS_PARENT, ROOT, SYSTEM, Quota, Spec, quota_from

PlacementRule = Literal["label", "namespace_name", "namespace_list", "unknown_label", "unmatched"]
PLACEMENT_RULES: dict[PlacementRule, str] = {
    "label": "The pod's quota label names it.",
    "namespace_name": "It is named after the pod's namespace and lives there.",
    "namespace_list": "It lists the pod's namespace.",
    "unknown_label": "The pod's quota label names no existing quota.",
    "unmatched": "The pod has no quota label, and no quota applies to its namespace.",
}


class Placement(Struct, frozen=True, gc=False):
    quota: str | None
    """None if the pod is neither counted nor limited, which takes ``DisableDefaultQuota``."""
    rule: PlacementRule


class QuotaTree(Struct, frozen=True):
    """Every quota the scheduler knows, built-ins included, linked without cycles. Build one with `build_tree`."""

    quotas: dict[str, Quota]
    """Parents first, each followed by its subtree, siblings by name. The root leads and detached quotas come last."""
    parents: dict[str, str]
    """The root and the top of each detached subtree have no entry."""
    children: dict[str, list[str]]
    """Leaves have no entry."""
    depths: dict[str, int]
    """0 for the root, and 1 for a top-level quota or the top of a detached subtree."""
    detached: set[str]
    """Quotas with no way to the root, through a missing parent or a cycle. They have no runtime."""
    by_namespace: dict[str, Placement]
    fallback: str | None

    def place(self, group: DemandKey) -> Placement:
        """The quota that a group's pods land in, and by which rule."""
        namespace, label = group
        if not label:
            return self.by_namespace.get(namespace) or Placement(self.fallback, "unmatched")
        return Placement(label, "label") if label in self.quotas else Placement(self.fallback, "unknown_label")

    def lineage(self, name: str) -> list[str]:
        """The quota and its ancestors, nearest first, without the root."""
        names = [name]
        while (name := self.parents.get(name, ROOT)) != ROOT:
            names.append(name)
        return names


def tree_id(quota: Quota, setup: KoordinatorConfig) -> str:
    """The separate calculation that a quota belongs to; empty for the default one."""
    return quota.tree if setup.multi_quota_tree and quota.name not in BUILT_IN else ""


def built_in_quotas(setup: KoordinatorConfig) -> list[Quota]:
    """The quotas that the scheduler creates when it starts."""
    namespace = setup.quota_group_namespace
    return [
        quota_from(ROOT, Spec(namespace, labels={IS_PARENT: "true", ALLOW_LENT: "false"})),
        quota_from(SYSTEM, Spec(namespace, max=setup.system_quota_group_max)),
        quota_from(DEFAULT, Spec(namespace, max=setup.default_quota_group_max)),
    ]


def build_tree(quotas: Iterable[Quota], setup: KoordinatorConfig) -> QuotaTree:
    """Quotas that are being deleted are left out. Of those that share a name, the first by namespace counts."""
    stored = sorted(quotas, key=lambda quota: (quota.name, quota.spec.namespace), reverse=True)
    known = {quota.name: quota for quota in built_in_quotas(setup) + stored if not quota.observed.deleting}
    parents = _parents(known, setup)
    children: dict[str, list[str]] = {}
    for name in sorted(parents):
        children.setdefault(parents[name], []).append(name)

    depths = _descend(ROOT, 0, children)
    detached = known.keys() - depths.keys()
    for name in sorted(detached):
        if name not in depths:
            depths |= _descend(_cut_above(name, parents, children), 1, children)

    ordered = {name: known[name] for name in depths}
    if setup.disable_default_quota:
        return QuotaTree(ordered, parents, children, depths, detached, {}, None)
    return QuotaTree(ordered, parents, children, depths, detached, _namespaces(stored, known), DEFAULT)


def _parents(known: dict[str, Quota], setup: KoordinatorConfig) -> dict[str, str]:
    parents = {}
    for name, quota in known.items():
        parent = None if quota.parent in BUILT_IN else known.get(quota.parent)
        if quota.parent == ROOT or name in (SYSTEM, DEFAULT):
            parents[name] = ROOT
        elif parent and tree_id(parent, setup) == tree_id(quota, setup):
            parents[name] = parent.name
    return parents


def _descend(top: str, depth: int, children: dict[str, list[str]]) -> dict[str, int]:
    depths = {}
    stack = [(top, depth)]
    while stack:
        name, depth = stack.pop()
        depths[name] = depth
        if name in children:
            stack += [(child, depth + 1) for child in reversed(children[name])]
    return depths


def _cut_above(name: str, parents: dict[str, str], children: dict[str, list[str]]) -> str:
    """The top of a detached quota's subtree. A cycle on the way is cut above the member that the walk meets first."""
    seen = set()
    while name in parents and name not in seen:
        seen.add(name)
        name = parents[name]
    if name in parents:
        children[parents.pop(name)].remove(name)
    return name


def _namespaces(stored: list[Quota], known: dict[str, Quota]) -> dict[str, Placement]:
    # A quota that is being deleted still claims its namespaces, and so sends their pods to the default quota.
    def claim(name: str, rule: PlacementRule) -> Placement:
        return Placement(name, rule) if name in known else Placement(DEFAULT, "unmatched")

    listed = {namespace: claim(q.name, "namespace_list") for q in stored for namespace in q.namespaces}
    return listed | {q.name: claim(q.name, "namespace_name") for q in stored if q.name == q.spec.namespace}


def subtrees(quotas: Iterable[Quota], tops: Iterable[str]) -> set[str]:
    """These quotas, as far as they exist, and all below them."""
    parents = {quota.name: quota.parent for quota in sorted(quotas, key=lambda quota: quota.namespace, reverse=True)}
    children: dict[str, list[str]] = {}
    for name, parent in parents.items():
        children.setdefault(parent, []).append(name)
    found = [name for name in tops if name in parents and name != ROOT]
    for name in found:
        found += children.pop(name, ())
    return set(found)
