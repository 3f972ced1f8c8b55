"""Previewing a change: it runs the engine's `assess` on the mirror, and keeps only what the user may see.

This covers node policies too, because a policy can change the cluster's total and so every quota's runtime.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.changes.merge import differences
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.configmaps import ConfigMap
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem, ValidationResult
from koordui.core.quantity import parse_quantity
from koordui.core.resources import Resources, format_resources
from noderesources import snapshot as node_snapshot
from noderesources.changes import operations as policies
from noderesources.changes import preview as policy_preview
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies
from quotas import snapshot
from quotas.changes import namespaces
from quotas.changes.operations import KIND, spec_changes, to_document
from quotas.engine.assessment import ClusterChange, ClusterState, assess
from quotas.engine.demand import Demand, DemandKey, PodSelection
from quotas.engine.fields import spec_to_fields
from quotas.engine.ordering import PlanStep
from quotas.engine.plan import ChangePlan, plan_change
from quotas.engine.preview import AdmissionChange, PodReassignment, QuotaImpact
from quotas.engine.records import PARENT, ROOT, QuotaProfile, Spec, quota_from
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.results import Start
from quotas.engine.start_preview import StartChange
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.typos import typos_in_specs
from quotas.engine.workloads import Workload
from quotas.permissions import reaches_outside
from quotas.reclaim import operations as reclaim
from quotas.reclaim.preview import assess_reclaim
from quotas.scope import QuotaScope
from quotas.watches import PROFILES

SHOWN_QUOTAS = 40


def assess_operations(access: Access | None, cluster: Cluster, operations: list[Operation]) -> ChangePreview:
    """Nothing is hidden if there is no `access`, which means that koordui makes the change by itself."""
    if operations[0].kind == reclaim.KIND:
        return assess_reclaim(access, cluster, operations)
    quota_operations = [operation for operation in operations if operation.kind == KIND]
    scope = QuotaScope(access, cluster) if access else None
    if scope and reaches_outside(scope.access, cluster, quota_operations):
        return _assess_subtree_alone(scope, operations)

    result = assess(MirroredCluster(cluster), _cluster_change(operations))
    validation, effects = result.validation, dict[str, Any].fromkeys(operation.kind for operation in operations)
    validation.errors = validation.errors or namespaces.check_in_mirror(cluster, quota_operations)
    if scope and not scope.whole:
        scope = scope.with_records(operation.name for operation in operations)
        # A warning that depends on a hidden quota is dropped, since it could be used to measure that quota.
        warnings = [warning for warning in validation.warnings if warning.is_within(scope.sees)]
        validation = ValidationResult(scope.redact(validation.errors), scope.redact(validation.harms), warnings)
    if result.nodes:
        effects[policies.KIND] = policy_preview.summarize(result.nodes)
    if result.plan and result.quotas:
        effects[KIND] = summarize(result.plan, result.quotas, scope)
        with_defaults = {(KIND, edit.name): to_document(edit.after.spec) for edit in result.plan.edits if edit.after}
        operations = [replace(op, after=op.after and with_defaults.get(op.key, op.after)) for op in operations]
    return ChangePreview(access, cluster, operations, validation, effects)


def _cluster_change(operations: list[Operation]) -> ClusterChange:
    documents = {policies.config_map_key(op.name): op.after for op in operations if op.kind == policies.KIND}
    return ClusterChange(
        quotas=spec_changes(operation for operation in operations if operation.kind == KIND),
        policies={key: after["text"] if after else None for key, after in documents.items()},
        restored={key for key, after in documents.items() if after and after.get("stored")},
    )


class MirroredCluster(ClusterState):
    """The cluster as koordui's database has it."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.snapshot = cluster, snapshot.Snapshot(cluster)
        self.config, self.now, self.enforces_budgets = cluster.config, cluster.clock, cluster.enforce_budgets
        self.quotas, self.pod_locations = self.snapshot.quotas, snapshot.pod_locations(cluster)

    def pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> Iterable[Pod]:
        return snapshot.pods_of(self.cluster, keys, selection)

    def demand(self) -> Iterable[Demand]:
        return self.snapshot.demand

    def scheduler_state(self) -> SchedulerState:
        return self.snapshot.state

    def start_inputs(self, state: SchedulerState) -> StartInputs | None:
        return replace(self.snapshot.start_inputs, quotas=state) if snapshot.knows_starts(self.cluster) else None

    def starting_workloads(self) -> Iterable[Workload]:
        return snapshot.starting_workloads(self.cluster)

    def slo_config(self) -> ConfigMap | None:
        return SLO.first(self.cluster)

    def policies(self) -> Policies:
        return node_snapshot.policies(self.cluster)

    def nodes(self) -> Iterable[NodeInputs]:
        return node_snapshot.all_inputs(self.cluster)

    def profiles(self) -> Iterable[QuotaProfile]:
        return PROFILES.records(self.cluster).values()


