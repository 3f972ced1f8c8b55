"""The rules of Koordinator's quota webhook, each as a generator of problems.

`WebhookRules` judges a quota that is already in its topology. The same methods serve the final state of a change, each step
towards it, and the defects of a stored tree.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Quantities, Resources, max_resources, parse_resources, subtract, total
from koordui.core.wording import listed
from quotas.engine import records, tree
from quotas.engine.records import BUILT_IN, PARENT, ROOT, SHARED_WEIGHT, SYSTEM, TREE_ID, Quota, Spec, quota_from


def written_min(quota: Quota) -> Resources:
    """The webhook does not rename deprecated resources, so it cannot use `Quota.min`."""
    return parse_resources(quota.spec.min)


class ChildTotals:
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


class QuotaTopology:
    """A mutable index by name. Of quotas that share a name, `quotas` has the first by namespace and `twins` has all."""

    def __init__(self, quotas: Iterable[Quota]) -> None:
        self.quotas: dict[str, Quota] = {}
        self.twins: dict[str, list[Quota]] = {}
        self.parents: dict[str, str] = {}
        self.children: defaultdict[str, set[str]] = defaultdict(set)
        self.holders: defaultdict[str, set[str]] = defaultdict(set)
        """The quotas that list each namespace."""
        self._families: dict[str, ChildTotals] = {}
        for quota in quotas:
            if first := self.quotas.get(quota.name):
                self.twins.setdefault(quota.name, [first]).append(quota)
            if first is None or quota.namespace < first.namespace:
                self.put(quota.name, quota)

    def put(self, name: str, quota: Quota | None) -> Quota | None:
        """Stores or removes a quota, and returns the one it replaces."""
        if old := self.quotas.pop(name, None):
            del self.parents[name]
            self.children[old.parent].discard(name)
            for namespace in old.namespaces:
                self.holders[namespace].discard(name)
            if family := self._families.get(old.parent):
                family.count(old, -1)
        if quota:
            self.quotas[name], self.parents[name] = quota, quota.parent
            self.children[quota.parent].add(name)
            for namespace in quota.namespaces:
                self.holders[namespace].add(name)
            if family := self._families.get(quota.parent):
                family.count(quota, 1)
        return old

    def family(self, name: str) -> ChildTotals:
        if name not in self._families:
            family = self._families[name] = ChildTotals()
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
        return tree.depths(names, self.parents)


Problems = Iterator[Problem]
KEY_GATE = "ElasticQuotaEnableUpdateResourceKey"
ANNOTATION_FIELDS = {
    records.SHARED_WEIGHT: "shared_weight",
    records.NAMESPACES: "namespaces",
    records.STRICT_KEYS: "strict_keys",
    records.ADMISSION: "admission",
    records.BUDGETS: "budgets",
}
_WEBHOOK_PARSES = (records.SHARED_WEIGHT, records.STRICT_KEYS)
_EXAMPLES = {records.NAMESPACES: '["team-a"]', records.STRICT_KEYS: '["cpu"]'}


@dataclass(frozen=True)
class PodLocations:
    """Where pods are, in any phase: finished pods block the webhook too."""

    quota_labels: Container[str] = frozenset()
    namespaces: Container[str] = frozenset()


def spelled(spec: Spec) -> tuple[dict[str, str], ...]:
    """Min and max as text. The webhook tells ``2Gi`` from ``2147483648``, but not ``4`` from ``"4"``."""
    return tuple({key: str(value) for key, value in side.items()} for side in (spec.min, spec.max))


def is_checked(before: Quota | None, after: Quota) -> bool:
    """Whether the webhook looks at this write. It waves through an update that leaves these fields as they were."""

    def fields(spec: Spec) -> tuple[object, ...]:
        labels = [spec.labels.get(key, "") for key in (records.PARENT, records.IS_PARENT, records.TREE_ID)]
        return spelled(spec), labels, spec.annotations.get(records.NAMESPACES, "")

    return before is None or fields(before.spec) != fields(after.spec)


def is_forced(quota: Quota) -> bool:
    """Whether the quota has one of the labels that exempt its writes from the sums of mins."""
    return quota.is_root or quota.spec.labels.get(records.ALLOW_FORCE_UPDATE) == "true"


def malformed(quota: Quota, key: str) -> Problem:
    example = _EXAMPLES.get(key, '{"cpu": "4"}')
    message = f"The annotation {key} of {quota.name} does not parse. It must be JSON such as {example}."
    return Problem("malformed_annotation", quota.name, ANNOTATION_FIELDS[key], message)


def cycle(quota: Quota) -> Problem:
    message = (
        f"With {quota.parent} as its parent, the ancestors of {quota.name} form a cycle, which makes the scheduler "
        "run out of memory. Choose a parent that leads to the root."
    )
    return Problem("cycle", quota.name, "parent", message, (WHOLE_CLUSTER,))


def _within(amounts: Resources, limit: Resources) -> bool:
    return all(excess <= 0 for excess in subtract(amounts, limit).values())


def _tree(quota: Quota) -> str:
    return f"tree {quota.tree}" if quota.tree else "the default tree"


@dataclass(frozen=True)
class WebhookRules:
    topology: QuotaTopology
    occupied: PodLocations
    setup: KoordinatorConfig

    def step(self, before: Quota | None, after: Quota | None) -> Problems:
        """Why one request would be refused, or would close a cycle. The topology holds its result."""
        if after is None:
            yield from self.deletion(before) if before else ()
            return
        moved = before is None or before.parent != after.parent
        if moved and self.topology.children[after.name] and self.topology.depths([after.name]).get(after.name) == -1:
            yield cycle(after)
        if is_checked(before, after):
            yield from self.write(before, after, before.namespaces if before else ())

    def write(self, before: Quota | None, after: Quota, old_namespaces: Iterable[str]) -> Problems:
        """Every rule for a create or an update that the webhook checks."""
        if before and after.name in (ROOT, SYSTEM):
            yield Problem("built_in", after.name, "", f"{after.name} is built in, and cannot be edited.")
            return
        yield from self.own_values(after)
        yield from self.namespaces(after)
        if after.name == ROOT:
            return
        if before:
            yield from self._transition(before, after, old_namespaces)
        yield from self.under_parent(after)
        yield from self._children_tree(after)
        if after.parent == ROOT and not after.is_parent:
            return
        yield from self._children_keys(after)
        if not is_forced(after):
            yield from self._share_of_parent(before, after)
            yield from self.children_min(after)
            yield from self._guarantee(after)

    def deletion(self, quota: Quota) -> Problems:
        name = quota.name
        if name in BUILT_IN:
            yield Problem("built_in", name, "", f"{name} is built in, and cannot be deleted.")
            return
        if children := self.topology.children[name]:
            message = f"{name} still has children ({listed(children)}). Move or delete them too."
            yield Problem("has_children", name, "", message)
        if name in self.occupied.quota_labels:
            message = f"Pods are still labelled with {name}. Delete or relabel them first, finished ones included."
            yield Problem("has_pods", name, "", message)

    def own_values(self, quota: Quota) -> Problems:
        name, least, most = quota.name, written_min(quota), parse_resources(quota.spec.max)
        # A default weight is a copy of the max, and needs no error of its own.
        weights = {key: weight for key, weight in quota.shared_weight.items() if weight != most.get(key)}
        for side, amounts in (("max", most), ("min", least), ("shared_weight", weights)):
            for key in (key for key, amount in amounts.items() if amount < 0):
                message = f"The {key} {side.replace('_', ' ')} of {name} cannot be negative."
                yield Problem("negative", name, f"{side}.{key}", message)
        for key, amount in least.items():
            if key not in most:
                message = f"{name} has a min for {key} but no max. Give it a max, or remove the min."
                yield Problem("min_without_max", name, f"min.{key}", message)
            elif amount > most[key]:
                message = f"The {key} min of {name} ({quota.spec.min[key]}) is above its max ({quota.spec.max[key]})."
                yield Problem("min_above_max", name, f"min.{key}", message)
        yield from (malformed(quota, key) for key in quota.malformed if key in _WEBHOOK_PARSES)
        if records.STRICT_KEYS not in quota.malformed:
            yield from self._strict_max(quota, most)

    def _strict_max(self, quota: Quota, most: Resources) -> Problems:
        used = quota.observed.used
        for key in records.names_annotation(quota.spec.annotations.get(records.STRICT_KEYS, "")):
            if key in used and (key not in most or most[key] < used[key]):
                message = (
                    f"{quota.name} uses {format_quantity(used[key], key)} {key}, and its annotation {records.STRICT_KEYS} "
                    "requires a max of at least that."
                )
                yield Problem("max_below_used", quota.name, f"max.{key}", message)

    def namespaces(self, quota: Quota) -> Problems:
        for namespace in quota.namespaces:
            holders = self.topology.holders[namespace]
            if len(holders) > 1:
                few = sorted(holders - {quota.name}) if len(holders) < 100 else []
                others = listed(few) or f"{len(holders) - 1} other quotas"
                message = f"Namespace {namespace} is also listed by {others}. It can belong to one quota only."
                yield Problem("namespace_taken", quota.name, "namespaces", message, tuple(few) or (WHOLE_CLUSTER,))

    def bound_pods(self, name: str, namespaces: Iterable[str]) -> str:
        """The pods that keep a leaf from becoming a parent, in words; empty if there are none."""
        if name in self.occupied.quota_labels:
            return "pods are labelled with it"
        busy = {namespace for namespace in (name, *namespaces) if namespace in self.occupied.namespaces}
        return f"namespace {listed(busy)} has pods" if busy else ""

    def _transition(self, before: Quota, after: Quota, old_namespaces: Iterable[str]) -> Problems:
        name = after.name
        if before.is_parent and not after.is_parent and (children := self.topology.children[name]):
            message = f"{name} must stay a parent while it has children ({listed(children)})."
            yield Problem("has_children", name, "is_parent", message)
        if after.is_parent and not before.is_parent and (pods := self.bound_pods(name, old_namespaces)):
            message = f"{name} cannot become a parent while {pods}, finished ones included."
            yield Problem("has_pods", name, "is_parent", message)
        if before.tree != after.tree:
            message = (
                f"{name} is in {_tree(before)}, and its label {records.TREE_ID} can never change. "
                "Keep the label, or create a new quota in the other tree."
            )
            yield Problem("tree_changed", name, "tree", message)

    def under_parent(self, quota: Quota) -> Problems:
        """The rules between a quota and its parent, but for the sum of mins."""
        name, parent = quota.name, self.topology.parent_of(quota)
        if parent is None:
            if quota.parent not in (ROOT, ""):
                message = f"The parent of {name}, {quota.parent}, does not exist. Create it, or choose another."
                yield Problem("parent_missing", name, "parent", message)
            return
        above = (parent.name,)
        if not parent.is_parent:
            message = f"{parent.name} is not a parent quota, so it cannot hold {name}. Make it one, or choose another."
            yield Problem("parent_is_leaf", name, "parent", message, above)
        if parent.tree != quota.tree:
            message = f"{name} is in {_tree(quota)} and {parent.name} is in {_tree(parent)}. They must share a tree."
            yield Problem("tree_differs", name, "parent", message, above)
        for key in sorted(quota.spec.max.keys() ^ parent.spec.max.keys()):
            if key in quota.spec.max:
                fact = f"{name} has a max for {key}, and its parent {parent.name} has none."
                yield self._max_key(name, key, fact, above)
            elif not self.setup.enable_update_resource_key:
                fact = f"{name} has no max for {key}, and its parent {parent.name} has one."
                yield self._max_key(name, key, fact, above)
        for key in sorted(quota.spec.min.keys() - parent.spec.min.keys()):
            message = f"{name} has a min for {key}, so its parent {parent.name} needs one too."
            yield Problem("min_keys_differ", name, f"min.{key}", message, above)

    def _max_key(self, name: str, key: str, fact: str, mentions: tuple[str, ...] = ()) -> Problem:
        rule = f"A parent and its children must cap the same resources, unless koord-manager has {KEY_GATE} on."
        if self.setup.enable_update_resource_key:
            rule = "A child can cap only resources that its parent caps."
        return Problem("max_keys_differ", name, f"max.{key}", f"{fact} {rule}", mentions)

    def _children(self, quota: Quota) -> Iterator[Quota]:
        return (self.topology.quotas[child] for child in self.topology.children[quota.name])

    def _children_tree(self, quota: Quota) -> Problems:
        if self.topology.family(quota.name).trees[quota.tree] < len(self.topology.children[quota.name]):
            strays = listed(child.name for child in self._children(quota) if child.tree != quota.tree)
            message = f"{quota.name} is in {_tree(quota)}, and has children in another ({strays})."
            yield Problem("tree_differs", quota.name, "tree", message)

    def _children_keys(self, quota: Quota) -> Problems:
        name, family = quota.name, self.topology.family(quota.name)
        required = 0 if self.setup.enable_update_resource_key else len(self.topology.children[name])
        for key in sorted({*family.max_keys, *quota.spec.max}):
            if key not in quota.spec.max and family.max_keys[key]:
                others = listed(child.name for child in self._children(quota) if key in child.spec.max)
                yield self._max_key(name, key, f"{name} has no max for {key}, and children that have one ({others}).")
            elif key in quota.spec.max and family.max_keys[key] < required:
                others = listed(child.name for child in self._children(quota) if key not in child.spec.max)
                yield self._max_key(name, key, f"{name} has a max for {key}, and children with none ({others}).")
        for key in sorted(key for key, count in family.min_keys.items() if count and key not in quota.spec.min):
            others = listed(child.name for child in self._children(quota) if key in child.spec.min)
            message = f"{name} needs a min for {key}, because it has children with one ({others})."
            yield Problem("min_keys_differ", name, f"min.{key}", message)

    def _share_of_parent(self, before: Quota | None, quota: Quota) -> Problems:
        if (parent := self.topology.parent_of(quota)) is None:
            return
        own = written_min(quota)
        held = written_min(before) if before and before.parent == quota.parent else {}
        for key, room in sorted(self.topology.room(parent, quota.name).items()):
            if room < 0:
                message = (
                    f"The other children of {parent.name} already have {format_quantity(-room, key)} {key} more min than it has. "
                    "Raise its min, or lower theirs."
                )
            elif own.get(key, 0) > room and key in parent.spec.min:
                left = format_quantity(max(room - held.get(key, 0), 0), key)
                message = (
                    f"The {key} min of {parent.name} has {left} left for its children, so the min of {quota.name} "
                    f"can be at most {format_quantity(room, key)}, not {quota.spec.min[key]}."
                )
            else:
                continue
            yield Problem("min_above_parent", quota.name, f"min.{key}", message, (parent.name,))

    def children_min(self, quota: Quota) -> Problems:
        own = written_min(quota)
        for key, amount in sorted(self.topology.family(quota.name).min.items()):
            if key in own and amount > own[key]:
                message = (
                    f"The children of {quota.name} have {format_quantity(amount, key)} {key} of min between them, which is "
                    f"{format_quantity(amount - own[key], key)} more than its own ({quota.spec.min[key]})."
                )
                yield Problem("min_below_children", quota.name, f"min.{key}", message)

    def _guarantee(self, quota: Quota) -> Problems:
        """With guaranteed usage, a higher min must fit into what some ancestor is already guaranteed."""
        if not (self.setup.guarantee_usage and quota.tree):
            return
        need, member, seen = max_resources(written_min(quota), quota.observed.guaranteed), quota, set()
        while not _within(need, member.observed.guaranteed):
            seen.add(member.name)
            parent = self.topology.parent_of(member)
            if parent is None or parent.name in seen:
                for key, short in sorted(subtract(need, member.observed.guaranteed).items()):
                    if short > 0:
                        message = (
                            f"{member.name} is {format_quantity(short, key)} {key} short of guaranteeing the min of {quota.name} "
                            "beside what the other quotas of its tree use or are guaranteed."
                        )
                        yield Problem("min_not_guaranteed", quota.name, f"min.{key}", message, (member.name,))
                return
            siblings = subtract(self.topology.family(parent.name).guaranteed, member.observed.guaranteed)
            need, member = max_resources(written_min(parent), total((need, siblings))), parent


def normalized(spec: Spec) -> Spec:
    """The schema takes a 64-bit integer or a string without spaces, and nothing else."""

    def clean(quantities: Quantities) -> Quantities:
        return {
            key: value if isinstance(value, int) and abs(value) < 2**63 else str(value).strip()
            for key, value in quantities.items()
        }

    return replace(spec, min=clean(spec.min), max=clean(spec.max))


def with_defaults(topology: QuotaTopology, quota: Quota) -> Quota:
    """A new quota as the mutating webhook stores it: with a parent, that parent's tree, and a weight for each max.

    The webhook also respells quantities, ``2048Mi`` as ``2Gi``. It leaves this result exactly as it is.
    """
    spec = replace(quota.spec, min=_canonical(quota.spec.min), max=_canonical(quota.spec.max))
    if quota.name == ROOT:
        return quota_from(ROOT, spec)
    labels, annotations = spec.labels | {PARENT: quota.parent}, dict(spec.annotations)
    parent = topology.parent_of(quota)
    if parent and parent.tree and not quota.tree:
        labels[TREE_ID] = parent.tree
    complete = annotations.get(SHARED_WEIGHT) and quota.shared_weight.keys() == spec.max.keys()
    if not complete and SHARED_WEIGHT not in quota.malformed:
        given = {key: format_quantity(weight, key) for key, weight in quota.shared_weight.items() if key in spec.max}
        annotations[SHARED_WEIGHT] = msgspec.json.encode(spec.max | given, order="sorted").decode()
    return quota_from(quota.name, replace(spec, labels=labels, annotations=annotations))


def _canonical(quantities: Quantities) -> Quantities:
    """A binary suffix stays binary, and any other spelling becomes decimal."""
    return {
        key: format_quantity(parse_quantity(value), key if str(value).endswith("i") else "")
        for key, value in quantities.items()
    }
