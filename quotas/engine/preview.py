"""What a change of quotas, or of the cluster total, would do to the figures and to pods."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from quotas.engine.admission import Admission, admit
from quotas.engine.demand import Group, group_of, is_pending
from quotas.engine.figures import Figures, State, compute
from quotas.engine.harms import Remap, find_harms, overuse
from quotas.engine.records import ROOT, Quota
from quotas.engine.revoking import fits, victims

Which = Literal["pending", "assigned"]
FetchPods = Callable[[Sequence[Group], Which], Iterable[Pod]]
"""Gives the pending, or the assigned, pods of some groups. It may give more: the rest are ignored."""

MAX_VICTIM_LISTS = 50


class Move(Struct, frozen=True, gc=False):
    """A quota whose parent, min, max, used or runtime moves."""

    quota: str
    before: Figures | None
    """None if the change creates the quota, as `after` is if it deletes it."""
    after: Figures | None


class Flip(Struct, frozen=True, gc=False):
    """A pending pod whose verdict changes."""

    pod: str
    admission: Admission
    """The new verdict."""


class Overuse(Struct, frozen=True, gc=False):
    """A quota that moves and is left using more than its limit."""

    quota: str
    excess: Resources
    new: bool
    """Whether some of these resources were within the limit before."""
    victims: list[str] | None
    """The pods that revoking would evict. Only `MAX_VICTIM_LISTS` quotas have a list, the newly over first."""


class Preview(Struct, frozen=True):
    after: State
    moves: list[Move]
    """Parents first, and deleted quotas last."""
    remaps: list[Remap]
    admitted: list[Flip]
    refused: list[Flip]
    overuse: list[Overuse]
    revoking: bool
    """Whether the scheduler would really evict the victims."""
    harms: list[Problem]


def preview(
    before: State, quotas: Iterable[Quota], fetch: FetchPods, now: float, cluster: Resources | None = None
) -> Preview:
    """The effect of replacing all quotas by `quotas` and, if it is given, the cluster total by `cluster`.

    `fetch` is called at most once for pending pods and once for assigned ones, and only for groups that are affected.
    """
    after = compute(quotas, before.demand, before.total if cluster is None else cluster, before.setup, before)
    return compare(before, after, fetch, now)


def compare(before: State, after: State, fetch: FetchPods, now: float) -> Preview:
    """`preview`, for two states of the same pods that may also differ in their setup."""
    moves, remaps = _moves(before, after), _remaps(before, after)
    admitted, refused = _flips(before, after, moves, remaps, fetch)
    over = _overuse(before, after, moves, fetch, now)
    harms = find_harms(before, after, [each.quota for each in over if each.new], remaps)
    return Preview(after, moves, remaps, admitted, refused, over, after.setup.revoking, harms)


def _moves(before: State, after: State) -> list[Move]:
    moves = [
        Move(name, old, new)
        for name, new in after.figures.items()
        if (old := before.figures.get(name)) is None or (name != ROOT and _differ(old, new))
    ]
    return moves + [Move(name, old, None) for name, old in before.figures.items() if name not in after.figures]


def _differ(old: Figures, new: Figures) -> bool:
    was, now = old.quota, new.quota
    if was is not now and (was.parent, was.min, was.max) != (now.parent, now.min, now.max):
        return True
    if old.used != new.used or old.runtime.keys() == new.runtime.keys():
        return old.used != new.used or old.runtime != new.runtime
    # A top-level runtime has a zero for every resource that any quota limits, which says nothing about this one.
    return any(old.runtime.get(name) != new.runtime.get(name) for name in now.max.keys() | new.used.keys())


def _remaps(before: State, after: State) -> list[Remap]:
    old, new = before.tree, after.tree
    if old.by_namespace == new.by_namespace and old.quotas.keys() == new.quotas.keys():
        return []
    places = ((each, old.place(each.group).quota, new.place(each.group).quota) for each in before.demand)
    remaps = [Remap(each.namespace, each.label, each.pods, was, now) for each, was, now in places if was != now]
    return sorted(remaps, key=lambda remap: (remap.namespace, remap.label))


def _flips(
    before: State, after: State, moves: list[Move], remaps: list[Remap], fetch: FetchPods
) -> tuple[list[Flip], list[Flip]]:
    moved = {move.quota for move in moves} | (before.tree.detached ^ after.tree.detached)
    moved |= {name for remap in remaps for name in (remap.before, remap.after) if name}
    if after.setup.enable_check_parent_quota:
        for name in after.figures:
            if after.tree.parents.get(name) in moved:
                moved.add(name)
    remapped = {(remap.namespace, remap.label) for remap in remaps}
    groups = []
    for group in (each.group for each in after.demand if each.pending):
        home = after.tree.place(group).quota
        if group in remapped or (home and home in moved and not _is_settled(before, after, home)):
            groups.append(group)
    flips = []
    for pod in _fetch(fetch, groups, "pending"):
        if is_pending(pod) and (verdict := admit(after, pod)).admitted != admit(before, pod).admitted:
            flips.append(Flip(pod.key, verdict))
    flips.sort(key=lambda flip: flip.pod)
    return [f for f in flips if f.admission.admitted], [f for f in flips if not f.admission.admitted]


def _is_settled(before: State, after: State, name: str) -> bool:
    """Whether the sums alone show that all of a quota's pending pods are admitted, or all refused, on both sides."""
    sides = [(state, state.figures[name]) for state in (before, after)]
    if not any(fits(own.used, state.limit(own)) for state, own in sides):
        return True
    return not after.setup.enable_check_parent_quota and all(
        name not in state.tree.children
        and fits(own.child_request, state.limit(own))
        and fits(own.non_preemptible_request, own.quota.min)
        for state, own in sides
    )


def _overuse(before: State, after: State, moves: list[Move], fetch: FetchPods, now: float) -> list[Overuse]:
    found = []
    for move in moves:
        if move.after and (excess := overuse(after, move.after)):
            was = overuse(before, move.before) if move.before else {}
            found.append((move.quota, excess, not excess.keys() <= was.keys()))
    found.sort(key=lambda each: not each[2])
    listed = {name for name, _, _ in found[:MAX_VICTIM_LISTS]}
    running = (each.group for each in after.demand if each.pods > each.pending)
    revocable = set(filter(after.has_runtime, listed))
    groups = [group for group in running if after.tree.place(group).quota in revocable] if revocable else []
    taken = victims(after, _fetch(fetch, groups, "assigned"), now)
    return [
        Overuse(name, excess, new, [pod.key for pod in taken.get(name, ())] if name in listed else None)
        for name, excess, new in found
    ]


def _fetch(fetch: FetchPods, groups: list[Group], which: Which) -> list[Pod]:
    wanted = set(groups)
    return [pod for pod in fetch(groups, which) if group_of(pod) in wanted] if groups else []
