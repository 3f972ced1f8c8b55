"""Who may change which quota. A role on the whole cluster allows everything; this is about roles on subtrees.

A subtree's editor divides its top quota among the quotas below it. Nothing they do may win them more of the cluster,
or reach a quota, a namespace or a pod that is someone else's.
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
    present, tops = snapshot.scheduler_state(cluster), access.subtrees(role, cluster)
    if after:
        present = replace(present, tree=build_tree(_Delegation(present, tops, list(after)).new.values(), present.setup))
    delegation = _Delegation(present, tops, operations)
    return list(dict.fromkeys(delegation.unseen() if role == Role.VIEWER else delegation.overreach()))


def reaches_outside(access: Access, cluster: Cluster, operations: list[Operation]) -> bool:
    """Whether the operations take more than the quotas that the user sees can give among themselves."""
    if access.has(Role.VIEWER, cluster):
        return False
    return any(
        _Delegation(snapshot.scheduler_state(cluster), access.subtrees(Role.VIEWER, cluster), operations).overreach()
    )


def _no(name: str, field: str, message: str) -> Problem:
    return Problem("permission_denied", name, field, message)


def _quota(name: str, document: Document) -> Quota | None:
    return quota_from(name, spec_of(document)) if document else None


def _claims(quota: Quota) -> set[str]:
    """The namespaces whose pods a quota takes in: those it lists, and the one it lives in if it has its name."""
    return {*quota.namespaces, *([quota.name] if quota.name == quota.namespace else [])}


def _weights(quota: Quota) -> Resources:
    return quota.shared_weight if any(quota.shared_weight.values()) else quota.max


def _raised(before: Resources, after: Resources) -> list[str]:
    return sorted(key for key, amount in after.items() if amount > before.get(key, 0))


def _unlent(quotas: dict[str, Quota], names: set[str]) -> dict[str, Resources]:
    """For each of these quotas, how much it asks for even when it has no pods."""
    parents = {name: quotas[name].parent for name in names}
    asked: dict[str, Resources] = {name: {} for name in names}
    for name in sorted(names, key=lambda name: -len(lineage(name, parents))):
        if not quotas[name].allow_lent:
            asked[name] = max_resources(asked[name], quotas[name].min)
        if parents[name] in asked and parents[name] != name:
            add_to(asked[parents[name]], asked[name])
    return asked


class _Delegation:
    def __init__(self, present: SchedulerState, tops: set[str], operations: list[Operation]) -> None:
        self.state, self.tops, self.old = present, tops, present.tree.quotas
        self.edits = [(op.name, _quota(op.name, op.before), _quota(op.name, op.after)) for op in operations]
        after = self.old | {name: quota for name, _, quota in self.edits}
        self.new = {name: quota for name, quota in after.items() if quota}
        self.owned = subtrees(self.old.values(), tops)
        self.owned_after = subtrees(self.new.values(), tops)
        self.old_parents = {name: quota.parent for name, quota in self.old.items()}
        self.new_parents = {name: quota.parent for name, quota in self.new.items()}

    def unseen(self) -> Problems:
        """A hidden quota is refused in the same words as one that does not exist."""
        for name, before, after in self.edits:
            if before and not self._holds(before):
                yield _no("", "", "The change names a quota that does not exist, or that you have no role on.")
            elif after and not (before and after.parent in (before.parent, ROOT)) and not self._may_enter(after):
                yield _no(name, "parent", f"Choose a parent for {name} among the quotas that you have a role on.")
        yield from self._taken_names()

    def _taken_names(self) -> Problems:
        """A new quota takes over whatever already goes by its name: a built-in quota's pods, or orphans."""
        created = {name for name, before, _ in self.edits if not before}
        for name in sorted(created & self.old.keys() - self.owned):
            yield _no(name, "name", f"The name {name} is taken. Names are unique across the cluster.")
        for name in sorted(self.owned_after - self.owned - created):
            if (parent := self.new[name].parent) in created:
                yield _no(parent, "name", f"The name {parent} is taken: other quotas have it as their parent.")

    def _holds(self, quota: Quota) -> bool:
        """Goes by the quota's own parent, since its namesake in another namespace may be someone else's."""
        return quota.name in self.tops or quota.parent in self.owned

    def _may_enter(self, quota: Quota) -> bool:
        return quota.parent in self.owned or quota.parent in self.owned_after - self.old.keys()

    def overreach(self) -> Problems:
        theirs = self._namespaces()
        homes = theirs | {self.old[name].namespace for name in self.owned}
        for name, before, after in self.edits:
            problems = list(self._standing(name, before, after))
            yield from problems
            if after and not problems:
                yield from self._escapes(before, after)
                yield from self._captures(before, after, theirs, homes)
        yield from self._taken_names()
        yield from self._pods(theirs)
        yield from self._withheld_min()

    def _withheld_min(self) -> Problems:
        """A quota that does not lend asks for all of its min, and so keeps its ancestors from lending that much."""
        before, after = _unlent(self.old, self.owned), _unlent(self.new, self.owned_after)
        for name in sorted(self.tops & before.keys() & after.keys()):
            if not self._above(self.new[name], self.new_parents) and self.new[name].allow_lent:
                for key in _raised(before[name], after[name]):
                    message = f"A quota that does not lend would keep more of the {key} min of {name} from being lent."
                    yield _no(name, "allow_lent", message)

    def _above(self, quota: Quota, parents: dict[str, str]) -> set[str]:
        """The granted quotas that this one is below."""
        return (
            self.tops.intersection(lineage(quota.parent, parents)) - {quota.name} if quota.parent in parents else set()
        )

    def _standing(self, name: str, before: Quota | None, after: Quota | None) -> Problems:
        sides = ((before, self.old_parents), (after, self.new_parents))
        above = [self._above(quota, parents) for quota, parents in sides if quota]
        if set.intersection(*above):
            return
        if any(above):
            # Only a quota that names another parent is at fault, and not those that go along with it.
            if before and after and before.parent != after.parent:
                yield _no(name, "parent", f"You cannot move {name} into or out of a subtree that you edit.")
        elif name not in self.tops or name == ROOT:
            yield _no(name, "", f"Changing {name} needs the editor role on it, or on a quota above it.")
        elif before and after:
            yield from _growth(before, after)
        else:
            yield _no(
                name, "", f"{name} is the top of your subtree, so you cannot {'delete' if before else 'create'} it."
            )

    def _escapes(self, before: Quota | None, after: Quota) -> Problems:
        name, parent = after.name, self.new.get(after.parent)
        inherited = {records.TREE_ID: parent.tree if parent else ""}
        old = before.spec.labels if before else inherited
        for key in ESCAPE_LABELS:
            if (value := after.spec.labels.get(key)) and value != old.get(key):
                yield _no(name, f"labels.{key}", f"Only an editor of the whole cluster can set {key} on {name}.")
        if before and is_forced(after) and (before.min, before.parent) != (after.min, after.parent):
            yield _no(name, "min", f"{name} is exempt from the sums of mins, so you cannot move it or change its min.")
        # Without the gate this is plainly invalid, which is the better thing to hear.
        if parent and self.state.setup.enable_update_resource_key:
            for key in sorted(parent.max.keys() - after.max.keys()):
                if before is None or key in before.max or before.parent != after.parent:
                    yield _no(
                        name, f"max.{key}", f"Without a max for {key}, the pods of {name} escape every limit on it."
                    )

    def _namespaces(self) -> set[str]:
        """Those that only the user's quotas claim."""
        claimed: dict[bool, set[str]] = {True: set(), False: set()}
        for name, quota in self.old.items():
            claimed[name in self.owned] |= _claims(quota)
        return claimed[True] - claimed[False]

    def _captures(self, before: Quota | None, after: Quota, theirs: set[str], homes: set[str]) -> Problems:
        for namespace in sorted(_claims(after) - theirs - (_claims(before) if before else set())):
            field = "namespaces" if namespace in after.namespaces else "name"
            yield _no(after.name, field, f"{after.name} would capture namespace {namespace}, which is not yours.")
        if after.namespace not in homes:
            yield _no(after.name, "namespace", f"None of your quotas lives in or covers namespace {after.namespace}.")

    def _pods(self, theirs: set[str]) -> Problems:
        old, new = self.state.tree, build_tree(self.new.values(), self.state.setup)
        for namespace, label in (each.key for each in self.state.demand):
            was, now = (tree.place((namespace, label)).quota or "" for tree in (old, new))
            if was in self.owned and now != was and now not in self.owned_after:
                yield _no(was, "", f"Pods in {namespace} would leave {was} for a quota that is not yours.")
            elif label and was not in self.owned and now in self.owned_after and namespace not in theirs:
                yield _no(now, "name", f"{now} would capture pods that are labelled with its name and are not yours.")


