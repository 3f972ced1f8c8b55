"""Judging operations on quotas from the mirror: errors, harms, warnings and the preview."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from koordui.changes.operations import Operation, Review
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem, Verdict
from quotas import state
from quotas.authority import reaches_outside
from quotas.engine.change import plan_change
from quotas.engine.change_advice import advise
from quotas.engine.preview import preview
from quotas.engine.records import PARENT, ROOT, Quota, Spec, quota_from
from quotas.engine.spelling import spelling
from quotas.handler.documents import change_of, document, recreates, standing
from quotas.handler.effect import effect
from quotas.scope import QuotaScope


def review(scope: QuotaScope | None, cluster: Cluster, operations: list[Operation]) -> Review:
    """With no `scope`, nothing is hidden."""
    if scope and reaches_outside(scope.access, cluster, operations):
        return _review_inside(scope, operations)
    scope = scope and scope.with_records(operation.name for operation in operations)
    sees, redact = (scope.sees, scope.redact) if scope else (lambda name: True, list[Problem])
    snapshot = state.Snapshot(cluster)
    try:
        if lingering := list(_lingering(snapshot.quotas, operations)):
            raise Invalid(lingering)
        plan = plan_change(standing(snapshot.quotas), change_of(operations), state.occupied(cluster), cluster.setup)
    except Invalid as invalid:
        return Review(operations, Verdict(errors=redact(invalid.problems)))
    foreseen = preview(snapshot.state, plan.quotas, state.fetcher(cluster), time.time())
    advice = advise(plan, foreseen)
    harms = redact([*advice.harms, *_recreations(operations)])
    verdict = Verdict([], harms, [warning for warning in advice.warnings if warning.is_within(sees)])
    final = {edit.name: document(edit.after.spec) for edit in plan.edits if edit.after}
    operations = [replace(op, after=op.after and final.get(op.name, op.after)) for op in operations]
    return Review(operations, verdict, effect(plan, foreseen, sees))


def _review_inside(scope: QuotaScope, operations: list[Operation]) -> Review:
    """Judges the user's quotas as if there were no others, so that no answer depends on what they cannot see."""
    quotas = scope.records()
    names = {quota.name for quota in quotas}.union(operation.name for operation in operations)

    def cut_loose(spec: Spec) -> Spec:
        return spec if spec.labels.get(PARENT) in names else replace(spec, labels=spec.labels | {PARENT: ROOT})

    change = {key: spec and cut_loose(spec) for key, spec in change_of(operations).items()}
    quotas = [quota_from(quota.name, cut_loose(quota.spec), quota.observed) for quota in quotas]
    setup = replace(scope.cluster.setup, guarantee_usage=False)
    try:
        plan = plan_change(quotas, change, state.occupied(scope.cluster), setup)
    except Invalid as invalid:
        return Review(operations, Verdict(errors=invalid.problems))
    message = (
        "This change depends on quotas or pods that you cannot see, so it has no preview and is checked only against "
        "your own quotas. Whoever approves it sees the rest."
    )
    warnings = [problem for edit in plan.edits if edit.after for problem in spelling(edit.after)]
    return Review(operations, Verdict(warnings=[Problem("preview_withheld", "", "", message), *warnings]))


def _lingering(stored: list[Quota], operations: list[Operation]) -> Iterator[Problem]:
    held = {(quota.namespace, quota.name) for quota in stored if quota.observed.deleting}
    for op in operations:
        if op.after and (op.after["namespace"], op.name) in held:
            message = (
                f"{op.name} was deleted, but a finalizer still holds the object. Its name is free once it is gone."
            )
            yield Problem("terminating", op.name, "name", message)


def _recreations(operations: list[Operation]) -> Iterator[Problem]:
    for op in filter(recreates, operations):
        message = (
            f"To change its namespace, {op.name} is deleted and created again. In between its pods have no quota, "
            "and labels and annotations that koordui does not own are lost."
        )
        yield Problem("recreated", op.name, "namespace", message)
