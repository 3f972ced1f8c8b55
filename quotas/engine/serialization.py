"""The engine's results as JSON, shared by REST and ``evaluate``. Scripts depend on these keys, so change none."""

from typing import Any

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import format_quantity
from koordui.core.resources import format_fields, format_resources
from quotas.engine.admission import PodAdmission
from quotas.engine.derivation import RuntimeShare
from quotas.engine.explanations import Cause
from quotas.engine.owed import Owed
from quotas.engine.start.advice import Advice
from quotas.engine.start.answer import WorkloadAnswer
from quotas.engine.start.claims import Holder, outlook_in_words
from quotas.engine.start.serialization import start_json
from quotas.engine.status import QuotaStatus
from quotas.engine.suggestions import Adjustment, Suggestion

Json = dict[str, Any]


def status_json(status: QuotaStatus) -> Json:
    names = ("request", "used", "runtime", "non_preemptible_request", "non_preemptible_used")
    return {name: format_resources(getattr(status, name)) for name in names}


def admission_json(admission: PodAdmission, budget: PodAdmission | None) -> Json:
    fields = {name: getattr(admission, name) for name in ("quota", "rule", "admitted", "reason")}
    return fields | ({"within_budget": budget.admitted, "budget_reason": budget.reason} if budget else {})


def answer_json(answer: WorkloadAnswer, budget: PodAdmission | None) -> Json:
    explanation = answer.explanation
    return {
        **admission_json(explanation.admission, budget),
        "reason": explanation.summary,
        "count": explanation.pods,
        "fitting": explanation.fitting,
        "causes": [_cause_json(cause) for cause in explanation.causes],
        "remedy": explanation.remedy,
        "suggestion": _suggestion_json(explanation.suggestion),
        "start": start_json(answer.start),
        "advice": [_advice_json(advice) for advice in answer.advice],
    }


def _advice_json(advice: Advice) -> Json:
    return {
        **{name: getattr(advice, name) for name in ("code", "message", "starts", "takes_guarantee", "yaml")},
        "suggestion": _suggestion_json(advice.suggestion),
        "pods": list(advice.pods),
        "nodes": list(advice.nodes),
        "requests": format_resources(advice.requests),
    }


def _suggestion_json(suggestion: Suggestion | None) -> list[Json]:
    return [_adjustment_json(adjustment) for adjustment in suggestion.adjustments] if suggestion else []


def owed_json(owed: Owed, config: KoordinatorConfig) -> Json:
    return {
        "quota": owed.quota,
        "amounts": format_resources(owed.amounts),
        "used": format_resources(owed.used),
        "min": format_resources(owed.mins),
        "pods": owed.pods,
        "workloads": [f"{namespace}/{name}" for namespace, name in owed.workloads],
        "holders": [holder_json(holder, config) for holder in owed.holders],
        "comes_back": owed.comes_back,
    }


def holder_json(holder: Holder, config: KoordinatorConfig) -> Json:
    return {
        "quota": holder.quota or None,
        "resource": holder.resource,
        "excess": format_quantity(holder.excess, holder.resource),
        "outlook": holder.outlook,
        "message": outlook_in_words(holder.outlook, config),
    }


def derivation_json(derivation: dict[str, list[RuntimeShare]]) -> Json:
    return {resource: [_share_json(share, resource) for share in shares] for resource, shares in derivation.items()}


def _cause_json(cause: Cause) -> Json:
    resource = cause.shortfall.resource
    quantities = format_fields(cause.shortfall, resource, "limit", "used", "asked", "missing")
    return {
        "binding": cause.binding,
        "quota": cause.quota,
        "resource": resource,
        **quantities,
        "message": cause.message,
    }


def _adjustment_json(adjustment: Adjustment) -> Json:
    quantities = format_fields(adjustment, adjustment.resource, "before", "after")
    return {"quota": adjustment.quota, "field": f"{adjustment.field}.{adjustment.resource}", **quantities}


def _share_json(share: RuntimeShare, resource: str) -> Json:
    return {
        "quota": share.quota,
        **format_fields(share, resource, "available", "min", "scaled_min", "max", "request", "weight", "runtime"),
        "lenders": {lender.quota: format_quantity(lender.amount, resource) for lender in share.lenders},
        "borrowers": {borrower.quota: format_quantity(borrower.amount, resource) for borrower in share.borrowers},
        "message": share.message,
    }
