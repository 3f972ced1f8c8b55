"""Who may change which quota. A role on the whole cluster allows everything, so this module is about subtrees.

An editor of a subtree divides its top quota among the quotas below it. They may do nothing that gets their subtree more
of the cluster, and nothing that affects someone else's quota, namespace or pods.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.operations import Document, Operation
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from koordui.core.resources import Resources, add_to, max_resources
from quotas import snapshot
from quotas.changes.operations import spec_of
from quotas.engine import records
from quotas.engine.gpu_model import budgets
from quotas.engine.records import ROOT, Quota, is_users_key, quota_from
from quotas.engine.status import SchedulerState
from quotas.engine.tree import build_tree, lineage, subtrees
from quotas.engine.webhook import is_forced

Problems = Iterator[Problem]
ESCAPE_LABELS = (
    records.ALLOW_FORCE_UPDATE,
    records.IS_ROOT,
    records.TREE_ID,
    records.PROFILE,
    records.IGNORE_DEFAULT_TREE,
)


def check_write(
    access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
) -> list[Problem]:
    """Why the user may not preview or propose the operations (`role` is viewer), or may not make them (editor)."""
    if access.has(role, cluster):
        return []
    present, granted_roots = snapshot.Snapshot(cluster).state, access.subtrees(role, cluster)
    if after:
        present = replace(
            present, tree=build_tree(_SubtreeCheck(present, granted_roots, list(after)).new.values(), present.config)
        )
    delegation = _SubtreeCheck(present, granted_roots, operations)
    return list(dict.fromkeys(delegation.viewer_problems() if role == Role.VIEWER else delegation.editor_problems()))


def reaches_outside(access: Access, cluster: Cluster, operations: list[Operation]) -> bool:
    """Whether the operations need something from outside the subtrees that the user can see."""
    if access.has(Role.VIEWER, cluster):
        return False
    return any(
        _SubtreeCheck(
            snapshot.Snapshot(cluster).state, access.subtrees(Role.VIEWER, cluster), operations
        ).editor_problems()
    )


def _denied(name: str, field: str, message: str) -> Problem:
    return Problem("permission_denied", name, field, message)


def _quota(name: str, document: Document) -> Quota | None:
    return quota_from(name, spec_of(document)) if document else None


def _covered_namespaces(quota: Quota) -> set[str]:
    """The namespaces whose pods go to a quota: those that it lists, and its own if it has that namespace's name."""
    return {*quota.namespaces, *([quota.name] if quota.name == quota.namespace else [])}


def _weights(quota: Quota) -> Resources:
    return quota.shared_weight if any(quota.shared_weight.values()) else quota.max


def _raised(before: Resources, after: Resources) -> list[str]:
    return sorted(key for key, amount in after.items() if amount > before.get(key, 0))


def _reserved_min(quotas: dict[str, Quota], names: set[str]) -> dict[str, Resources]:
    """How much each of these quotas requests even without pods, because it or a descendant does not lend."""
    parents = {name: quotas[name].parent for name in names}
    asked: dict[str, Resources] = {name: {} for name in names}
    for name in sorted(names, key=lambda name: -len(lineage(name, parents))):
        if not quotas[name].allow_lent:
            asked[name] = max_resources(asked[name], quotas[name].min)
        if parents[name] in asked and parents[name] != name:
            add_to(asked[parents[name]], asked[name])
    return asked


