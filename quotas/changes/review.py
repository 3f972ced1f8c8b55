"""The console's call of the one assessment: its inputs from the mirror, and its result as the reader may see it."""

from typing import Any

from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.changes.operations import Operation, Review
from koordui.cluster.models import Cluster
from koordui.cluster.sources import SLO
from koordui.core.problems import Invalid, Problem, ValidationResult
from noderesources import state as node_state
from noderesources.policies import documents as policies
from noderesources.policies.effect import effect as node_effect
from quotas import snapshot as state
from quotas.changes import namespaces
from quotas.changes.documents import KIND, change_of, exclude_terminating, to_document
from quotas.changes.preview import effect
from quotas.engine.assessment import ClusterChange, ClusterState, assess
from quotas.engine.change import plan_change
from quotas.engine.records import PARENT, ROOT, Spec, quota_from
from quotas.engine.spelling import spelling_in
from quotas.permissions import reaches_outside
from quotas.scope import QuotaScope
from quotas.watches import PROFILES


def review(access: Access | None, cluster: Cluster, operations: list[Operation]) -> Review:
    """With no `access`, nothing is hidden."""
    of_quotas = [operation for operation in operations if operation.kind == KIND]
    scope = QuotaScope(access, cluster) if access else None
    if scope and reaches_outside(scope.access, cluster, of_quotas):
        return _review_inside(scope, operations)
    assessed = assess(_present(cluster), _change(operations))
    verdict, previews = assessed.verdict, dict[str, Any].fromkeys(operation.kind for operation in operations)
    verdict.errors = verdict.errors or namespaces.errors(cluster, of_quotas)
    if scope and not scope.whole:
        scope = scope.with_records(operation.name for operation in operations)
        # Advice that rests on a hidden figure would only help to measure it.
        warnings = [warning for warning in verdict.warnings if warning.is_within(scope.sees)]
        verdict = ValidationResult(scope.redact(verdict.errors), scope.redact(verdict.harms), warnings)
    if assessed.nodes:
        previews[policies.KIND] = node_effect(assessed.nodes)
    if assessed.plan and assessed.quotas:
        previews[KIND] = effect(assessed.plan, assessed.quotas, scope.sees if scope else lambda name: True)
        final = {(KIND, edit.name): to_document(edit.after.spec) for edit in assessed.plan.edits if edit.after}
        operations = [replace(op, after=op.after and final.get((op.kind, op.name), op.after)) for op in operations]
    return Review(operations, verdict, previews)


def _present(cluster: Cluster) -> ClusterState:
    snapshot = state.Snapshot(cluster)
    return ClusterState(
        setup=cluster.setup,
        now=node_state.clock(cluster),
        quotas=snapshot.quotas,
        occupied=state.occupied(cluster),
        fetch=state.fetcher(cluster),
        figures=lambda: snapshot.state,
        config=lambda: SLO.first(cluster),
        policies=lambda: node_state.policies(cluster),
        nodes=lambda: node_state.all_inputs(cluster),
        profiles=lambda: PROFILES.records(cluster).values(),
    )


def _change(operations: list[Operation]) -> ClusterChange:
    documents = {policies.key_of(op.name): op.after for op in operations if op.kind == policies.KIND}
    return ClusterChange(
        quotas=change_of(operation for operation in operations if operation.kind == KIND),
        policies={key: after["text"] if after else None for key, after in documents.items()},
        restored={key for key, after in documents.items() if after and after.get("stored")},
    )


def errors(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    quotas = exclude_terminating(state.Snapshot(cluster).quotas)
    try:
        plan_change(quotas, change_of(operations), state.occupied(cluster), cluster.setup)
    except Invalid as invalid:
        return invalid.problems
    return []


def _review_inside(scope: QuotaScope, operations: list[Operation]) -> Review:
    """Judges the user's quotas as if there were no others, so that no answer depends on what they cannot see."""
    quotas = scope.records()
    names = {quota.name for quota in quotas}.union(operation.name for operation in operations)

    def cut_loose(spec: Spec) -> Spec:
        return spec if spec.labels.get(PARENT) in names else replace(spec, labels=spec.labels | {PARENT: ROOT})

    change = {key: spec and cut_loose(spec) for key, spec in change_of(operations).items()}
    quotas = [quota_from(quota.name, cut_loose(quota.spec), quota.observed) for quota in quotas]
    setup = replace(scope.cluster.setup, guarantee_usage=False)
    warnings = list(spelling_in(change))
    try:
        plan_change(quotas, change, state.occupied(scope.cluster), setup)
    except Invalid as invalid:
        return Review(operations, ValidationResult(errors=invalid.problems, warnings=warnings), {KIND: None})
    message = (
        "This change depends on quotas or pods that you cannot see, so it has no preview and is checked only against "
        "your own quotas. Whoever approves it sees the rest."
    )
    return Review(
        operations, ValidationResult(warnings=[Problem("preview_withheld", "", "", message), *warnings]), {KIND: None}
    )
