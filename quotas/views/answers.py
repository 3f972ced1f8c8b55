"""What ``quotas/parts/answer.html`` shows of whether a workload starts."""

from typing import Any

from django.urls import reverse

from koordui.core.quantity import UNIT
from quotas.engine.start.advice import Advice
from quotas.forms.pending import WorkloadLink
from quotas.forms.suggestions import suggestion_url
from quotas.scope import QuotaCheck, QuotaScope

_BINDING_HEADINGS = {
    "own_max": "Limited by the quota's own max",
    "ancestor": "Limited by an ancestor",
    "sibling": "Limited by what other quotas claim",
    "weight": "Limited by a weight of zero",
    "min": "Limited by min, because the pods are non-preemptible",
    "cluster": "Limited by the size of the cluster",
    "budget": "Limited by a budget",
}


def answer_context(scope: QuotaScope, check: QuotaCheck, link: WorkloadLink | None = None) -> dict[str, Any]:
    """With a `link`, the editor returns to that workload after a fix is saved."""
    start, explanation = check.answer.start, check.answer.explanation
    fixes = [_fix(scope, advice, link) for advice in check.answer.advice]
    ordinary = [fix for fix in fixes if not fix["advice"].takes_guarantee]
    if ordinary:
        ordinary[0]["primary"] = True
    return {
        "start": start,
        "fixes": ordinary,
        "last_resorts": [fix for fix in fixes if fix["advice"].takes_guarantee],
        "explanation": explanation,
        "budget": check.budget,
        "planned": check.planned,
        "causes": [(_BINDING_HEADINGS[cause.binding], cause) for cause in explanation.causes],
        "linkable": scope.linkable([explanation.admission.quota]),
    }


def _fix(scope: QuotaScope, advice: Advice, link: WorkloadLink | None) -> dict[str, Any]:
    if not (suggestion := advice.suggestion):
        return {"advice": advice}
    edited = scope.quotas().filter(name__in=suggestion.specs).only("path")
    if advice.code != "raise_budget":
        editor_url = suggestion_url(scope.cluster.name, suggestion, link)
    elif len(suggestion.adjustments) == 1:
        # Only a quota's own editor has its budgets.
        [change] = suggestion.adjustments
        query = {"model": change.resource, "budget": change.after // UNIT}
        editor_url = reverse("quota-edit", args=[scope.cluster.name, change.quota], query=query)
    else:
        return {"advice": advice}
    return {"advice": advice, "editor_url": editor_url, "may_edit": all(map(scope.may_edit, edited))}
