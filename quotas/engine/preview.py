"""What a change of quotas, or of the cluster total, would do to the figures and to pods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.core.units import humanize
from koordui.core.wording import counted
from quotas.engine.admission import PodAdmission, admit
from quotas.engine.amounts import excess_over, fits, format_amounts
from quotas.engine.conditions import overuse
from quotas.engine.demand import DemandKey, demand_key, is_pending
from quotas.engine.records import DEFAULT, ROOT, Quota
from quotas.engine.revoking import victims
from quotas.engine.status import QuotaStatus, SchedulerState, compute


class PodReassignment(Struct, frozen=True, gc=False):
    """A group of pods that lands in another quota. None stands for no quota at all."""

    namespace: str
    label: str
    pods: int
    before: str | None
    after: str | None


def find_harms(
    before: SchedulerState, after: SchedulerState, newly_over: list[str], remaps: list[PodReassignment]
) -> list[Problem]:
    under_use = [problem for name in newly_over for problem in _under_use(before, after, name)]
    return [*under_use, *_escapes(remaps), *_miscounts(before, after)]


def _under_use(before: SchedulerState, after: SchedulerState, name: str) -> Iterator[Problem]:
    own, limit = after.statuses[name], "runtime" if after.setup.enable_runtime_quota else "max"
    already = overuse(before, before.statuses[name]) if name in before.statuses else {}
    if name in after.tree.children:
        outcome = "Its children share less than they use."
    elif after.setup.revoking:
        outcome = "Revoking is on, so the scheduler would evict its preemptible pods."
    else:
        outcome = "Its pods keep running, as revoking is off, but new ones wait."
    for resource in sorted(overuse(after, own).keys() - already.keys()):
        used, left = format_amounts(resource, own.used[resource], after.limit(own)[resource])
        message = f"{name} uses {used} of {resource} and would be left with a {limit} of {left}. {outcome}"
        yield Problem("under_use", name, f"{limit}.{resource}", message)


def _escapes(remaps: list[PodReassignment]) -> Iterator[Problem]:
    escaping: dict[str, list[PodReassignment]] = {}
    for remap in remaps:
        if remap.before and remap.before != DEFAULT and remap.after in (DEFAULT, None):
            escaping.setdefault(remap.before, []).append(remap)
    for name, groups in sorted(escaping.items()):
        pods = counted(sum(group.pods for group in groups), "pod")
        namespaces = ", ".join(sorted({group.namespace for group in groups}))
        place = f"for {DEFAULT}" if groups[0].after else "and have no quota"
        message = f"{pods} in {namespaces} would leave {name} {place}, where its limits no longer apply."
        yield Problem("pods_escape", name, "", message)


def _miscounts(before: SchedulerState, after: SchedulerState) -> Iterator[Problem]:
    """The scheduler takes a departing child's whole request off its parent, though it added only what max allows."""
    for name, parent in before.tree.parents.items():
        if parent == ROOT or after.tree.parents.get(name) == parent or parent not in after.statuses:
            continue
        own = before.statuses[name]
        for resource, excess in sorted(excess_over(own.request, own.limited).items()):
            # The parent's count stops at zero, so it is wrong only if others ask for the resource too.
            if others := before.statuses[parent].child_request[resource] - own.limited[resource]:
                message = (
                    f"{name} asks for more {resource} than its max. When it leaves {parent}, a Koordinator bug takes "
                    f"{humanize(min(excess, others), resource)} too much off that quota's request, which starves the "
                    f"remaining children until the scheduler restarts. First bring its request within its max."
                )
                yield Problem("parent_request_miscounted", name, "parent", message, (parent,))


PodSelection = Literal["pending", "assigned"]
FetchPods = Callable[[Sequence[DemandKey], PodSelection], Iterable[Pod]]
"""Gives the pending, or the assigned, pods of some groups. It may give more: the rest are ignored."""

MAX_VICTIM_LISTS = 50


class StatusChange(Struct, frozen=True, gc=False):
    """A quota whose parent, min, max, used or runtime moves."""

    quota: str
    before: QuotaStatus | None
    """None if the change creates the quota, as `after` is if it deletes it."""
    after: QuotaStatus | None


class AdmissionChange(Struct, frozen=True, gc=False):
    """A pending pod whose verdict changes."""

    pod: str
    admission: PodAdmission
    """The new verdict."""


class Overuse(Struct, frozen=True, gc=False):
    """A quota that moves and is left using more than its limit."""

    quota: str
    excess: Resources
    new: bool
    """Whether some of these resources were within the limit before."""
    victims: list[str] | None
    """The pods that revoking would evict. Only `MAX_VICTIM_LISTS` quotas have a list, the newly over first."""


class QuotaImpact(Struct, frozen=True):
    after: SchedulerState
    status_changes: list[StatusChange]
    """Parents first, and deleted quotas last."""
    reassignments: list[PodReassignment]
    admitted: list[AdmissionChange]
    refused: list[AdmissionChange]
    overuse: list[Overuse]
    revoking: bool
    """Whether the scheduler would really evict the victims."""
    harms: list[Problem]