def _growth(before: Quota, after: Quota) -> Problems:
    """What would get the top of a subtree more than it was given."""
    name = before.name

    def each(field: str, keys: Iterable[str], deed: str) -> Problems:
        return (_no(name, f"{field}.{key}", f"{top} {deed.format(key)}.") for key in keys)

    top = f"{name} is the top of your subtree, so you cannot"
    yield from each("min", grown := _raised(before.min, after.min), "raise its {} min")
    yield from each("max", raised := _raised(before.max, after.max), "raise its {} max")
    yield from each("max", sorted(after.max.keys() - before.max.keys() - {*raised}), "give it a max for {}")
    yield from each("max", sorted(before.max.keys() - after.max.keys()), "lift its limit on {}")
    weights = (key for key in _raised(_weights(before), _weights(after)) if key not in raised)
    yield from each("shared_weight", weights, "raise its {} weight")
    old, new = budgets(before), budgets(after)
    yield from each("budgets", (key for key in old if key not in new or new[key] > old[key]), "raise its {} budget")
    if before.allow_lent and not after.allow_lent:
        yield _no(name, "allow_lent", f"{top} stop it from lending.")
    yield from each("min", sorted(after.min.keys() - before.min.keys() - {*grown}), "give it a min for {}")
    for field in ("parent", "namespace"):
        if getattr(before, field) != getattr(after, field):
            yield _no(name, field, f"{top} move it.")
    for section, keys in (("labels", ESCAPE_LABELS), ("annotations", (records.ADMISSION, records.STRICT_KEYS))):
        was, now = getattr(before.spec, section), getattr(after.spec, section)
        guarded = (*keys, *filter(is_users_key, was | now))
        yield from each(section, (key for key in guarded if was.get(key) != now.get(key)), "change {}")
