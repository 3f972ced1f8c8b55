"""What a change of the quotas, or of the cluster total, would do to runtimes and to pods."""

from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from koordui.core.capabilities import Capability
from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.core.units import humanize
from koordui.core.wording import counted
from quotas.engine.admission import PodAdmission, admit
from quotas.engine.amounts import excess_over, fits, format_amounts
from quotas.engine.conditions import overuse
from quotas.engine.demand import DemandKey, FetchPods, PodSelection, demand_key, is_pending
from quotas.engine.records import DEFAULT, ROOT
from quotas.engine.revoking import victims
from quotas.engine.start_preview import StartImpact
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.tree import with_descendants

MAX_VICTIM_LISTS = 50


class StatusChange(Struct, frozen=True, gc=False):
    """A quota whose parent, min, max, used or runtime changes."""

    quota: str
    before: QuotaStatus | None
    """None if the change creates the quota."""
    after: QuotaStatus | None
    """None if the change deletes the quota."""


class PodReassignment(Struct, frozen=True, gc=False):
    """Pods that the change charges to another quota. None means that they have no quota."""

    namespace: str
    label: str
    pods: int
    before: str | None
    after: str | None


class AdmissionChange(Struct, frozen=True, gc=False):
    """A pending pod for which the quota check has another result after the change."""

    pod: str
    admission: PodAdmission
    """The new result."""


class Overuse(Struct, frozen=True, gc=False):
    """A quota that the change affects, and that then uses more than its limit."""

    quota: str
    excess: Resources
    new: bool
    """Whether some of these resources were within the limit before."""
    victims: list[str] | None
    """The pods that revoking would evict. Only the first `MAX_VICTIM_LISTS` quotas have a list, new ones first."""


class QuotaImpact(Struct, frozen=True):
    """Everything that a change does to quotas and their pods. See `compare`."""

    after: SchedulerState
    status_changes: list[StatusChange]
    """Parents come first, and deleted quotas last."""
    reassignments: list[PodReassignment]
    admitted: list[AdmissionChange]
    refused: list[AdmissionChange]
    overuse: list[Overuse]
    revoking: bool
    """Whether the scheduler would really evict the victims."""
    harms: list[Problem]
    contenders: list[Pod]
    """The pending pods under a limit that changes, if their quota admits some of them before or after the change."""
    starts: StartImpact = field(default_factory=StartImpact)
    """`assess` fills this in, because it takes the nodes."""


def compare(before: SchedulerState, after: SchedulerState, fetch: FetchPods, now: float) -> QuotaImpact:
    """Compares two states of the same pods. Their quotas, cluster totals and scheduler settings may differ.

    `fetch` is called at most once for pending pods and once for assigned pods, and only for those that are affected.
    """
    changes, reassignments = _status_changes(before, after), _reassignments(before, after)
    pending = _affected_pods(before, after, changes, reassignments, fetch)
    checked = [(pod, admit(before, pod).admitted, admit(after, pod)) for pod in pending]
    results = [AdmissionChange(pod.key, admission) for pod, was, admission in checked if was != admission.admitted]
    contested = {demand_key(pod) for pod, was, admission in checked if was or admission.admitted}
    overused = _overuse(before, after, changes, fetch, now)
    harms = [harm for entry in overused for harm in _limit_below_usage(before, after, entry)]
    return QuotaImpact(
        after=after,
        status_changes=changes,
        reassignments=reassignments,
        admitted=[result for result in results if result.admission.admitted],
        refused=[result for result in results if not result.admission.admitted],
        overuse=overused,
        revoking=after.config.revoking,
        harms=[*harms, *_escaping_pods(reassignments), *_miscounted_parents(before, after)],
        contenders=[pod for pod in pending if demand_key(pod) in contested],
    )


def _status_changes(before: SchedulerState, after: SchedulerState) -> list[StatusChange]:
    deleted = [StatusChange(name, old, None) for name, old in before.statuses.items() if name not in after.statuses]
    return [
        StatusChange(name, old, new)
        for name, new in after.statuses.items()
        if (old := before.statuses.get(name)) is None or (name != ROOT and _differ(old, new))
    ] + deleted


def _differ(old: QuotaStatus, new: QuotaStatus) -> bool:
    was, now = old.quota, new.quota
    if was is not now and (was.parent, was.min, was.max) != (now.parent, now.min, now.max):
        return True
    if old.used != new.used or old.runtime.keys() == new.runtime.keys():
        return old.used != new.used or old.runtime != new.runtime
    # A top-level runtime has a zero for every resource that any quota limits, so ignore those that are not its own.
    return any(old.runtime.get(name) != new.runtime.get(name) for name in now.max.keys() | new.used.keys())


def _reassignments(before: SchedulerState, after: SchedulerState) -> list[PodReassignment]:
    old, new = before.tree, after.tree
    if old.by_namespace == new.by_namespace and old.quotas.keys() == new.quotas.keys():
        return []
    found = [
        PodReassignment(demand.namespace, demand.label, demand.pods, was, now)
        for demand in before.demand
        if (was := old.place(demand.key).quota) != (now := new.place(demand.key).quota)
    ]
    return sorted(found, key=lambda moved: (moved.namespace, moved.label))


