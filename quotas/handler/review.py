"""Judging operations on quotas from the mirror: errors, harms, warnings and the preview."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.changes.operations import Operation, Review
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem, Verdict
from quotas import state
from quotas.engine.change import plan_change
from quotas.engine.change_advice import advise
from quotas.engine.preview import preview
from quotas.engine.records import Quota
from quotas.handler.documents import change_of, document, recreates, standing
from quotas.handler.effect import effect
from quotas.handler.sight import Sight


def review(access: Access | None, cluster: Cluster, operations: list[Operation]) -> Review:
    snapshot = state.Snapshot(cluster)
    quotas = standing(snapshot.quotas)
    sight = Sight.of(access, cluster, quotas)
    try:
        if lingering := list(_lingering(snapshot.quotas, operations)):
            raise Invalid(lingering)
        plan = plan_change(quotas, change_of(operations), state.occupied(cluster), cluster.setup)
    except Invalid as invalid:
        return Review(operations, Verdict(errors=sight.screen(invalid.problems)))
    foreseen = preview(snapshot.state, plan.quotas, state.fetcher(cluster), time.time())
    advice = advise(plan, foreseen)
    # The write path has its own harm for what a GitOps tool manages, whatever the kind.
    harms = [*(harm for harm in advice.harms if harm.code != "gitops_managed"), *_recreations(operations)]
    final = {edit.name: document(edit.after.spec) for edit in plan.edits if edit.after}
    operations = [replace(op, after=op.after and final.get(op.name, op.after)) for op in operations]
    if any(sight.holds(each.after) and not sight.holds(each.before) for each in foreseen.remaps):
        # Every figure of a quota that takes in someone else's pods would tell of those pods.
        withheld = Problem(
            "preview_withheld", "", "", "There is no preview, as the change takes in pods that you cannot see."
        )
        return Review(operations, Verdict([], list(dict.fromkeys(map(sight.plain, harms))), [withheld]))
    verdict = Verdict([], sight.screen(harms), sight.screen(advice.warnings))
    return Review(operations, verdict, effect(plan, foreseen, sight))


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
