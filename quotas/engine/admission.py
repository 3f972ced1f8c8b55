"""Whether the scheduler's quota check lets pods through."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.resources import Resources, add_to, mask
from quotas.engine.demand import group_of, request_of
from quotas.engine.figures import Figures, State, retrace
from quotas.engine.records import ROOT
from quotas.engine.tree import Placement, Rule
from quotas.engine.wording import amounts

Check = Literal["runtime", "max", "min", "budget"]


class Shortfall(Struct, frozen=True, gc=False):
    """One limit that a request does not fit under."""

    check: Check
    """``min`` bounds non-preemptible pods, which alone are then counted. ``budget`` is a cap that a decorator set."""
    quota: str
    resource: str
    limit: int
    used: int
    asked: int

    @property
    def need(self) -> int:
        return self.used + self.asked

    @property
    def missing(self) -> int:
        return self.need - self.limit

    def sentence(self) -> str:
        limit, used, asked, missing = amounts(self.resource, self.limit, self.used, self.asked, self.missing)
        has = f"{self.quota} has a {self.check} of {limit} for {self.resource}"
        if self.check == "min":
            has, used = f"Non-preemptible pods must fit within min. {has}", f"{used} for them"
        if not self.asked:
            return f"{has} and already uses {used}, which holds back even pods that ask for none."
        return f"{has} and uses {used}, so a request for {asked} is {missing} short."


class Admission(Struct, frozen=True, gc=False):
    quota: str | None
    rule: Rule
    admitted: bool
    reason: str
    charge: Resources = {}
    """The part of the request that the quota counts."""
    shortfalls: list[Shortfall] = []
    """Every limit that is in the way, in the order that the scheduler tests them."""


class Ask(Struct, frozen=True, gc=False):
    """What some pods of one quota need together."""

    placement: Placement
    charge: Resources
    non_preemptible: Resources | None
    """The part of `charge` that must fit within min; None if every pod is preemptible."""
    new: bool
    """Whether the pods are yet to be created, and so are not part of the quota's request."""


def admit(state: State, pod: Pod) -> Admission:
    """The verdict on a pending pod that `state` already counts, judged alone."""
    ask = ask_of(state, [pod])
    return judge(state, ask, lineage_for(state, ask))


def admit_new(state: State, pod: Pod, replicas: int = 1) -> Admission:
    """The verdict on all the replicas of a pod that does not exist yet. Their request moves the runtime."""
    ask = ask_of(state, [pod], replicas, new=True)
    return judge(state, ask, lineage_for(state, ask))


def ask_of(state: State, pods: Sequence[Pod], replicas: int = 1, *, new: bool = False) -> Ask:
    """The pods must share a namespace and a quota label."""
    placement = state.tree.place(group_of(pods[0]))
    counted = state.counted(placement.quota) if placement.quota else {}
    charge: Resources = {}
    non_preemptible: Resources | None = None
    for pod in pods:
        request = {name: amount * replicas for name, amount in mask(request_of(pod, state.setup), counted).items()}
        add_to(charge, request)
        if not pod.preemptible:
            non_preemptible = non_preemptible or {}
            add_to(non_preemptible, request)
    return Ask(placement, charge, non_preemptible, new)


def lineage_for(state: State, ask: Ask) -> list[Figures]:
    """The figures of the pods' quota and its ancestors, nearest first, once the pods exist."""
    name = ask.placement.quota
    if name is None:
        return []
    if ask.new:
        return retrace(state, name, ask.charge, {}, state.figures[name].runtime.keys() | ask.charge.keys())
    return [state.figures[each] for each in state.tree.lineage(name)]


def judge(state: State, ask: Ask, lineage: list[Figures]) -> Admission:
    name, rule = ask.placement.quota, ask.placement.rule
    if name is None:
        return Admission(None, rule, True, "No quota applies, so none limits it.")
    if found := shortfalls(state, ask, lineage):
        return Admission(name, rule, False, first_failure(found), ask.charge, found)
    if name not in state.tree.detached:
        limited = name != ROOT and state.limit(lineage[0])
        reason = f"It fits within {name}." if limited else f"The scheduler sets no limit on {name}."
        return Admission(name, rule, True, reason, ask.charge)
    admitted = not state.setup.enable_check_parent_quota
    outcome = "it has no runtime to hold the pod back" if admitted else "the check of its ancestors fails"
    reason = f"{name} is cut off from the root by a missing parent or a cycle, so {outcome}."
    return Admission(name, rule, admitted, reason, ask.charge)


def first_failure(found: list[Shortfall]) -> str:
    """In words, the test that ends the scheduler's check."""
    return " ".join(each.sentence() for each in found if (each.check, each.quota) == (found[0].check, found[0].quota))


def shortfalls(state: State, ask: Ask, lineage: list[Figures]) -> list[Shortfall]:
    own, charge = lineage[0], ask.charge
    check: Check = "runtime" if state.setup.enable_runtime_quota else "max"
    # The pod's own quota is tested on every resource, its ancestors only on those that the pod asks for.
    found = _over(check, own, state.limit(own), own.used, charge)
    if ask.non_preemptible is not None:
        found += _over("min", own, own.quota.min, own.non_preemptible_used, ask.non_preemptible)
    if state.setup.enable_check_parent_quota:
        for above in lineage[1:]:
            found += _over(check, above, mask(state.limit(above), charge), above.used, charge)
    if state.capped:
        for each in lineage:
            found += _over("budget", each, mask(each.quota.caps, charge), each.used, charge)
    return found


def _over(check: Check, figures: Figures, limits: Resources, used: Resources, asked: Resources) -> list[Shortfall]:
    return [
        Shortfall(check, figures.quota.name, resource, limit, used.get(resource, 0), asked.get(resource, 0))
        for resource, limit in sorted(limits.items())
        if used.get(resource, 0) + asked.get(resource, 0) > limit and (resource in used or resource in asked)
    ]
