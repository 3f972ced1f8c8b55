"""Removes from the engine's answers the names and values of whatever a user may not see.

Only `QuotaScope` calls these, and only for a user whose roles are on subtrees. `visible` is the names of their quotas.
"""

from collections.abc import Mapping, Set

from msgspec.structs import replace

from koordui.core.problems import Problem
from koordui.core.resources import GPU_MODEL_PREFIX
from quotas.engine.admission import PodAdmission, first_failure
from quotas.engine.derivation import RuntimeShare
from quotas.engine.explanations import Cause, Explanation, exceeded_max
from quotas.engine.start.budget_blockers import budget_blocker
from quotas.engine.start.claims import amounts_in_words
from quotas.engine.start.results import Blocker, BlockerCode, Start
from quotas.engine.status import SchedulerState

WITHHELD = {
    "cycle": "The ancestors of {} form a cycle, which the scheduler cannot follow.",
    "duplicate_name": "More than one quota is named {}. Names must be unique across the cluster.",
    "max_keys_differ": "{} must set a max for the same resources as its parent.",
    "min_above_parent": "{} would have more min than its parent has left to assign.",
    "min_keys_differ": "{} can have a min only for resources that its parent has a min for.",
    "min_not_guaranteed": "{} would have more min than its tree can guarantee.",
    "namespace_taken": "{} lists a namespace that another quota lists too.",
    "no_order": "{} cannot be changed like this, because Koordinator's webhook would refuse the steps in any order.",
    "parent_is_leaf": "The parent of {} cannot hold other quotas.",
    "parent_request_miscounted": "{} asks for more than its max, so the scheduler would miscount its old parent.",
    "pods_escape": "Some pods of {} would move to where its limits no longer apply.",
    "tree_differs": "{} must be in the same tree as its parent.",
    "under_use": "{} would be left with less than it uses.",
}
"""By code, the message that replaces that of a problem which mentions a hidden quota."""

_LIMITED_OUTSIDE = "Limits outside your subtree leave no more {} for it."
_BLOCKERS: dict[BlockerCode, str] = {
    "webhook": "An admission webhook refuses the pod, for a reason outside your subtree.",
    "scheduler": "The pod's schedulerName is not one that koord-scheduler serves.",
    "gated": "A scheduling gate holds the pod back until whoever set it removes it.",
    "gang": "The gang is incomplete or cannot start. It depends on pods outside your subtree, or on another gang.",
    "quota": "Limits outside your subtree leave too little {} for it.",
    "budget": "A budget outside your subtree leaves too little {} for it.",
    "borrowed": "The pod is within the min of its quota, which is owed {}. Others still hold what they borrowed.",
    "cordoned": "Some nodes are cordoned, and so take no new pods.",
    "taint": "Some nodes have a taint that the pod does not tolerate.",
    "selector": "The pod's node selector or node affinity rules out some or all of the nodes.",
    "ports": "A host port that the pod needs is in use on the nodes that it may use.",
    "resources": "No single node that the pod may use has enough {} free.",
    "reserved": "The pod needs a Reservation that it cannot get, or Reservations hold the room that it needs.",
    "spread": "The pod's topology spread constraints rule out the nodes that have room for it.",
    "pod_affinity": "Affinity or anti-affinity between pods rules out the nodes that have room for it.",
    "load": "With this pod, the nodes that have room for it would be above the scheduler's usage thresholds.",
    "devices": "No node that the pod may use has the GPU cards free that it needs. They must all be on one node.",
}
"""By code, the message that replaces that of a blocker which mentions nodes or a hidden quota."""
_MAIN_BLOCKERS: dict[BlockerCode, str] = {
    "cordoned": "The nodes that the pod could otherwise use are cordoned, and so take no new pods.",
    "taint": "The nodes that the pod could otherwise use have a taint that it does not tolerate.",
    "selector": "No node that is open to the pod matches its node selector and node affinity.",
}
"""The same for the filter that leaves no node. The other filters only narrow the choice."""
_NEVER_FITS = "The pod can never fit. No node that it may use could meet its request for {}, even when empty."
_NEVER_PASSES = "The pod can never pass the scheduler's usage thresholds, even on an idle node."
_WITHHELD_NOTE = "Something outside your subtree affects these pods. A role on the whole cluster is needed to read it."