def _affected_pods(
    before: SchedulerState,
    after: SchedulerState,
    changes: list[StatusChange],
    reassignments: list[PodReassignment],
    fetch: FetchPods,
) -> list[Pod]:
    """The pending pods for which the quota check may have another result."""
    affected = {change.quota for change in changes} | (before.tree.detached ^ after.tree.detached)
    affected |= {name for moved in reassignments for name in (moved.before, moved.after) if name}
    if before.config != after.config:
        affected = set(after.statuses)
    elif after.config.enable_check_parent_quota:
        affected = set(with_descendants(affected, after.tree.children))
    reassigned = {(moved.namespace, moved.label) for moved in reassignments}
    keys = []
    for key in (demand.key for demand in after.demand if demand.pending):
        name = after.tree.place(key).quota
        if key in reassigned or (name and name in affected and not _same_for_all_pods(before, after, name)):
            keys.append(key)
    return sorted(filter(is_pending, _fetch(fetch, keys, "pending")), key=lambda pod: pod.key)


def _same_for_all_pods(before: SchedulerState, after: SchedulerState, name: str) -> bool:
    """Whether the sums alone show that the quota admits all its pending pods, or refuses all, in both states."""
    sides = [(state, state.statuses[name]) for state in (before, after)]
    if all(
        state.config.scheduler.has(Capability.CHECKS_EVERY_RESOURCE) and not fits(status.used, state.limit(status))
        for state, status in sides
    ):
        return True
    return all(
        not state.config.enable_check_parent_quota
        and name not in state.tree.children
        and fits(status.child_request, state.limit(status))
        and fits(status.non_preemptible_request, status.quota.min)
        for state, status in sides
    )


def _overuse(
    before: SchedulerState, after: SchedulerState, changes: list[StatusChange], fetch: FetchPods, now: float
) -> list[Overuse]:
    found = []
    for change in changes:
        if change.after and (excess := overuse(after, change.after)):
            earlier = overuse(before, change.before) if change.before else {}
            found.append(Overuse(change.quota, excess, not excess.keys() <= earlier.keys(), None))
    found.sort(key=lambda entry: not entry.new)
    first, rest = found[:MAX_VICTIM_LISTS], found[MAX_VICTIM_LISTS:]
    revocable = {entry.quota for entry in first if after.has_runtime(entry.quota)}
    running = (demand.key for demand in after.demand if demand.pods > demand.pending)
    keys = [key for key in running if after.tree.place(key).quota in revocable] if revocable else []
    evicted = victims(after, _fetch(fetch, keys, "assigned"), now)
    return [replace(entry, victims=[pod.key for pod in evicted.get(entry.quota, ())]) for entry in first] + rest


def _fetch(fetch: FetchPods, keys: list[DemandKey], selection: PodSelection) -> list[Pod]:
    wanted = set(keys)
    return [pod for pod in fetch(keys, selection) if demand_key(pod) in wanted] if keys else []


def _limit_below_usage(before: SchedulerState, after: SchedulerState, entry: Overuse) -> Iterator[Problem]:
    name = entry.quota
    status, limit = after.statuses[name], "runtime" if after.config.enable_runtime_quota else "max"
    earlier = overuse(before, before.statuses[name]) if name in before.statuses else {}
    if name in after.tree.children:
        outcome = "Its children would have less to share than they use."
    elif after.config.revoking:
        outcome = "Revoking is on, so the scheduler would evict some of its preemptible pods."
    else:
        outcome = "Revoking is off, so the scheduler would not evict its pods, but new pods would have to wait."
    for resource, excess in sorted(entry.excess.items()):
        # If the quota was over its limit already, going further over is harmful only when that evicts more pods.
        if resource in earlier and not (after.config.revoking and excess_over({resource: excess}, earlier)):
            continue
        used, left = format_amounts(resource, status.used[resource], after.limit(status)[resource])
        message = f"{name} uses {used} of {resource} and would be left with a {limit} of {left}. {outcome}"
        yield Problem("under_use", name, f"{limit}.{resource}", message)


def _escaping_pods(reassignments: list[PodReassignment]) -> Iterator[Problem]:
    falling_back = (moved for moved in reassignments if moved.after in (DEFAULT, None))
    by_quota = grouped((moved.before, moved) for moved in falling_back if moved.before and moved.before != DEFAULT)
    for name, escaping in sorted(by_quota.items()):
        pods = counted(sum(moved.pods for moved in escaping), "pod")
        namespaces = ", ".join(sorted({moved.namespace for moved in escaping}))
        place = f"to {DEFAULT}" if escaping[0].after else "to no quota at all"
        message = (
            f"{pods} in namespace {namespaces} would move from quota {name} {place}. "
            f"The limits of {name} would no longer apply."
        )
        yield Problem("pods_escape", name, "", message)


def _miscounted_parents(before: SchedulerState, after: SchedulerState) -> Iterator[Problem]:
    """When a child leaves, the scheduler subtracts its whole request from the parent, though it added at most max."""
    for name, parent in before.tree.parents.items():
        if parent == ROOT or after.tree.parents.get(name) == parent or parent not in after.statuses:
            continue
        child = before.statuses[name]
        for resource, excess in sorted(excess_over(child.request, child.limited).items()):
            # The parent's request stops at zero, so it is wrong only if other children request the resource too.
            if others := before.statuses[parent].child_request[resource] - child.limited[resource]:
                message = (
                    f"{name} requests more {resource} than its max. When it leaves {parent}, a bug in Koordinator "
                    f"subtracts {humanize(min(excess, others), resource)} too much from the request of {parent}. The "
                    "remaining children then get too little until the scheduler restarts. To avoid that, first bring "
                    f"the request of {name} within its max."
                )
                yield Problem("parent_request_miscounted", name, "parent", message, (parent,))
