"""Koordinator's quota webhook: the defaults that it fills in, and the rules by which it refuses a write.

`WebhookRules` checks a quota that is already in its `QuotaTopology`. The same methods check the final state of a
change, each step towards that state, and the quotas as they are stored.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from koordui.core.capabilities import Capability, Release
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Quantities, Resources, max_resources, parse_resources, subtract, total
from koordui.core.wording import listed
from quotas.engine import records, tree
from quotas.engine.records import BUILT_IN, PARENT, ROOT, SHARED_WEIGHT, SYSTEM, TREE_ID, Quota, Spec, quota_from

Problems = Iterator[Problem]
_RESOURCE_KEY_GATE = "ElasticQuotaEnableUpdateResourceKey"
_EXAMPLES = {records.NAMESPACES: '["team-a"]', records.STRICT_KEYS: '["cpu"]'}


def written_min(quota: Quota) -> Resources:
    """The min with resource names as written. Unlike `Quota.min`, the webhook keeps deprecated names."""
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
        for resource, amount in written_min(child).items():
            self.min[resource] += sign * amount
            self.min_keys[resource] += sign
        for resource in child.spec.max:
            self.max_keys[resource] += sign
        for resource, amount in child.observed.guaranteed.items():
            self.guaranteed[resource] += sign * amount
        self.trees[child.tree] += sign


class QuotaTopology:
    """The quotas by name, indexed so that checking or changing one never visits its siblings."""

    def __init__(self, quotas: Iterable[Quota]) -> None:
        self.quotas: dict[str, Quota] = {}
        """If several quotas share a name, this has the one whose namespace sorts first."""
        self.duplicates: dict[str, list[Quota]] = {}
        """All the quotas with each name that is used more than once."""
        self.parents: dict[str, str] = {}
        self.children: defaultdict[str, set[str]] = defaultdict(set)
        self.namespace_owners: defaultdict[str, set[str]] = defaultdict(set)
        """The quotas that list each namespace."""
        self._child_totals: dict[str, ChildTotals] = {}
        for quota in quotas:
            if first := self.quotas.get(quota.name):
                self.duplicates.setdefault(quota.name, [first]).append(quota)
            if first is None or quota.namespace < first.namespace:
                self.put(quota.name, quota)

    def put(self, name: str, quota: Quota | None) -> Quota | None:
        """Stores or removes a quota, and returns the one it replaces."""
        if old := self.quotas.pop(name, None):
            del self.parents[name]
            self.children[old.parent].discard(name)
            for namespace in old.namespaces:
                self.namespace_owners[namespace].discard(name)
            if totals := self._child_totals.get(old.parent):
                totals.count(old, -1)
        if quota:
            self.quotas[name], self.parents[name] = quota, quota.parent
            self.children[quota.parent].add(name)
            for namespace in quota.namespaces:
                self.namespace_owners[namespace].add(name)
            if totals := self._child_totals.get(quota.parent):
                totals.count(quota, 1)
        return old

    def child_totals(self, name: str) -> ChildTotals:
        if name not in self._child_totals:
            totals = self._child_totals[name] = ChildTotals()
            for child in self.children[name]:
                totals.count(self.quotas[child], 1)
        return self._child_totals[name]

    def parent_of(self, quota: Quota) -> Quota | None:
        """None if the parent is missing, or if it is the root, which puts no limit on its children."""
        return None if quota.parent == ROOT else self.quotas.get(quota.parent)

    def available_min(self, parent: Quota, child: str) -> Resources:
        """The highest min that `child` can have under `parent`. Negative if the other children already exceed it."""
        limit, taken = written_min(parent), self.child_totals(parent.name).min
        own = written_min(self.quotas[child]) if child in self.children[parent.name] else {}
        return {
            resource: limit.get(resource, 0) - taken[resource] + own.get(resource, 0) for resource in {*limit, *taken}
        }

    def depths(self, names: Iterable[str]) -> dict[str, int]:
        return tree.depths(names, self.parents)


def normalized(spec: Spec) -> Spec:
    """Makes each quantity a 64-bit integer or a string without spaces, since the CRD accepts nothing else."""

    def clean(quantities: Quantities) -> Quantities:
        return {
            resource: value if isinstance(value, int) and abs(value) < 2**63 else str(value).strip()
            for resource, value in quantities.items()
        }

    return replace(spec, min=clean(spec.min), max=clean(spec.max))


def with_defaults(topology: QuotaTopology, quota: Quota, manager: Release) -> Quota:
    """A new quota as the mutating webhook stores it: with a parent, that parent's tree, and a weight for each max.

    The webhook also rewrites quantities, such as ``2048Mi`` to ``2Gi``. It would change nothing in this result.
    """
    spec = replace(quota.spec, min=_canonical(quota.spec.min), max=_canonical(quota.spec.max))
    if quota.name == ROOT:
        return quota_from(ROOT, spec)
    labels, annotations = spec.labels | {PARENT: quota.parent}, dict(spec.annotations)
    parent = topology.parent_of(quota)
    if parent and parent.tree and not quota.tree:
        labels[TREE_ID] = parent.tree
    kept = not manager.has(Capability.COMPLETES_SHARED_WEIGHT) or quota.shared_weight.keys() == spec.max.keys()
    complete = annotations.get(SHARED_WEIGHT) and kept
    if not complete and SHARED_WEIGHT not in quota.malformed:
        given = {
            resource: format_quantity(weight, resource)
            for resource, weight in quota.shared_weight.items()
            if resource in spec.max
        }
        annotations[SHARED_WEIGHT] = msgspec.json.encode(spec.max | given, order="sorted").decode()
    return quota_from(quota.name, replace(spec, labels=labels, annotations=annotations))


def _canonical(quantities: Quantities) -> Quantities:
    """A binary suffix stays binary, and any other form becomes decimal."""
    return {
        resource: format_quantity(parse_quantity(value), resource if str(value).endswith("i") else "")
        for resource, value in quantities.items()
    }


@dataclass(frozen=True)
class PodLocations:
    """The quota labels and namespaces that pods have. Finished pods count, because they block the webhook too."""

    quota_labels: Container[str] = frozenset()
    namespaces: Container[str] = frozenset()


def limits_as_text(spec: Spec) -> tuple[dict[str, str], ...]:
    """Min and max as text. To the webhook, ``2Gi`` differs from ``2147483648``, but ``4`` equals ``"4"``."""
    return tuple({resource: str(value) for resource, value in side.items()} for side in (spec.min, spec.max))


def is_checked(before: Quota | None, after: Quota) -> bool:
    """Whether the webhook checks this write. It accepts any update that leaves these fields unchanged."""

    def fields(spec: Spec) -> tuple[object, ...]:
        labels = [spec.labels.get(key, "") for key in (records.PARENT, records.IS_PARENT, records.TREE_ID)]
        return limits_as_text(spec), labels, spec.annotations.get(records.NAMESPACES, "")

    return before is None or fields(before.spec) != fields(after.spec)


def is_forced(quota: Quota) -> bool:
    """Whether the quota has one of the labels that make the webhook skip its checks of the sums of mins."""
    return quota.is_root or quota.spec.labels.get(records.ALLOW_FORCE_UPDATE) == "true"


def malformed_annotation(quota: Quota, key: str) -> Problem:
    example = _EXAMPLES.get(key, '{"cpu": "4"}')
    message = f"The annotation {key} of {quota.name} cannot be parsed. It must be JSON such as {example}."
    return Problem("malformed_annotation", quota.name, records.FIELD_NAMES[key], message)


def cycle_error(quota: Quota) -> Problem:
    message = (
        f"With {quota.parent} as its parent, the ancestors of {quota.name} form a cycle, which makes the scheduler "
        "run out of memory. Choose a parent that leads to the root."
    )
    return Problem("cycle", quota.name, "parent", message, (WHOLE_CLUSTER,))


def _tree_name(quota: Quota) -> str:
    return f"tree {quota.tree}" if quota.tree else "the default tree"


@dataclass(frozen=True)
class WebhookRules:
    topology: QuotaTopology
    pod_locations: PodLocations
    config: KoordinatorConfig

    @property
    def resource_key_gate(self) -> str:
        """Names the gate for a sentence, with the release that brings it if koord-manager is older."""
        needed, gate = Capability.MAX_KEYS_GATE, f"the feature gate {_RESOURCE_KEY_GATE}"
        return gate if self.config.manager.has(needed) else f"{gate} (new in {needed.since})"

    @property
    def _checks_min_keys(self) -> bool:
        """Without this rule, a parent's missing min counts as 0 in the sums of mins."""
        return self.config.manager.has(Capability.MIN_KEYS_WITHIN_PARENT)

    def step(self, before: Quota | None, after: Quota | None) -> Problems:
        """Why one request would be refused or would create a cycle. The topology must already hold its result."""
        if after is None:
            yield from self.deletion(before) if before else ()
            return
        moved = before is None or before.parent != after.parent
        name, topology = after.name, self.topology
        if moved and topology.children[name] and topology.depths([name]).get(name) == tree.IN_CYCLE:
            yield cycle_error(after)
        if is_checked(before, after):
            yield from self.write(before, after, before.namespaces if before else ())

    def write(self, before: Quota | None, after: Quota, old_namespaces: Iterable[str]) -> Problems:
        """Applies every rule for a create or an update."""
        if before and after.name in (ROOT, SYSTEM):
            yield Problem("built_in", after.name, "", f"{after.name} is built in and cannot be edited.")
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
            yield from self._min_within_parent(before, after)
            yield from self.children_min(after)
            yield from self._guarantee(after)

    def deletion(self, quota: Quota) -> Problems:
        name = quota.name
        if name in BUILT_IN:
            yield Problem("built_in", name, "", f"{name} is built in and cannot be deleted.")
            return
        if children := self.topology.children[name]:
            message = f"{name} still has children ({listed(children)}). Move or delete them too."
            yield Problem("has_children", name, "", message)
        if name in self.pod_locations.quota_labels:
            message = f"Pods are still labelled with {name}. Delete or relabel them first, including finished pods."
            yield Problem("has_pods", name, "", message)

    def own_values(self, quota: Quota) -> Problems:
        name, mins, maxes = quota.name, written_min(quota), parse_resources(quota.spec.max)
        # A default weight is a copy of the max, so the max's error covers it.
        weights = {
            resource: weight for resource, weight in quota.shared_weight.items() if weight != maxes.get(resource)
        }
        for side, amounts in (("max", maxes), ("min", mins), ("shared_weight", weights)):
            for resource in (resource for resource, amount in amounts.items() if amount < 0):
                message = f"The {resource} {side.replace('_', ' ')} of {name} cannot be negative."
                yield Problem("negative", name, f"{side}.{resource}", message)
        for resource, amount in mins.items():
            if resource not in maxes:
                message = f"{name} has a min for {resource} but no max. Give it a max, or remove the min."
                yield Problem("min_without_max", name, f"min.{resource}", message)
            elif amount > maxes[resource]:
                low, high = quota.spec.min[resource], quota.spec.max[resource]
                message = f"The {resource} min of {name} ({low}) is above its max ({high})."
                yield Problem("min_above_max", name, f"min.{resource}", message)
        if SHARED_WEIGHT in quota.malformed:
            yield malformed_annotation(quota, SHARED_WEIGHT)
        if self.config.manager.has(Capability.STRICT_MAX):
            yield from self._strict_max(quota, maxes)

    def _strict_max(self, quota: Quota, maxes: Resources) -> Problems:
        if records.STRICT_KEYS in quota.malformed:
            yield malformed_annotation(quota, records.STRICT_KEYS)
            return
        used = quota.observed.used
        for resource in records.names_annotation(quota.spec.annotations.get(records.STRICT_KEYS, "")):
            if resource in used and (resource not in maxes or maxes[resource] < used[resource]):
                message = (
                    f"{quota.name} uses {format_quantity(used[resource], resource)} of {resource}, and its annotation "
                    f"{records.STRICT_KEYS} requires a max of at least that."
                )
                yield Problem("max_below_used", quota.name, f"max.{resource}", message)

    def namespaces(self, quota: Quota) -> Problems:
        for namespace in quota.namespaces:
            owners = self.topology.namespace_owners[namespace]
            if len(owners) > 1:
                named = sorted(owners - {quota.name}) if len(owners) < 100 else []
                others = listed(named) or f"{len(owners) - 1} other quotas"
                message = f"Namespace {namespace} is also listed by {others}. A namespace can belong to only one quota."
                yield Problem("namespace_taken", quota.name, "namespaces", message, tuple(named) or (WHOLE_CLUSTER,))

    def blocking_pods(self, name: str, namespaces: Iterable[str]) -> str:
        """Describes the pods that keep a leaf from becoming a parent. Empty if there are none."""
        if name in self.pod_locations.quota_labels:
            return "pods are labelled with it"
        busy = {namespace for namespace in (name, *namespaces) if namespace in self.pod_locations.namespaces}
        return f"namespace {listed(busy)} has pods" if busy else ""

    def _transition(self, before: Quota, after: Quota, old_namespaces: Iterable[str]) -> Problems:
        name = after.name
        if before.is_parent and not after.is_parent and (children := self.topology.children[name]):
            message = f"{name} must stay a parent while it has children ({listed(children)})."
            yield Problem("has_children", name, "is_parent", message)
        if after.is_parent and not before.is_parent and (pods := self.blocking_pods(name, old_namespaces)):
            message = f"{name} cannot become a parent while {pods}. Finished pods count too."
            yield Problem("has_pods", name, "is_parent", message)
        if before.tree != after.tree:
            message = (
                f"{name} is in {_tree_name(before)} and cannot change trees. "
                f"Keep its label {records.TREE_ID}, or create a new quota in the other tree."
            )
            yield Problem("tree_changed", name, "tree", message)

    def under_parent(self, quota: Quota) -> Problems:
        """Applies the rules between a quota and its parent, except the one for the sum of mins."""
        name, parent = quota.name, self.topology.parent_of(quota)
        if parent is None:
            if quota.parent not in (ROOT, ""):
                message = f"The parent of {name}, {quota.parent}, does not exist. Create it, or choose another parent."
                yield Problem("parent_missing", name, "parent", message)
            return
        mentions = (parent.name,)
        if not parent.is_parent:
            message = (
                f"{parent.name} is not a parent quota, so {name} cannot be its child. "
                "Make it a parent, or choose another parent."
            )
            yield Problem("parent_is_leaf", name, "parent", message, mentions)
        if parent.tree != quota.tree:
            message = (
                f"{name} is in {_tree_name(quota)} and {parent.name} is in {_tree_name(parent)}. "
                "A child must be in the same tree as its parent."
            )
            yield Problem("tree_differs", name, "parent", message, mentions)
        for resource in sorted(quota.spec.max.keys() ^ parent.spec.max.keys()):
            if resource in quota.spec.max:
                fact = f"{name} has a max for {resource}, but its parent {parent.name} has none."
                yield self._max_keys_differ(name, resource, fact, mentions)
            elif not self.config.in_effect.enable_update_resource_key:
                fact = f"{name} has no max for {resource}, but its parent {parent.name} has one."
                yield self._max_keys_differ(name, resource, fact, mentions)
        for resource in sorted(quota.spec.min.keys() - parent.spec.min.keys()) if self._checks_min_keys else ():
            message = f"{name} has a min for {resource}, so its parent {parent.name} needs one too."
            yield Problem("min_keys_differ", name, f"min.{resource}", message, mentions)

    def _max_keys_differ(self, name: str, resource: str, fact: str, mentions: tuple[str, ...] = ()) -> Problem:
        rule = (
            "A parent and its children must limit the same resources, unless koord-manager has "
            f"{self.resource_key_gate} on."
        )
        if self.config.in_effect.enable_update_resource_key:
            rule = "A child can limit only the resources that its parent limits."
        return Problem("max_keys_differ", name, f"max.{resource}", f"{fact} {rule}", mentions)

    def _children(self, quota: Quota) -> Iterator[Quota]:
        return (self.topology.quotas[child] for child in self.topology.children[quota.name])

    def _children_tree(self, quota: Quota) -> Problems:
        if self.topology.child_totals(quota.name).trees[quota.tree] < len(self.topology.children[quota.name]):
            others = listed(child.name for child in self._children(quota) if child.tree != quota.tree)
            message = (
                f"{quota.name} is in {_tree_name(quota)}, but some of its children are in another tree ({others})."
            )
            yield Problem("tree_differs", quota.name, "tree", message)

    def _children_keys(self, quota: Quota) -> Problems:
        name, totals = quota.name, self.topology.child_totals(quota.name)
        required = 0 if self.config.in_effect.enable_update_resource_key else len(self.topology.children[name])
        for resource in sorted({*totals.max_keys, *quota.spec.max}):
            if resource not in quota.spec.max and totals.max_keys[resource]:
                others = listed(child.name for child in self._children(quota) if resource in child.spec.max)
                fact = f"{name} has no max for {resource}, but some of its children have one ({others})."
                yield self._max_keys_differ(name, resource, fact)
            elif resource in quota.spec.max and totals.max_keys[resource] < required:
                others = listed(child.name for child in self._children(quota) if resource not in child.spec.max)
                fact = f"{name} has a max for {resource}, but some of its children have none ({others})."
                yield self._max_keys_differ(name, resource, fact)
        for resource in sorted((+totals.min_keys).keys() - quota.spec.min.keys()) if self._checks_min_keys else ():
            others = listed(child.name for child in self._children(quota) if resource in child.spec.min)
            message = f"{name} needs a min for {resource}, because some of its children have one ({others})."
            yield Problem("min_keys_differ", name, f"min.{resource}", message)

    def _min_within_parent(self, before: Quota | None, quota: Quota) -> Problems:
        if (parent := self.topology.parent_of(quota)) is None:
            return
        mins = written_min(quota)
        old_mins = written_min(before) if before and before.parent == quota.parent else {}
        for resource, available in sorted(
            (dict.fromkeys(mins, 0) | self.topology.available_min(parent, quota.name)).items()
        ):
            if available < 0:
                message = (
                    f"The {resource} mins of the other children of {parent.name} already exceed its own min by "
                    f"{format_quantity(-available, resource)}. Raise the min of {parent.name}, or lower theirs."
                )
            elif mins.get(resource, 0) > available and resource in parent.spec.min:
                fact = f"All of {parent.name}'s {resource} min is assigned to its children"
                if (unassigned := available - old_mins.get(resource, 0)) > 0:
                    left = format_quantity(unassigned, resource)
                    fact = f"The {resource} min of {parent.name} has {left} left for its children"
                message = (
                    f"{fact}, so the min of {quota.name} can be at most {format_quantity(available, resource)}, "
                    f"not {quota.spec.min[resource]}."
                )
            elif mins.get(resource, 0) > available and not self._checks_min_keys:
                message = f"{parent.name} has no {resource} min, so the min of its child {quota.name} can only be 0."
            else:
                continue
            yield Problem("min_above_parent", quota.name, f"min.{resource}", message, (parent.name,))

    def children_min(self, quota: Quota) -> Problems:
        mins = written_min(quota)
        for resource, assigned in sorted(self.topology.child_totals(quota.name).min.items()):
            if assigned > mins.get(resource, 0) and (resource in mins or not self._checks_min_keys):
                message = (
                    f"The {resource} mins of the children of {quota.name} add up to "
                    f"{format_quantity(assigned, resource)}, which is "
                    f"{format_quantity(assigned - mins.get(resource, 0), resource)} more than its own min of "
                    f"{quota.spec.min.get(resource, 0)}."
                )
                yield Problem("min_below_children", quota.name, f"min.{resource}", message)

    def _guarantee(self, quota: Quota) -> Problems:
        """With ``ElasticQuotaGuaranteeUsage``, a higher min must fit into what some ancestor is already guaranteed."""
        if not (self.config.in_manager.guarantee_usage and quota.tree):
            return
        need, member = max_resources(written_min(quota), quota.observed.guaranteed), quota
        for name in tree.lineage(quota.name, self.topology.parents)[1:]:
            if all(missing <= 0 for missing in subtract(need, member.observed.guaranteed).values()):
                return
            siblings = subtract(self.topology.child_totals(name).guaranteed, member.observed.guaranteed)
            member = self.topology.quotas[name]
            need = max_resources(written_min(member), total((need, siblings)))
        for resource, missing in sorted(subtract(need, member.observed.guaranteed).items()):
            if missing > 0:
                message = (
                    f"{member.name} cannot guarantee the {resource} min of {quota.name}. It would need "
                    f"{format_quantity(missing, resource)} more, given what the other quotas in its tree use or are "
                    "guaranteed."
                )
                yield Problem("min_not_guaranteed", quota.name, f"min.{resource}", message, (member.name,))
