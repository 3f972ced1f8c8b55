"""The engine's answers, less the names and figures of the quotas, and of the cluster, that a user may not see."""

import re

from msgspec.structs import replace

from koordui.core.problems import Problem
from quotas.engine.admission import Admission, first_failure
from quotas.engine.derivation import Step
from quotas.engine.explanations import Cause, Explanation
from quotas.models import Quota
from quotas.scope import QuotaScope

_NAMED = re.compile(r"quotaName: ([^\s,]+)|quotaNameTopo: \[([^\]]*)")
_BINDINGS = {
    "cluster": "The cluster does not have that much {} for quotas.",
    "sibling": "Quotas outside your subtree claim the rest of the {} by their min and weight.",
    "weight": "A quota above yours has no shared weight for {}, so it cannot borrow.",
}
_ABOVE = "A quota above yours is at its limit for {}."
_ABOUT_ITSELF = {
    *("negative", "min_without_max", "min_above_max", "max_below_used", "min_below_children"),
    *("malformed_annotation", "malformed_status", "being_deleted", "parent_missing"),
}
_ABOUT_PARENT = {"parent_is_leaf", "tree_differs", "max_keys_differ", "min_keys_differ"}
_DEFECTS = {
    "cycle": "The ancestors of {} form a cycle, so it has no runtime.",
    "duplicate_name": "More than one quota is named {}.",
    "namespace_taken": "{} lists a namespace that another quota lists too.",
}


def admission(scope: QuotaScope, verdict: Admission) -> Admission:
    shown = [each for each in verdict.shortfalls if scope.sees(each.quota)]
    if scope.sees(verdict.quota) and shown == verdict.shortfalls:
        return verdict
    if not scope.sees(verdict.quota):
        return Admission(None, verdict.rule, verdict.admitted, "It is charged to a quota outside your subtree.")
    reason = first_failure(shown) if shown else _ABOVE.format(verdict.shortfalls[0].resource)
    return replace(verdict, reason=reason, shortfalls=shown)


def budget(scope: QuotaScope, verdict: Admission | None) -> Admission | None:
    return admission(scope, verdict) if verdict else None


def explanation(scope: QuotaScope, full: Explanation) -> Explanation:
    if scope.whole:
        return full
    verdict = admission(scope, full.admission)
    shown = replace(
        full,
        admission=verdict,
        summary=full.summary.replace(full.admission.reason, verdict.reason),
        causes=[_cause(scope, cause) for cause in full.causes if scope.sees(cause.shortfall.quota)],
    )
    if full.suggestion and not all(map(scope.sees, full.suggestion.specs)):
        remedy = "Admitting it takes a change outside your subtree. Ask someone with a role on the whole cluster."
        return replace(shown, suggestion=None, remedy=remedy)
    return shown


def _cause(scope: QuotaScope, cause: Cause) -> Cause:
    cause = replace(cause, rivals=[rival for rival in cause.rivals if scope.sees(rival.quota)])
    if scope.sees(cause.quota):
        return cause
    return replace(cause, quota="", message=_BINDINGS.get(cause.binding, _ABOVE).format(cause.shortfall.resource))


def steps(scope: QuotaScope, full: list[Step]) -> list[Step]:
    """The derivation of a visible quota, from the highest ancestor in sight."""
    if scope.whole:
        return full
    top, *rest = (step for step in full if scope.sees(step.quota))
    return [replace(top, available=None, promised=None, lenders=[], borrowers=[]), *rest]


def scheduler_message(scope: QuotaScope, message: str) -> str:
    named = (name for one, several in _NAMED.findall(message) for name in (one or several).split())
    return message if all(map(scope.sees, named)) else "The scheduler's message is about a quota outside your subtree."


def defects(scope: QuotaScope, row: Quota) -> list[Problem]:
    if scope.whole or not row.defects:
        return row.defects
    safe = _ABOUT_ITSELF | _ABOUT_PARENT if scope.sees(row.parent) else _ABOUT_ITSELF
    return list(dict.fromkeys(problem if problem.code in safe else _plain(problem) for problem in row.defects))


def _plain(problem: Problem) -> Problem:
    sentence = _DEFECTS.get(problem.code, "{} does not fit the rules for a child of its parent.")
    return Problem(problem.code, problem.object, "", sentence.format(problem.object))