class _SubtreeCheck:
    def __init__(self, present: SchedulerState, granted_roots: set[str], operations: list[Operation]) -> None:
        self.state, self.granted_roots, self.old = present, granted_roots, present.tree.quotas
        self.edits = [(op.name, _quota(op.name, op.before), _quota(op.name, op.after)) for op in operations]
        after = self.old | {name: quota for name, _, quota in self.edits}
        self.new = {name: quota for name, quota in after.items() if quota}
        self.old_parents = {name: quota.parent for name, quota in self.old.items()}
        self.new_parents = {name: quota.parent for name, quota in self.new.items()}
        self.owned = subtrees(self.old.values(), granted_roots)
        same_shape = self.new_parents == self.old_parents
        self.owned_after = self.owned if same_shape else subtrees(self.new.values(), granted_roots)

    def viewer_problems(self) -> Problems:
        """A hidden quota is refused in the same words as one that does not exist."""
        for name, before, after in self.edits:
            if before and not self._is_owned(before):
                yield _denied("", "", "The change names a quota that does not exist, or that you have no role on.")
            elif after and not (before and after.parent in (before.parent, ROOT)) and not self._has_owned_parent(after):
                yield _denied(name, "parent", f"Choose a parent for {name} among the quotas that you have a role on.")
        yield from self._taken_names()

    def _taken_names(self) -> Problems:
        """A new quota would take over a built-in quota of its name, or quotas that name it as their missing parent."""
        created = {name for name, before, _ in self.edits if not before}
        for name in sorted(created & self.old.keys() - self.owned):
            yield _denied(name, "name", f"The name {name} is taken. Names are unique across the cluster.")
        for name in sorted(self.owned_after - self.owned - created):
            if (parent := self.new[name].parent) in created:
                yield _denied(parent, "name", f"The name {parent} is taken: other quotas have it as their parent.")

    def _is_owned(self, quota: Quota) -> bool:
        """This looks at the parent, because a quota of the same name in another namespace may be someone else's."""
        return quota.name in self.granted_roots or quota.parent in self.owned

    def _has_owned_parent(self, quota: Quota) -> bool:
        return quota.parent in self.owned or quota.parent in self.owned_after - self.old.keys()

    def editor_problems(self) -> Problems:
        owned_namespaces = self._owned_namespaces()
        allowed_namespaces = owned_namespaces | {self.old[name].namespace for name in self.owned}
        for name, before, after in self.edits:
            problems = list(self._position_problems(name, before, after))
            yield from problems
            if after and not problems:
                yield from self._escape_problems(before, after)
                yield from self._namespace_problems(before, after, owned_namespaces, allowed_namespaces)
        yield from self._taken_names()
        yield from self._pod_problems(owned_namespaces)
        yield from self._lending_problems()

    def _lending_problems(self) -> Problems:
        """A quota that does not lend always requests its whole min, so its ancestors cannot lend that much either."""
        before, after = _reserved_min(self.old, self.owned), _reserved_min(self.new, self.owned_after)
        for name in sorted(self.granted_roots & before.keys() & after.keys()):
            if not self._roots_above(self.new[name], self.new_parents) and self.new[name].allow_lent:
                for key in _raised(before[name], after[name]):
                    message = f"Less of the {key} min of {name} could be lent, as a quota below it would not lend."
                    yield _denied(name, "allow_lent", message)

    def _roots_above(self, quota: Quota, parents: dict[str, str]) -> set[str]:
        """The ancestors of this quota on which the user has a role."""
        return (
            self.granted_roots.intersection(lineage(quota.parent, parents)) - {quota.name}
            if quota.parent in parents
            else set()
        )

    def _position_problems(self, name: str, before: Quota | None, after: Quota | None) -> Problems:
        sides = ((before, self.old_parents), (after, self.new_parents))
        above = [self._roots_above(quota, parents) for quota, parents in sides if quota]
        if set.intersection(*above):
            return
        if any(above):
            # Only the quota that is moved is refused, and not the descendants that move with it.
            if before and after and before.parent != after.parent:
                yield _denied(name, "parent", f"You cannot move {name} into or out of a subtree that you edit.")
        elif name not in self.granted_roots or name == ROOT:
            yield _denied(name, "", f"Changing {name} needs the editor role on it, or on a quota above it.")
        elif before and after:
            yield from _root_growth_problems(before, after)
        else:
            yield _denied(
                name, "", f"{name} is the top of your subtree, so you cannot {'delete' if before else 'create'} it."
            )

    def _escape_problems(self, before: Quota | None, after: Quota) -> Problems:
        name, parent = after.name, self.new.get(after.parent)
        inherited = {records.TREE_ID: parent.tree if parent else ""}
        old = before.spec.labels if before else inherited
        for key in ESCAPE_LABELS:
            if (value := after.spec.labels.get(key)) and value != old.get(key):
                yield _denied(name, f"labels.{key}", f"Only an editor of the whole cluster can set {key} on {name}.")
        if before and is_forced(after) and (before.min, before.parent) != (after.min, after.parent):
            yield _denied(
                name, "min", f"{name} skips the webhook's check of min, so you cannot move it or change its min."
            )
        # Without this feature gate the edit is invalid anyway, and that error is more useful.
        if parent and self.state.config.in_effect.enable_update_resource_key:
            for key in sorted(parent.max.keys() - after.max.keys()):
                if before is None or key in before.max or before.parent != after.parent:
                    yield _denied(
                        name, f"max.{key}", f"Without a max for {key}, the pods of {name} escape every limit on it."
                    )

    def _owned_namespaces(self) -> set[str]:
        """The namespaces that only the user's quotas cover."""
        claimed: dict[bool, set[str]] = {True: set(), False: set()}
        for name, quota in self.old.items():
            claimed[name in self.owned] |= _covered_namespaces(quota)
        return claimed[True] - claimed[False]

    def _namespace_problems(
        self, before: Quota | None, after: Quota, owned_namespaces: set[str], allowed_namespaces: set[str]
    ) -> Problems:
        for namespace in sorted(
            _covered_namespaces(after) - owned_namespaces - (_covered_namespaces(before) if before else set())
        ):
            field = "namespaces" if namespace in after.namespaces else "name"
            yield _denied(
                after.name, field, f"{after.name} would take the pods of namespace {namespace}, which is not yours."
            )
        if after.namespace not in allowed_namespaces:
            yield _denied(after.name, "namespace", f"None of your quotas is in or covers namespace {after.namespace}.")

    def _pod_problems(self, owned_namespaces: set[str]) -> Problems:
        old, new = self.state.tree, build_tree(self.new.values(), self.state.config)
        for namespace, label in (demand.key for demand in self.state.demand):
            was, now = (tree.place((namespace, label)).quota or "" for tree in (old, new))
            if was in self.owned and now != was and now not in self.owned_after:
                yield _denied(was, "", f"Pods in {namespace} would leave {was} for a quota that is not yours.")
            elif label and was not in self.owned and now in self.owned_after and namespace not in owned_namespaces:
                yield _denied(now, "name", f"{now} would take pods that are labelled with its name and are not yours.")


