"""What one user may see of a cluster's quotas. Every page and endpoint reads quotas and pods through `QuotaScope`."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import Http404
from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.cluster.models import Pod as PodRow
from koordui.cluster.watches import PODS
from koordui.core import problems
from koordui.core.pods import Pod, request_of
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.db.bulk import batches
from quotas import owed, redact, snapshot
from quotas.engine import revoking
from quotas.engine.admission import PodAdmission
from quotas.engine.admission_inputs import AdmissionInputs, PriorityClass
from quotas.engine.demand import DemandKey, demand_key, is_pending
from quotas.engine.derivation import RuntimeShare
from quotas.engine.gangs import PodGroup
from quotas.engine.gpu_account import ClusterAccount, total_account
from quotas.engine.gpu_field import GpuOffer, offer_of
from quotas.engine.records import ROOT
from quotas.engine.records import Quota as QuotaRecord
from quotas.engine.start.answer import WorkloadAnswer, answer, check_budget
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import AnyWorkload
from quotas.engine.start.results import Start
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.tree import subtrees
from quotas.engine.workload_manifests import read_workload
from quotas.engine.workloads import PlannedWorkload, workload_name
from quotas.evictions.models import Eviction
from quotas.models import (
    ClusterTotals,
    GpuHole,
    NodeAllocatable,
    OwedQuota,
    PendingWorkload,
    PendingWorkloadQuerySet,
    PodRequestSum,
    PodRequestSumQuerySet,
    Quota,
    QuotaQuerySet,
)
from quotas.owed import HeldShare, OwedDetails
from quotas.snapshot import Snapshot
from quotas.watches import COLOCATION_PROFILES


class PodDetails(Struct):
    """A pod in a list. The last three fields are set only while it is pending."""

    pod: Pod
    quota: str
    request: Resources
    workload: PendingWorkload | None = None
    admission: PodAdmission | None = None
    budget: PodAdmission | None = None


class QuotaCheck(Struct, frozen=True):
    """Whether a workload starts, and if not, why. It holds only what the user may see."""

    answer: WorkloadAnswer
    budget: PodAdmission | None
    """The quota check with decorators applied, or None if there are no decorators."""
    planned: PlannedWorkload | None = None
    """None if the pods exist."""


class QuotaScope:
    def __init__(self, access: Access, cluster: Cluster) -> None:
        self.access, self.cluster = access, cluster
        self.whole = access.has(Role.VIEWER, cluster)
        """True if the user sees the whole cluster, and false if they see only some subtrees."""

    # Quota rows

    def quotas(self) -> QuotaQuerySet:
        return Quota.objects.visible_to(self.access, self.cluster)

    def quota(self, name: str) -> Quota:
        if quota := self.quotas().filter(name=name).first():
            quota.cluster = self.cluster
            return quota
        raise Http404(self.no_such_quota)

    @property
    def no_such_quota(self) -> str:
        """The message is the same whether the quota is hidden or missing."""
        return "There is no such quota." if self.whole else "There is no such quota, or you have no role on it."

    @cached_property
    def _visible(self) -> set[str]:
        return set(self.quotas().values_list("name", flat=True))

    def sees(self, name: str | None) -> bool:
        return self.whole or name in self._visible

    def linkable(self, names: Iterable[str | None]) -> set[str]:
        """Which of these quotas have a page for this user. A built-in quota has none if its object does not exist."""
        return set(self.quotas().filter(name__in=set(names)).values_list("name", flat=True))

    def may_edit(self, quota: Quota) -> bool:
        return self.access.has(Role.EDITOR, self.cluster, quota.path)

    # Quota objects, for the editors. They come from the mirror, which can be newer than the rows.

    @cached_property
    def granted_roots(self) -> set[str]:
        """The quotas that the user's roles name."""
        return self.access.subtrees(Role.VIEWER, self.cluster)

    def records(self) -> list[QuotaRecord]:
        quotas = snapshot.exclude_terminating(self._snapshot.quotas)
        if self.whole:
            return quotas
        inside = subtrees(quotas, self.granted_roots)
        return [quota for quota in quotas if quota.name in self.granted_roots or quota.parent in inside]

    def named(self, names: Iterable[str]) -> dict[str, list[QuotaRecord]]:
        """The `records` that have these names, by name. This does not read the other quotas."""
        found = snapshot.quotas_by_name(self.cluster, names)
        if self.whole:
            return found
        parents = snapshot.paths(self.cluster, {quota.parent for quotas in found.values() for quota in quotas})
        inside = {name for name, path in parents.items() if self.access.has(Role.VIEWER, self.cluster, path)}
        visible = {
            name: [quota for quota in quotas if name in self.granted_roots or quota.parent in inside]
            for name, quotas in found.items()
        }
        return {name: quotas for name, quotas in visible.items() if quotas}

    def with_children(self, names: Iterable[str]) -> set[str]:
        """Those of these quotas that have children."""
        children = (self.quotas().filter(parent__in=batch) for batch in batches(filter(str.isprintable, names)))
        return {parent for rows in children for parent in rows.values_list("parent", flat=True).distinct()}

    @cached_property
    def gpu_offer(self) -> GpuOffer:
        """Everyone may know it, since it has no number of nodes or cards, and it decides what an editor writes."""
        rows = NodeAllocatable.objects.filter(cluster=self.cluster, allocatable__contains="gpu")
        return offer_of(allocatable.plain for allocatable in rows.values_list("allocatable", flat=True))

    @cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self.cluster)

    @cached_property
    def _state(self) -> SchedulerState:
        return self._snapshot.state

    def status(self, name: str) -> QuotaStatus | None:
        return self._state.statuses.get(name) if self.sees(name) else None

    def with_records(self, names: Iterable[str]) -> "QuotaScope":
        """A scope for previewing a change. It sees the current `records`, and also the quotas with these names."""
        scope = QuotaScope(self.access, self.cluster)
        if not self.whole:
            scope._visible = {*names, *(quota.name for quota in self.records())} - {ROOT}
        return scope

    # Pods

    def _in_visible_quotas(self) -> Q:
        return Q() if self.whole else Q(quota__in=self.quotas().values("name"))

    def in_subtree(self, name: str) -> Q:
        """A filter for rows that have a ``quota`` column. A hidden name matches no descendants, so it reveals none."""
        if name == ROOT and self.whole:
            return Q()
        if self.quotas().filter(name=name).exists():
            return Q(quota__in=self.quotas().subtree(name).values("name"))
        return Q(quota=name)

    def pending_workloads(self) -> PendingWorkloadQuerySet:
        """Pass each row's `admission`, `budget` and `start` through the ``redact_`` method of that name."""
        return PendingWorkload.objects.filter(self._in_visible_quotas(), cluster=self.cluster, start__isnull=False)

    def pod_request_sums(self) -> PodRequestSumQuerySet:
        return PodRequestSum.objects.filter(self._in_visible_quotas(), cluster=self.cluster)

    def gpu_holes(self) -> QuerySet[GpuHole]:
        return GpuHole.objects.filter(self._in_visible_quotas(), cluster=self.cluster)

    def pods(self, subtree: str = ROOT) -> QuerySet[Any]:
        """The pods of the visible quotas, or only those of one quota and its descendants."""
        pods, sums = PODS.rows(self.cluster), self.pod_request_sums()
        if subtree != ROOT:
            return sums.filter(self.in_subtree(subtree)).filter_pods(pods)
        return pods if self.whole else sums.filter_pods(pods)

    def pod_details(self, ids: Sequence[int]) -> list[PodDetails]:
        """For one page of `pods`. Lists page through ids only, so that the database can sort within an index."""
        texts = dict(PodRow.objects.filter(pk__in=ids).values_list("pk", "record"))
        pods = [PODS.decode(texts[pk]) for pk in ids if pk in texts]
        sums = PodRequestSum.objects.filter(cluster=self.cluster, namespace__in={pod.namespace for pod in pods})
        quotas = {row[:2]: row[2] for row in sums.values_list("namespace", "quota_label", "quota")}
        page = [PodDetails(pod, quotas.get(demand_key(pod), ""), request_of(pod, self.cluster.config)) for pod in pods]
        pending = {details.pod.key: details for details in page if is_pending(details.pod)}
        workloads = self.pending_workloads().filter(
            namespace__in={details.pod.namespace for details in pending.values()},
            name__in={workload_name(details.pod) for details in pending.values()},
        )
        for workload in workloads:
            workload.cluster = self.cluster
            for pod_set in workload.pod_sets:
                for name in pod_set.pods:
                    if details := pending.get(f"{workload.namespace}/{name}"):
                        details.workload, details.admission = workload, self.redact_admission(pod_set.admission)
                        details.budget = self.redact_budget(pod_set.budget)
        return page

    def evictions(self) -> QuerySet[Eviction]:
        """Those of the quotas that were in the user's subtrees at the time. Show them through `eviction_details`."""
        return Eviction.objects.filter(self.access.within(Role.VIEWER, self.cluster, "scope"), cluster=self.cluster)

    # Who is owed what

    def _owed_rows(self) -> QuerySet[OwedQuota]:
        return OwedQuota.objects.filter(cluster=self.cluster, ended=None).order_by("since", "quota")

    def all_owed(self, names: Iterable[str] | None = None) -> list[OwedDetails]:
        """The longest wait comes first. `names` narrows it to a few quotas."""
        rows = self._owed_rows().filter(self._in_visible_quotas())
        return [owed.details(row, self.sees) for row in (rows if names is None else rows.filter(quota__in=names))]

    def owed(self, name: str) -> OwedDetails | None:
        return next(iter(self.all_owed([name])), None)

    def held_shares(self, quota: Quota) -> list[HeldShare]:
        """What the quota holds that others are owed."""
        return owed.held_shares(quota.name, self._owed_rows().filter(holders__contains=f"/{quota.name}/"), self.sees)

    # Answers that the engine computes on request

    def check_new(self, manifest: Mapping[str, Any], replicas: int | None = None) -> QuotaCheck:
        """Whether a workload that does not exist yet would start. `replicas` overrides the manifest."""
        [planned] = self.plan_workloads([manifest], (), self._state)
        return self._check_planned([planned if replicas is None else planned.with_replicas(replicas)])[0]

    def check_together(
        self,
        manifests: Iterable[Mapping[str, Any]],
        pod_groups: Iterable[PodGroup] = (),
        priority_classes: Iterable[PriorityClass] = (),
    ) -> list[QuotaCheck]:
        """The same for workloads that are created together, with these other objects, and so share the room."""
        return self._check_planned(self.plan_workloads(manifests, priority_classes, self._state), pod_groups)

    def plan_workloads(
        self, manifests: Iterable[Mapping[str, Any]], priority_classes: Iterable[PriorityClass], state: SchedulerState
    ) -> list[PlannedWorkload]:
        """The pods that the manifests create under the quotas of `state`. They must all be the user's to check."""
        inputs = replace(self._snapshot.admission_inputs, state=state)
        if inputs.priority_classes is not None:
            created = {priority_class.name: priority_class for priority_class in priority_classes}
            inputs = replace(inputs, priority_classes={**inputs.priority_classes, **created})
        workloads = [self._read_workload(manifest, inputs) for manifest in manifests]
        for planned in workloads:
            self._require_checkable(planned, state)
        return workloads

    def _read_workload(self, manifest: Mapping[str, Any], inputs: AdmissionInputs) -> PlannedWorkload:
        planned = read_workload(manifest, inputs)
        if COLOCATION_PROFILES.name in self._snapshot.forbidden:
            return replace(planned, unchecked=[*planned.unchecked, "ClusterColocationProfiles"])
        return planned

    def _check_planned(self, workloads: list[PlannedWorkload], pod_groups: Iterable[PodGroup] = ()) -> list[QuotaCheck]:
        inputs = self.start_inputs()
        inputs = replace(inputs, pod_groups={**inputs.pod_groups, **{group.key: group for group in pod_groups}})
        ahead: list[AnyWorkload] = [*snapshot.starting_workloads(self.cluster), *workloads]
        return [self._with_budget(planned, self._answer(inputs, planned, ahead)) for planned in workloads]

    def _require_checkable(self, planned: PlannedWorkload, state: SchedulerState) -> None:
        if not all(self.sees(state.tree.quota_of(pod_set.pod)) for pod_set in planned.pod_sets):
            raise PermissionDenied(
                "It would not be charged to any quota that you have a role on. Check its namespace and quota label."
            )
        if not self.whole and any(pod_set.per_node for pod_set in planned.pod_sets):
            raise PermissionDenied("Checking a DaemonSet needs a role on the whole cluster, because it counts nodes.")

    def _sees_pods(self, key: DemandKey) -> bool:
        return self.sees(self._state.tree.place(key).quota)

    def _with_budget(self, planned: PlannedWorkload, found: WorkloadAnswer) -> QuotaCheck:
        decorated = self._snapshot.decorated
        budget = check_budget(decorated, snapshot.decorators(), planned, found.start) if decorated else None
        return QuotaCheck(found, self.redact_budget(budget), planned)

    def check_pending(self, workload_id: int) -> tuple[PendingWorkload, QuotaCheck]:
        """Why a workload is pending. This does not use the row's `start`, which can be a pass behind a saved fix."""
        if row := self.pending_workloads().filter(pk=workload_id).first():
            key = row.namespace, row.quota_label
            workload = next(iter(snapshot.pending_workloads(self.cluster, [(*key, row.name)])), None)
            # The row can be a moment behind the mirror, so its pods may be gone or in another quota by now.
            if workload and self._sees_pods(key):
                found = self._answer(self.start_inputs(), workload, snapshot.starting_workloads(self.cluster))
                return row, QuotaCheck(found, self.redact_budget(row.budget))
        raise Http404("There is no such pending workload.")

    def start_inputs(self) -> StartInputs:
        snapshot.require_known_starts(self.cluster)
        return replace(self._snapshot.start_inputs, hides_nodes=not self.whole)

    def _answer(self, inputs: StartInputs, workload: AnyWorkload, ahead: Sequence[AnyWorkload]) -> WorkloadAnswer:
        if self.whole:
            return answer(inputs, workload, ahead)
        full = answer(inputs, workload, ahead, visible=self._visible)
        start = self.redact_start(full.start)
        in_namespace = (demand.key for demand in self._state.demand if demand.namespace == workload.namespace)
        if not all(map(self._sees_pods, in_namespace)):
            # Otherwise the user could try names, to learn which workloads another team has in the namespace.
            start = replace(start, notes=[note for note in start.notes if note.code != "replaces_pods"])
        return WorkloadAnswer(start, redact.explanation(full.explanation, self._state, self._visible), full.advice)

    def derivation(self, quota: Quota) -> dict[str, list[RuntimeShare]]:
        """For each resource, how the quota's runtime follows from those of its ancestors."""
        full = snapshot.derivation(self.cluster, quota)
        if self.whole:
            return full
        return {resource: redact.derivation(shares, self._visible) for resource, shares in full.items()}

    def revoked_pods(self, quota: Quota) -> list[Pod]:
        """The pods of the quota that the scheduler would evict to bring it back within its runtime."""
        keys = list(self.pod_request_sums().filter(quota=quota.name).values_list("namespace", "quota_label"))
        if not keys:
            return []
        pods = snapshot.pods_of(self.cluster, keys, "assigned")
        return revoking.victims(self._state, pods, time.time()).get(quota.name, [])

    def gpu_totals(self) -> ClusterAccount | None:
        """The cards of the cluster, or of the user's subtrees. None until they have been counted."""
        stored: ClusterAccount | None = (
            ClusterTotals.objects.filter(cluster=self.cluster).values_list("gpus", flat=True).first()
        )
        if self.whole or stored is None:
            return stored
        granted = self.quotas().filter(name__in=self.granted_roots).only("path", "gpus")
        return ClusterAccount(
            total_account(quota.gpus for quota in granted if not any(map(self.sees, quota.ancestors)))
        )

    def decorator_problems(self) -> list[Problem]:
        """They can name any object, so only a user who sees the whole cluster gets them."""
        stored = ClusterTotals.objects.filter(cluster=self.cluster).values_list("decorator_problems", flat=True)
        return (stored.first() or []) if self.whole else []

    # Redaction

    def redact(self, found: Iterable[Problem]) -> list[Problem]:
        return list(found) if self.whole else problems.redact(found, self.sees, redact.WITHHELD)

    def redact_admission(self, admission: PodAdmission) -> PodAdmission:
        return admission if self.whole else redact.admission(admission, self._visible)

    def redact_budget(self, budget: PodAdmission | None) -> PodAdmission | None:
        """The mere presence of this check would tell that some hidden quota has a budget, so it needs a reason."""
        if budget and (self._sees_budgets or any(shortfall.check == "budget" for shortfall in budget.shortfalls)):
            return self.redact_admission(budget)
        return None

    @cached_property
    def _sees_budgets(self) -> bool:
        return self.whole or snapshot.decorators().requested or self.quotas().exclude(budgets=[]).exists()

    def redact_start(self, start: Start) -> Start:
        return self.redact_starts([start])[0]

    def redact_starts(self, starts: Sequence[Start]) -> list[Start]:
        """For the rows of a list, since this looks up all their victims together."""
        if self.whole:
            return list(starts)
        victims = {key for start in starts for key in start.victims}
        own = {
            key for batch in batches(victims) for key in self.pods().filter(key__in=batch).values_list("key", flat=True)
        }
        return [redact.start(start, self._visible, own) for start in starts]

    def outside_text(self, text: str) -> str:
        """Withholds text that koordui did not write, such as the scheduler's message, since it can name any quota."""
        return text if self.whole or not text else "Reading this message needs a role on the whole cluster."