def start(full: Start, visible: Set[str], visible_pods: Set[str]) -> Start:
    """Nodes need a role on the whole cluster, so their names, their number and their free room are all left out."""
    victims = [key for key in full.victims if key in visible_pods]
    main = next((blocker for blocker in full.blockers if blocker.nodes), None)
    of_main = _BLOCKERS | _MAIN_BLOCKERS
    if main and full.diagnosis and full.diagnosis.never_passes_load:
        of_main |= {main.code: _NEVER_PASSES}
    elif full.never_fits:
        of_main |= {"resources": _NEVER_FITS, "devices": _NEVER_FITS}
    return replace(
        full,
        blockers=[_blocker(blocker, visible, of_main if blocker is main else _BLOCKERS) for blocker in full.blockers],
        victims=victims,
        victims_withheld=len(victims) < len(full.victims),
        notes=list(dict.fromkeys(_note(note, visible) for note in full.notes)),
        diagnosis=None,
    )


def _blocker(full: Blocker, visible: Set[str], messages: Mapping[BlockerCode, str]) -> Blocker:
    if not full.nodes and visible >= set(full.mentions):
        return full
    if full.budgets:
        return _budget_blocker(full, visible)
    lacking = amounts_in_words(full.claims[0].amounts) if full.claims else " and ".join(full.resources)
    message = messages[full.code].format(lacking or "capacity")
    return Blocker(full.code, message, resources=full.resources, certain=full.certain)


def _budget_blocker(full: Blocker, visible: Set[str]) -> Blocker:
    """The user's own budgets keep their numbers."""
    own = budget_blocker(short for short in full.budgets if short.quota in visible)
    others = (name.removeprefix(GPU_MODEL_PREFIX) for name in full.resources if name not in own.resources)
    message = f"{own.message} {_BLOCKERS['budget'].format(' or '.join(others) or 'capacity')}".lstrip()
    return replace(own, message=message, resources=full.resources)


def _note(full: Problem, visible: Set[str]) -> Problem:
    return full if visible >= set(full.mentions) else Problem(full.code, "", "", _WITHHELD_NOTE)


def admission(full: PodAdmission, visible: Set[str]) -> PodAdmission:
    if full.quota not in visible:
        return PodAdmission(None, full.rule, full.admitted, "It is charged to a quota outside your subtree.")
    shortfalls = [shortfall for shortfall in full.shortfalls if shortfall.quota in visible]
    if shortfalls == full.shortfalls:
        return full
    reason = first_failure(shortfalls) if shortfalls else _LIMITED_OUTSIDE.format(full.shortfalls[0].resource)
    return replace(full, reason=reason, shortfalls=shortfalls)


def explanation(full: Explanation, state: SchedulerState, visible: Set[str]) -> Explanation:
    """Every hidden limit gets the same words. Otherwise a user could measure it by checking pods of many sizes."""
    result = admission(full.admission, visible)
    return replace(
        full,
        admission=result,
        summary=full.summary.replace(full.admission.reason, result.reason),
        causes=[_cause(cause, state, visible) for cause in full.causes if cause.shortfall.quota in visible],
    )


def _cause(full: Cause, state: SchedulerState, visible: Set[str]) -> Cause:
    shortfall, rivals = full.shortfall, [rival for rival in full.rivals if rival.quota in visible]
    if full.quota in visible:
        return replace(full, rivals=rivals)
    lineage = [state.statuses[name] for name in state.tree.lineage(shortfall.quota) if name in visible]
    message = _LIMITED_OUTSIDE.format(shortfall.resource)
    return exceeded_max(lineage, shortfall) or Cause(shortfall, "ancestor", "", message, rivals)


def derivation(full: list[RuntimeShare], visible: Set[str]) -> list[RuntimeShare]:
    """Starts at the highest visible ancestor, and says nothing about that quota's parent or siblings."""
    top, *rest = (share for share in full if share.quota in visible)
    return [replace(top, available=None, promised=None, lenders=[], borrowers=[]), *rest]