def _assess_subtree_alone(scope: QuotaScope, operations: list[Operation]) -> ChangePreview:
    """Validates the user's quotas as if there were no others, so that the result reveals nothing about the rest."""
    quotas = scope.records()
    names = {quota.name for quota in quotas}.union(operation.name for operation in operations)

    def detached(spec: Spec) -> Spec:
        return spec if spec.labels.get(PARENT) in names else replace(spec, labels=spec.labels | {PARENT: ROOT})

    changes = {key: spec and detached(spec) for key, spec in spec_changes(operations).items()}
    quotas = [quota_from(quota.name, detached(quota.spec), quota.observed) for quota in quotas]
    config = replace(scope.cluster.config, guarantee_usage=False)
    validation = ValidationResult(warnings=list(typos_in_specs(changes)))
    try:
        plan_change(quotas, changes, snapshot.pod_locations(scope.cluster), config)
    except Invalid as invalid:
        validation.errors = invalid.problems
    else:
        message = (
            "This change depends on quotas or pods that you cannot see, so it has no preview and is checked only "
            "against your own quotas. Whoever approves it sees the rest."
        )
        validation.warnings.insert(0, Problem("preview_withheld", "", "", message))
    return ChangePreview(scope.access, scope.cluster, operations, validation, {KIND: None})


# The effect of a change on quotas. REST returns these structs as they are, so their field names must not change.


class QuotaAmounts(Struct, gc=False):
    min: dict[str, str]
    max: dict[str, str]
    runtime: dict[str, str]
    used: dict[str, str]


class RuntimeRow(NamedTuple):
    resource: str
    before: int | None
    after: int | None
    used: int

    @property
    def difference(self) -> int:
        return (self.after or 0) - (self.before or 0)


class AffectedQuota(Struct, gc=False):
    name: str
    before: QuotaAmounts | None
    after: QuotaAmounts | None

    def runtime_rows(self) -> Iterator[RuntimeRow]:
        """A row for each limited resource whose runtime changes."""
        old, new = (side.runtime if side else {} for side in (self.before, self.after))
        if latest := self.after or self.before:
            for resource in latest.max:
                if old.get(resource, "0") != new.get(resource, "0"):
                    before, after = (
                        parse_quantity(side[resource]) if resource in side else None for side in (old, new)
                    )
                    yield RuntimeRow(resource, before, after, parse_quantity(latest.used.get(resource, 0)))


class AffectedPod(Struct, gc=False):
    pod: str
    quota: str | None
    reason: str


class AffectedWorkload(Struct, gc=False):
    workload: str
    """``namespace/Kind/name``."""
    quota: str | None
    pods: list[str]
    cause: str
    """The code of what blocks the pods after the change. Empty if they start."""
    reason: str
    """What blocks them or, for pods that start, what they must preempt and what koordui has not checked."""


class QuotaOverRuntime(Struct, gc=False):
    quota: str
    excess: dict[str, str]
    new: bool
    victims: list[str] | None

    @property
    def excess_amounts(self) -> Resources:
        return {resource: parse_quantity(quantity) for resource, quantity in self.excess.items()}


class PlannedRequest(Struct, gc=False):
    action: str
    name: str
    fields: dict[str, str | None]
    """For a patch, the new value of each field that it changes."""


