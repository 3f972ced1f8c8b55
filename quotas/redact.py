"""Removes from the engine's answers the names and values of whatever a user may not see.

Only `QuotaScope` calls these, and only for a user whose roles are on subtrees. `visible` is the names of their quotas.
"""

from collections.abc import Set

from msgspec.structs import replace

from quotas.engine.admission import PodAdmission, first_failure
from quotas.engine.derivation import RuntimeShare
from quotas.engine.explanations import Cause, Explanation, exceeded_max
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
_NO_REMEDY_INSIDE = (
    "No change within your subtree was found that admits it. Ask for less, propose a higher limit, or ask someone "
    "with a role on the whole cluster."
)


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
    redacted = replace(
        full,
        admission=result,
        summary=full.summary.replace(full.admission.reason, result.reason),
        causes=[_cause(cause, state, visible) for cause in full.causes if cause.shortfall.quota in visible],
    )
    edited = full.suggestion.specs if full.suggestion else {}
    # A suggestion for the top of the subtree is hidden too, because it depends on that quota's siblings.
    inside = edited and all(name in visible and state.tree.parents.get(name) in visible for name in edited)
    return redacted if inside or not full.causes else replace(redacted, suggestion=None, remedy=_NO_REMEDY_INSIDE)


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
