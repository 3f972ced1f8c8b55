"""The engine's answers, less the names and figures of the quotas, and of the cluster, that a user may not see."""

from msgspec.structs import replace

from quotas.engine.admission import PodAdmission, first_failure
from quotas.engine.derivation import RuntimeShare
from quotas.engine.explanations import Cause, Explanation, exceeded_max
from quotas.engine.status import SchedulerState
from quotas.scope import QuotaScope

_ABOVE = "Limits outside your subtree leave no more {} for it."


def admission(scope: QuotaScope, verdict: PodAdmission) -> PodAdmission:
    shown = [each for each in verdict.shortfalls if scope.sees(each.quota)]
    if scope.sees(verdict.quota) and shown == verdict.shortfalls:
        return verdict
    if not scope.sees(verdict.quota):
        return PodAdmission(None, verdict.rule, verdict.admitted, "It is charged to a quota outside your subtree.")
    reason = first_failure(shown) if shown else _ABOVE.format(verdict.shortfalls[0].resource)
    return replace(verdict, reason=reason, shortfalls=shown)


def budget(scope: QuotaScope, verdict: PodAdmission | None) -> PodAdmission | None:
    return admission(scope, verdict) if verdict else None


def explanation(scope: QuotaScope, state: SchedulerState, full: Explanation) -> Explanation:
    """Whatever binds outside the scope reads the same, or trying many sizes would measure it."""
    if scope.whole:
        return full
    verdict = admission(scope, full.admission)
    shown = replace(
        full,
        admission=verdict,
        summary=full.summary.replace(full.admission.reason, verdict.reason),
        causes=[_cause(scope, state, cause) for cause in full.causes if scope.sees(cause.shortfall.quota)],
    )
    edited = full.suggestion.specs if full.suggestion else {}
    # Whether a larger share for the top of the subtree would do depends on the quotas around it.
    inside = edited and all(scope.sees(name) and scope.sees(state.tree.parents.get(name)) for name in edited)
    if inside or not full.causes:
        return shown
    remedy = (
        "No change within your subtree was found that admits it. Ask for less, propose a higher limit, or ask someone "
        "with a role on the whole cluster."
    )
    return replace(shown, suggestion=None, remedy=remedy)


def _cause(scope: QuotaScope, state: SchedulerState, cause: Cause) -> Cause:
    short, rivals = cause.shortfall, [rival for rival in cause.rivals if scope.sees(rival.quota)]
    if scope.sees(cause.quota):
        return replace(cause, rivals=rivals)
    lineage = [state.statuses[name] for name in state.tree.lineage(short.quota) if scope.sees(name)]
    return exceeded_max(lineage, short) or Cause(short, "ancestor", "", _ABOVE.format(short.resource), rivals)


def steps(scope: QuotaScope, full: list[RuntimeShare]) -> list[RuntimeShare]:
    """The derivation of a visible quota, from the highest ancestor in sight."""
    if scope.whole:
        return full
    top, *rest = (step for step in full if scope.sees(step.quota))
    return [replace(top, available=None, promised=None, lenders=[], borrowers=[]), *rest]