class QuotaChangePreview(Struct):
    quotas: list[AffectedQuota]
    """The quotas whose parent, min, max, used or runtime changes."""
    admitted: list[AffectedPod]
    refused: list[AffectedPod]
    remaps: list[PodReassignment]
    overuse: list[QuotaOverRuntime]
    revoking: bool
    steps: list[PlannedRequest]
    started: list[AffectedWorkload] = []
    """`admitted` and `refused` are the quota check alone. This and the next two fields come from the whole queue."""
    stalled: list[AffectedWorkload] = []
    waiting: list[AffectedWorkload] = []
    unjudged: int = 0

    def start_groups(self) -> list[tuple[list[AffectedWorkload], int, str, str]]:
        """For the page: each list of workloads that is not empty, with its number of pods, its outcome and a tone."""
        groups = (
            (self.started, "would start", "ok"),
            (self.stalled, "would no longer start", "bad"),
            (self.waiting, "would pass the quota check, but still wait", "warn"),
        )
        return [(found, sum(len(one.pods) for one in found), outcome, tone) for found, outcome, tone in groups if found]

    def only_admitted(self) -> list[AffectedPod]:
        """For the page: the `admitted` pods that `start_groups` does not show."""
        return _not_among(self.admitted, self.started + self.waiting)

    def only_refused(self) -> list[AffectedPod]:
        return _not_among(self.refused, self.stalled)

    def runtime_changes(self) -> dict[str, Any]:
        """For the page: the first quotas whose runtime changes, and how many there are in all."""
        changed = [quota for quota in self.quotas if any(quota.runtime_rows())]
        return {"shown": changed[:SHOWN_QUOTAS], "count": len(changed)}


def _not_among(pods: list[AffectedPod], workloads: list[AffectedWorkload]) -> list[AffectedPod]:
    shown = {key for workload in workloads for key in workload.pods}
    return [pod for pod in pods if pod.pod not in shown]


def summarize(plan: ChangePlan, impact: QuotaImpact, scope: QuotaScope | None) -> QuotaChangePreview:
    def sees(name: str | None) -> bool:
        return scope is None or scope.sees(name)

    def pods(changes: list[AdmissionChange]) -> list[AffectedPod]:
        return [
            AffectedPod(item.pod, item.admission.quota, reason(item)) for item in changes if sees(item.admission.quota)
        ]

    def reason(change: AdmissionChange) -> str:
        if all(sees(shortfall.quota) for shortfall in change.admission.shortfalls):
            return change.admission.reason
        return "A quota higher in the tree has no room for it."

    def workloads(changes: list[StartChange], starting: bool = False) -> list[AffectedWorkload]:
        changes = [change for change in changes if sees(change.quota)]
        starts = [change.start for change in changes]
        return [
            AffectedWorkload(change.workload, change.quota, change.pods, *_cause_and_reason(start, starting))
            for change, start in zip(changes, scope.redact_starts(starts) if scope else starts, strict=True)
        ]

    return QuotaChangePreview(
        quotas=[
            AffectedQuota(change.quota, _amounts(change.before), _amounts(change.after))
            for change in impact.status_changes
            if sees(change.quota)
        ],
        admitted=pods(impact.admitted),
        refused=pods(impact.refused),
        remaps=[moved for moved in impact.reassignments if sees(moved.before) and sees(moved.after)],
        overuse=[
            QuotaOverRuntime(overuse.quota, format_resources(overuse.excess), overuse.new, overuse.victims)
            for overuse in impact.overuse
            if sees(overuse.quota)
        ],
        revoking=impact.revoking,
        steps=[_planned_request(step) for step in plan.steps if sees(step.name)],
        started=workloads(impact.starts.started, starting=True),
        stalled=workloads(impact.starts.stalled),
        waiting=workloads(impact.starts.waiting),
        unjudged=impact.starts.unjudged if scope is None or scope.whole else 0,
    )


def _cause_and_reason(start: Start, starting: bool) -> tuple[str, str]:
    if starting or not start.blockers:
        return "", start.outcome if start.waiting or start.preempts or start.unchecked else ""
    # If other pods use up the quota first, it hides that these would find no node anyway.
    shown = start.blockers[: 2 if start.cause == "quota" else 1]
    return start.cause, " ".join(blocker.message for blocker in shown)


def _amounts(status: QuotaStatus | None) -> QuotaAmounts | None:
    if status is None:
        return None
    return QuotaAmounts(*map(format_resources, (status.quota.min, status.quota.max, status.runtime, status.used)))


def _planned_request(step: PlanStep) -> PlannedRequest:
    if not (step.before and step.after):
        return PlannedRequest(step.action, step.name, {})
    changed = differences(spec_to_fields(step.name, step.before), spec_to_fields(step.name, step.after))
    return PlannedRequest(step.action, step.name, {difference.field: difference.after for difference in changed})