def preview(
    before: SchedulerState, quotas: Iterable[Quota], fetch: FetchPods, now: float, cluster: Resources | None = None
) -> QuotaImpact:
    """The effect of replacing all quotas by `quotas` and, if it is given, the cluster total by `cluster`.

    `fetch` is called at most once for pending pods and once for assigned ones, and only for groups that are affected.
    """
    after = compute(quotas, before.demand, before.total if cluster is None else cluster, before.setup, before)
    return compare(before, after, fetch, now)


def compare(before: SchedulerState, after: SchedulerState, fetch: FetchPods, now: float) -> QuotaImpact:
    """`preview`, for two states of the same pods that may also differ in their setup."""
    moves, remaps = _moves(before, after), _remaps(before, after)
    admitted, refused = _flips(before, after, moves, remaps, fetch)
    over = _overuse(before, after, moves, fetch, now)
    harms = find_harms(before, after, [each.quota for each in over if each.new], remaps)
    return QuotaImpact(after, moves, remaps, admitted, refused, over, after.setup.revoking, harms)


def _moves(before: SchedulerState, after: SchedulerState) -> list[StatusChange]:
    moves = [
        StatusChange(name, old, new)
        for name, new in after.statuses.items()
        if (old := before.statuses.get(name)) is None or (name != ROOT and _differ(old, new))
    ]
    return moves + [
        StatusChange(name, old, None) for name, old in before.statuses.items() if name not in after.statuses
    ]


def _differ(old: QuotaStatus, new: QuotaStatus) -> bool:
    was, now = old.quota, new.quota
    if was is not now and (was.parent, was.min, was.max) != (now.parent, now.min, now.max):
        return True
    if old.used != new.used or old.runtime.keys() == new.runtime.keys():
        return old.used != new.used or old.runtime != new.runtime
    # A top-level runtime has a zero for every resource that any quota limits, which says nothing about this one.
    return any(old.runtime.get(name) != new.runtime.get(name) for name in now.max.keys() | new.used.keys())


def _remaps(before: SchedulerState, after: SchedulerState) -> list[PodReassignment]:
    old, new = before.tree, after.tree
    if old.by_namespace == new.by_namespace and old.quotas.keys() == new.quotas.keys():
        return []
    places = ((each, old.place(each.key).quota, new.place(each.key).quota) for each in before.demand)
    remaps = [
        PodReassignment(each.namespace, each.label, each.pods, was, now) for each, was, now in places if was != now
    ]
    return sorted(remaps, key=lambda remap: (remap.namespace, remap.label))


def _flips(
    before: SchedulerState,
    after: SchedulerState,
    moves: list[StatusChange],
    remaps: list[PodReassignment],
    fetch: FetchPods,
) -> tuple[list[AdmissionChange], list[AdmissionChange]]:
    moved = {move.quota for move in moves} | (before.tree.detached ^ after.tree.detached)
    moved |= {name for remap in remaps for name in (remap.before, remap.after) if name}
    if after.setup.enable_check_parent_quota:
        for name in after.statuses:
            if after.tree.parents.get(name) in moved:
                moved.add(name)
    remapped = {(remap.namespace, remap.label) for remap in remaps}
    groups = []
    for group in (each.key for each in after.demand if each.pending):
        home = after.tree.place(group).quota
        if group in remapped or (home and home in moved and not _is_settled(before, after, home)):
            groups.append(group)
    flips = []
    for pod in _fetch(fetch, groups, "pending"):
        if is_pending(pod) and (verdict := admit(after, pod)).admitted != admit(before, pod).admitted:
            flips.append(AdmissionChange(pod.key, verdict))
    flips.sort(key=lambda flip: flip.pod)
    return [f for f in flips if f.admission.admitted], [f for f in flips if not f.admission.admitted]


def _is_settled(before: SchedulerState, after: SchedulerState, name: str) -> bool:
    """Whether the sums alone show that all of a quota's pending pods are admitted, or all refused, on both sides."""
    sides = [(state, state.statuses[name]) for state in (before, after)]
    if not any(fits(own.used, state.limit(own)) for state, own in sides):
        return True
    return not after.setup.enable_check_parent_quota and all(
        name not in state.tree.children
        and fits(own.child_request, state.limit(own))
        and fits(own.non_preemptible_request, own.quota.min)
        for state, own in sides
    )


def _overuse(
    before: SchedulerState, after: SchedulerState, moves: list[StatusChange], fetch: FetchPods, now: float
) -> list[Overuse]:
    found = []
    for move in moves:
        if move.after and (excess := overuse(after, move.after)):
            was = overuse(before, move.before) if move.before else {}
            found.append((move.quota, excess, not excess.keys() <= was.keys()))
    found.sort(key=lambda each: not each[2])
    listed = {name for name, _, _ in found[:MAX_VICTIM_LISTS]}
    running = (each.key for each in after.demand if each.pods > each.pending)
    revocable = set(filter(after.has_runtime, listed))
    groups = [group for group in running if after.tree.place(group).quota in revocable] if revocable else []
    taken = victims(after, _fetch(fetch, groups, "assigned"), now)
    return [
        Overuse(name, excess, new, [pod.key for pod in taken.get(name, ())] if name in listed else None)
        for name, excess, new in found
    ]


def _fetch(fetch: FetchPods, groups: list[DemandKey], which: PodSelection) -> list[Pod]:
    wanted = set(groups)
    return [pod for pod in fetch(groups, which) if demand_key(pod) in wanted] if groups else []
