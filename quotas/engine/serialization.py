"""The engine's results as JSON, alike in REST and ``evaluate``. Scripts depend on these names: change none."""

from typing import Any

from koordui.core.quantity import format_quantity
from koordui.core.resources import format_resources
from quotas.engine.admission import PodAdmission
from quotas.engine.derivation import RuntimeShare
from quotas.engine.explanations import Cause, Explanation
from quotas.engine.status import QuotaStatus
from quotas.engine.suggestions import Adjustment

Json = dict[str, Any]
_SUMS = ("request", "used", "runtime", "non_preemptible_request", "non_preemptible_used")


def status_json(figures: QuotaStatus) -> Json:
    return {name: format_resources(getattr(figures, name)) for name in _SUMS}


def admission_json(admission: PodAdmission, budget: PodAdmission | None) -> Json:
    fields = {
        "quota": admission.quota,
        "rule": admission.rule,
        "admitted": admission.admitted,
        "reason": admission.reason,
    }
    return fields | ({"within_budget": budget.admitted, "budget_reason": budget.reason} if budget else {})


def explanation_json(explanation: Explanation, budget: PodAdmission | None) -> Json:
    suggestion = explanation.suggestion
    return {
        **admission_json(explanation.admission, budget),
        "reason": explanation.summary,
        "count": explanation.pods,
        "fitting": explanation.fitting,
        "causes": [_cause(cause) for cause in explanation.causes],
        "remedy": explanation.remedy,
        "suggestion": [_adjustment(each) for each in suggestion.adjustments] if suggestion else [],
    }


def derivation_json(derivation: dict[str, list[RuntimeShare]]) -> Json:
    return {resource: [_share(step, resource) for step in steps] for resource, steps in derivation.items()}


def _amounts(record: object, resource: str, names: tuple[str, ...]) -> Json:
    return {
        name: None if (amount := getattr(record, name)) is None else format_quantity(amount, resource) for name in names
    }


def _cause(cause: Cause) -> Json:
    resource = cause.shortfall.resource
    numbers = _amounts(cause.shortfall, resource, ("limit", "used", "asked", "missing"))
    return {"binding": cause.binding, "quota": cause.quota, "resource": resource, **numbers, "message": cause.message}


def _adjustment(adjustment: Adjustment) -> Json:
    numbers = _amounts(adjustment, adjustment.resource, ("before", "after"))
    return {"quota": adjustment.quota, "field": f"{adjustment.field}.{adjustment.resource}", **numbers}


def _share(step: RuntimeShare, resource: str) -> Json:
    return {
        "quota": step.quota,
        **_amounts(step, resource, ("available", "min", "scaled_min", "max", "request", "weight", "runtime")),
        "lenders": {loan.quota: format_quantity(loan.amount, resource) for loan in step.lenders},
        "borrowers": {loan.quota: format_quantity(loan.amount, resource) for loan in step.borrowers},
        "message": step.message,
    }