def _root_growth_problems(before: Quota, after: Quota) -> Problems:
    """The edits that would get the top quota of a subtree more than it was given."""
    name = before.name

    def denied(field: str, keys: Iterable[str], action: str) -> Problems:
        return (_denied(name, f"{field}.{key}", f"{top} {action.format(key)}.") for key in keys)

    top = f"{name} is the top of your subtree, so you cannot"
    yield from denied("min", grown := _raised(before.min, after.min), "raise its {} min")
    yield from denied("max", raised := _raised(before.max, after.max), "raise its {} max")
    yield from denied("max", sorted(after.max.keys() - before.max.keys() - {*raised}), "give it a max for {}")
    yield from denied("max", sorted(before.max.keys() - after.max.keys()), "lift its limit on {}")
    weights = (key for key in _raised(_weights(before), _weights(after)) if key not in raised)
    yield from denied("shared_weight", weights, "raise its {} weight")
    old, new = budgets(before), budgets(after)
    yield from denied("budgets", (key for key in old if key not in new or new[key] > old[key]), "raise its {} budget")
    if before.allow_lent and not after.allow_lent:
        yield _denied(name, "allow_lent", f"{top} stop it from lending.")
    yield from denied("min", sorted(after.min.keys() - before.min.keys() - {*grown}), "give it a min for {}")
    for field in ("parent", "namespace"):
        if getattr(before, field) != getattr(after, field):
            yield _denied(name, field, f"{top} move it.")
    for section, keys in (("labels", ESCAPE_LABELS), ("annotations", (records.ADMISSION, records.STRICT_KEYS))):
        was, now = getattr(before.spec, section), getattr(after.spec, section)
        guarded = (*keys, *filter(is_users_key, was | now))
        yield from denied(section, (key for key in guarded if was.get(key) != now.get(key)), "change {}")
