"""An evaluation as JSON. Scripts depend on these names: add to them, and change none."""

from koordui.cli.evaluate.evaluation import AcceptedChange, Evaluation
from koordui.cli.evaluate.nodes import SettledNode
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.pods import Pod
from koordui.core.resources import format_resources
from noderesources.engine.pinning import format_pinned_pods
from quotas.engine import serialization
from quotas.engine.admission import PodAdmission
from quotas.engine.manifests import quota_manifest
from quotas.engine.ordering import PlanStep
from quotas.engine.serialization import Json
from quotas.engine.status import QuotaStatus


def report(evaluation: Evaluation) -> Json:
    verdict, waiting = evaluation.verdict, evaluation.waiting
    return {
        "quotas": {name: _quota(figures) for name, figures in evaluation.state.statuses.items()},
        "pods": {pod.key: _pod(pod, admission, waiting.budgets.get(pod.key)) for pod, admission in waiting.pods},
        "pending": [_group(group) | {"pods": [pod.key for pod in group.pods]} for group in waiting.groups],
        "workloads": [_group(group) for group in waiting.workloads],
        "revoked": {name: [pod.key for pod in pods] for name, pods in evaluation.revoked.items()},
        "nodes": {name: _node(node) for name, node in evaluation.nodes.items()},
        "derivations": {name: serialization.derivation_json(each) for name, each in evaluation.derivations.items()},
        "change": _effect(evaluation.effect) if evaluation.effect else None,
        "errors": verdict.errors,
        "harms": verdict.harms,
        "warnings": verdict.warnings + evaluation.defects,
    }


def _quota(figures: QuotaStatus) -> Json:
    quota = figures.quota
    return {
        "parent": quota.parent,
        "namespace": quota.namespace,
        "is_parent": quota.is_parent,
        "min": format_resources(quota.min),
        "max": format_resources(quota.max),
        **serialization.status_json(figures),
    }


def _node(node: SettledNode) -> Json:
    return node.result.as_json() | {
        "state": node.result.state,
        "reason": node.result.reason,
        "eviction": node.eviction,
        "pinned_pods": format_pinned_pods(node.pinned),
        "unhealthy_gpus": [
            {"minor": card.minor, "id": card.id, "reason": card.reason, "message": card.message}
            for card in node.unhealthy
        ],
    }


def _pod(pod: Pod, admission: PodAdmission, budget: PodAdmission | None) -> Json:
    return serialization.admission_json(admission, budget) | {"scheduler_message": pod.unscheduled}


def _group(group: CheckedWorkload) -> Json:
    return {"name": group.name, **serialization.explanation_json(group.explanation, group.budget)}


def _effect(effect: AcceptedChange) -> Json:
    quotas = effect.quotas
    return {
        "steps": [_step(step) for step in effect.plan.steps],
        "before": {move.quota: _quota(move.before) if move.before else None for move in quotas.status_changes},
        "nodes_before": {change.name: change.before.as_json() for change in effect.nodes.changes},
        "admitted": [flip.pod for flip in quotas.admitted],
        "refused": [flip.pod for flip in quotas.refused],
        "over_runtime": {
            each.quota: {"excess": format_resources(each.excess), "victims": each.victims} for each in quotas.overuse
        },
        "revoking": quotas.revoking,
    }


def _step(step: PlanStep) -> Json:
    manifest = quota_manifest(step.name, step.after) if step.after else None
    return {"action": step.action, "quota": step.name, "manifest": manifest}
