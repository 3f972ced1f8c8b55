"""A change's preview as REST gives it and the editors show it, narrowed to what its reader may see."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.changes.merge import differences
from koordui.changes.operations import Operation, Review
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.configmaps import ConfigMap
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem, ValidationResult
from koordui.core.quantity import parse_quantity
from koordui.core.resources import Resources, format_resources
from noderesources import snapshot as node_state
from noderesources.changes import operations as policies
from noderesources.changes.preview import summarize as node_effect
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies
from quotas import snapshot as state
from quotas.changes import namespaces
from quotas.changes.operations import KIND, change_of, to_document
from quotas.engine.assessment import ClusterChange, ClusterState, assess
from quotas.engine.demand import DemandKey
from quotas.engine.fields import present
from quotas.engine.ordering import PlanStep
from quotas.engine.plan import ChangePlan, plan_change
from quotas.engine.preview import AdmissionChange, PodReassignment, PodSelection, QuotaImpact
from quotas.engine.records import PARENT, ROOT, QuotaProfile, Spec, quota_from
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.typos import typos_in_specs
from quotas.permissions import reaches_outside
from quotas.scope import QuotaScope
from quotas.snapshot import exclude_terminating
from quotas.watches import PROFILES

SHOWN_QUOTAS = 40
List = dict[str, str]
Sees = Callable[[str | None], bool]


class QuotaAmounts(Struct, gc=False):
    min: List
    max: List
    runtime: List
    used: List


class AffectedQuota(Struct, gc=False):
    name: str
    before: QuotaAmounts | None
    after: QuotaAmounts | None


class AffectedPod(Struct, gc=False):
    pod: str
    quota: str | None
    reason: str


class QuotaOverRuntime(Struct, gc=False):
    quota: str
    excess: List
    new: bool
    victims: list[str] | None

    @property
    def amounts(self) -> Resources:
        return {resource: parse_quantity(quantity) for resource, quantity in self.excess.items()}


class PlannedRequest(Struct, gc=False):
    action: str
    name: str
    fields: dict[str, str | None]
    """For a patch, the new value of each field that it changes."""


class RuntimeRow(NamedTuple):
    """The runtime of one resource of one quota."""

    resource: str
    before: int | None
    after: int | None
    used: int

    @property
    def shift(self) -> int:
        return (self.after or 0) - (self.before or 0)


class QuotaPreview(Struct):
    quotas: list[AffectedQuota]
    """Those whose parent, min, max, used or runtime moves."""
    admitted: list[AffectedPod]
    refused: list[AffectedPod]
    remaps: list[PodReassignment]
    overuse: list[QuotaOverRuntime]
    revoking: bool
    steps: list[PlannedRequest]

    def runtimes(self) -> dict[str, Any]:
        """For the page: the rows of the first quotas whose runtime moves, and how many such quotas there are."""
        moving = [each for each in self.quotas if any(_rows(each))]
        return {"shown": [(each, list(_rows(each))) for each in moving[:SHOWN_QUOTAS]], "count": len(moving)}


def _rows(moved: AffectedQuota) -> Iterator[RuntimeRow]:
    old, new = (side.runtime if side else {} for side in (moved.before, moved.after))
    own = moved.after or moved.before
    for resource in own.max if own else ():
        if own and old.get(resource, "0") != new.get(resource, "0"):
            before, after = (parse_quantity(side[resource]) if resource in side else None for side in (old, new))
            yield RuntimeRow(resource, before, after, parse_quantity(own.used.get(resource, 0)))


def effect(plan: ChangePlan, preview: QuotaImpact, sees: Sees) -> QuotaPreview:
    def verdicts(flips: list[AdmissionChange]) -> list[AffectedPod]:
        seen = (flip for flip in flips if sees(flip.admission.quota))
        return [AffectedPod(flip.pod, flip.admission.quota, _reason(flip, sees)) for flip in seen]

    return QuotaPreview(
        quotas=[
            AffectedQuota(m.quota, _standing(m.before), _standing(m.after))
            for m in preview.status_changes
            if sees(m.quota)
        ],
        admitted=verdicts(preview.admitted),
        refused=verdicts(preview.refused),
        remaps=[each for each in preview.reassignments if sees(each.before) and sees(each.after)],
        overuse=[
            QuotaOverRuntime(o.quota, format_resources(o.excess), o.new, o.victims)
            for o in preview.overuse
            if sees(o.quota)
        ],
        revoking=preview.revoking,
        steps=[_request(step) for step in plan.steps if sees(step.name)],
    )


def _standing(figures: QuotaStatus | None) -> QuotaAmounts | None:
    if figures is None:
        return None
    return QuotaAmounts(*map(format_resources, (figures.quota.min, figures.quota.max, figures.runtime, figures.used)))


def _reason(flip: AdmissionChange, sees: Sees) -> str:
    if all(sees(shortfall.quota) for shortfall in flip.admission.shortfalls):
        return flip.admission.reason
    return "A quota further up has no room for it."


def _request(step: PlanStep) -> PlannedRequest:
    changed = (
        differences(present(step.name, step.before), present(step.name, step.after))
        if step.before and step.after
        else []
    )
    return PlannedRequest(step.action, step.name, {each.field: each.after for each in changed})


def review(access: Access | None, cluster: Cluster, operations: list[Operation]) -> Review:
    """With no `access`, nothing is hidden."""
    of_quotas = [operation for operation in operations if operation.kind == KIND]
    scope = QuotaScope(access, cluster) if access else None
    if scope and reaches_outside(scope.access, cluster, of_quotas):
        return _review_inside(scope, operations)
    assessed = assess(_MirroredCluster(cluster), _change(operations))
    verdict, previews = assessed.validation, dict[str, Any].fromkeys(operation.kind for operation in operations)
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


class _MirroredCluster(ClusterState):
    """The cluster as koordui's database has it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.snapshot = cluster, state.Snapshot(cluster)
        self.setup, self.now = cluster.setup, cluster.clock
        self.quotas, self.pod_locations = self.snapshot.quotas, state.pod_locations(cluster)

    def pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> Iterable[Pod]:
        return state.pod_fetcher(self.cluster)(keys, selection)

    def scheduler_state(self) -> SchedulerState:
        return self.snapshot.state

    def slo_config(self) -> ConfigMap | None:
        return SLO.first(self.cluster)

    def policies(self) -> Policies:
        return node_state.policies(self.cluster)

    def nodes(self) -> Iterable[NodeInputs]:
        return node_state.all_inputs(self.cluster)

    def profiles(self) -> Iterable[QuotaProfile]:
        return PROFILES.records(self.cluster).values()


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
        plan_change(quotas, change_of(operations), state.pod_locations(cluster), cluster.setup)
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
    warnings = list(typos_in_specs(change))
    try:
        plan_change(quotas, change, state.pod_locations(scope.cluster), setup)
    except Invalid as invalid:
        return Review(operations, ValidationResult(errors=invalid.problems, warnings=warnings), {KIND: None})
    message = (
        "This change depends on quotas or pods that you cannot see, so it has no preview and is checked only against "
        "your own quotas. Whoever approves it sees the rest."
    )
    return Review(
        operations, ValidationResult(warnings=[Problem("preview_withheld", "", "", message), *warnings]), {KIND: None}
    )
