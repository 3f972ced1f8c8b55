"""An evaluation as JSON. Scripts depend on these keys, so add to them but change none."""

from msgspec.structs import replace

from koordui.cli.evaluate.evaluation import AcceptedChange, Evaluation
from koordui.cli.evaluate.nodes import EvaluatedNode
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.resources import format_resources
from noderesources.engine.cpu_pinning import format_pinned_pods
from quotas.engine.gpu_account import account_json, totals_json
from quotas.engine.manifests import quota_manifest
from quotas.engine.ordering import PlanStep
from quotas.engine.serialization import Json, admission_json, answer_json, derivation_json, owed_json, status_json
from quotas.engine.status import QuotaStatus
from quotas.engine.webhook import limits_as_text
from quotas.engine.what_if_serialization import effects_json


def report(evaluation: Evaluation) -> Json:
    validation, pending = evaluation.validation, evaluation.pending
    return {
        "quotas": {
            name: _quota(status) | {"gpus": account_json(evaluation.gpus.get(name, []))}
            for name, status in evaluation.state.statuses.items()
        },
        "gpus": totals_json(evaluation.gpu_totals),
        "pods": {
            pod.key: admission_json(admission, pending.budgets.get(pod.key)) | {"scheduler_message": pod.unscheduled}
            for pod, admission in pending.pods
        },
        "pending": [
            _workload(workload) | {"pods": [pod.key for pod in workload.pods]} for workload in pending.existing
        ],
        "workloads": [_workload(workload) for workload in pending.applied],
        "owed": {name: owed_json(owed, evaluation.state.config) for name, owed in pending.owed.items()},
        "revoked": {name: [pod.key for pod in pods] for name, pods in evaluation.revoked.items()},
        "nodes": {name: _node(node) for name, node in evaluation.nodes.items()},
        "derivations": {name: derivation_json(shares) for name, shares in evaluation.derivations.items()},
        "change": _change(evaluation.change) if evaluation.change else None,
        "upgrade": evaluation.change.upgrade if evaluation.change else None,
        "errors": validation.errors,
        "harms": validation.harms,
        "warnings": validation.warnings + evaluation.defects,
    }


def _quota(status: QuotaStatus) -> Json:
    quota = status.quota
    return {
        "parent": quota.parent,
        "namespace": quota.namespace,
        "is_parent": quota.is_parent,
        "min": format_resources(quota.min),
        "max": format_resources(quota.max),
        **status_json(status),
    }


def _node(node: EvaluatedNode) -> Json:
    return node.values.as_json() | {
        "state": node.values.state,
        "reason": node.values.reason,
        "eviction": node.eviction,
        "pinned_pods": format_pinned_pods(node.pinned),
        "unhealthy_gpus": [
            {"minor": card.minor, "id": card.id, "reason": card.reason, "message": card.message}
            for card in node.unhealthy
        ],
    }


def _workload(workload: CheckedWorkload) -> Json:
    return {"name": workload.name, **answer_json(workload.answer, workload.budget)}


def _change(accepted: AcceptedChange) -> Json:
    quotas = accepted.quotas
    return {
        "steps": [_step(step) for step in accepted.plan.steps],
        "before": {change.quota: _quota(change.before) if change.before else None for change in quotas.status_changes},
        "nodes_before": {change.name: change.before.as_json() for change in accepted.nodes.changes},
        "admitted": [result.pod for result in quotas.admitted],
        "refused": [result.pod for result in quotas.refused],
        "starts": {
            name: [key for change in getattr(quotas.starts, name) for key in change.pods]
            for name in ("started", "stalled", "waiting")
        }
        | {"unjudged": quotas.starts.unjudged},
        "over_runtime": {
            entry.quota: {"excess": format_resources(entry.excess), "victims": entry.victims}
            for entry in quotas.overuse
        },
        "revoking": quotas.revoking,
        **effects_json(accepted.effects),
    }


def _step(step: PlanStep) -> Json:
    manifest = None
    if step.after:
        mins, maxes = limits_as_text(step.after)
        manifest = quota_manifest(step.name, replace(step.after, min=dict(mins), max=dict(maxes)))
    return {"action": step.action, "quota": step.name, "manifest": manifest}
