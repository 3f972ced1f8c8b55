"""An evaluation as JSON. Scripts depend on these names: add to them, and change none."""

from typing import Any

from koordui.cli.evaluate.evaluation import Effect, Evaluation
from koordui.cli.evaluate.waiting import Group
from koordui.core.pods import Pod
from koordui.core.quantity import spell
from koordui.core.resources import spell_list
from quotas.engine import derivation
from quotas.engine.admission import Admission
from quotas.engine.explanations import Cause
from quotas.engine.export import quota_manifest
from quotas.engine.figures import Figures
from quotas.engine.plan import Step
from quotas.engine.suggestions import Adjustment

Json = dict[str, Any]
_SUMS = ("request", "used", "runtime", "non_preemptible_request", "non_preemptible_used")


def report(evaluation: Evaluation) -> Json:
    verdict, waiting = evaluation.verdict, evaluation.waiting
    return {
        "quotas": {name: _quota(figures) for name, figures in evaluation.state.figures.items()},
        "pods": {pod.key: _pod(pod, admission, waiting.budgets.get(pod.key)) for pod, admission in waiting.pods},
        "pending": [_group(group) | {"pods": [pod.key for pod in group.pods]} for group in waiting.groups],
        "workloads": [_group(group) for group in waiting.workloads],
        "revoked": {name: [pod.key for pod in pods] for name, pods in evaluation.revoked.items()},
        "nodes": {
            name: result.figures() | {"state": result.state, "reason": result.reason}
            for name, result in evaluation.nodes.items()
        },
        "derivations": {
            name: {resource: [_share(step, resource) for step in steps] for resource, steps in resources.items()}
            for name, resources in evaluation.derivations.items()
        },
        "change": _effect(evaluation.effect) if evaluation.effect else None,
        "errors": verdict.errors,
        "harms": verdict.harms,
        "warnings": verdict.warnings + evaluation.defects,
    }


def _quota(figures: Figures) -> Json:
    quota = figures.quota
    return {
        "parent": quota.parent,
        "namespace": quota.namespace,
        "is_parent": quota.is_parent,
        "min": spell_list(quota.min),
        "max": spell_list(quota.max),
        **{name: spell_list(getattr(figures, name)) for name in _SUMS},
    }


def _verdict(admission: Admission, budget: Admission | None) -> Json:
    verdict = {
        "quota": admission.quota,
        "rule": admission.rule,
        "admitted": admission.admitted,
        "reason": admission.reason,
    }
    return verdict | ({"within_budget": budget.admitted, "budget_reason": budget.reason} if budget else {})


def _pod(pod: Pod, admission: Admission, budget: Admission | None) -> Json:
    return _verdict(admission, budget) | {"scheduler_message": pod.unscheduled}


def _group(group: Group) -> Json:
    explanation = group.explanation
    return {
        "name": group.name,
        **_verdict(explanation.admission, group.budget),
        "reason": explanation.summary,
        "count": explanation.pods,
        "fitting": explanation.fitting,
        "causes": [_cause(cause) for cause in explanation.causes],
        "remedy": explanation.remedy,
        "suggestion": [_adjustment(each) for each in explanation.suggestion.adjustments]
        if explanation.suggestion
        else [],
    }


def _amounts(record: object, resource: str, names: tuple[str, ...]) -> Json:
    return {name: None if (amount := getattr(record, name)) is None else spell(amount, resource) for name in names}


def _cause(cause: Cause) -> Json:
    resource = cause.shortfall.resource
    numbers = _amounts(cause.shortfall, resource, ("limit", "used", "asked", "missing"))
    return {"binding": cause.binding, "quota": cause.quota, "resource": resource, **numbers, "message": cause.message}


def _adjustment(adjustment: Adjustment) -> Json:
    numbers = _amounts(adjustment, adjustment.resource, ("before", "after"))
    return {"quota": adjustment.quota, "field": f"{adjustment.field}.{adjustment.resource}", **numbers}


def _share(step: derivation.Step, resource: str) -> Json:
    return {
        "quota": step.quota,
        **_amounts(step, resource, ("available", "min", "scaled_min", "max", "request", "weight", "runtime")),
        "lenders": {loan.quota: spell(loan.amount, resource) for loan in step.lenders},
        "borrowers": {loan.quota: spell(loan.amount, resource) for loan in step.borrowers},
        "message": step.message,
    }


def _effect(effect: Effect) -> Json:
    quotas = effect.quotas
    return {
        "steps": [_step(step) for step in effect.plan.steps],
        "before": {move.quota: _quota(move.before) if move.before else None for move in quotas.moves},
        "nodes_before": {change.name: change.before.figures() for change in effect.nodes.changes},
        "admitted": [flip.pod for flip in quotas.admitted],
        "refused": [flip.pod for flip in quotas.refused],
        "over_runtime": {
            each.quota: {"excess": spell_list(each.excess), "victims": each.victims} for each in quotas.overuse
        },
        "revoking": quotas.revoking,
    }


def _step(step: Step) -> Json:
    manifest = quota_manifest(step.name, step.after) if step.after else None
    return {"action": step.action, "quota": step.name, "manifest": manifest}
