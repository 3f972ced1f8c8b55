"""The answers for pending pods, alone and as workloads, and for applied workloads that do not exist yet."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from koordui.cli.evaluate.objects import ObjectStore
from koordui.core.manifests import Manifest
from koordui.core.nodes import Node
from koordui.core.pods import POD, Pod
from koordui.core.problems import Invalid, Problem
from quotas.engine.admission import PodAdmission, admit
from quotas.engine.admission_inputs import AdmissionInputs
from quotas.engine.decorators import Decorators
from quotas.engine.demand import is_pending
from quotas.engine.owed import Owed, owed_quotas
from quotas.engine.start.answer import WorkloadAnswer, answer, check_budget
from quotas.engine.start.queue import AnyWorkload
from quotas.engine.start.scheduler import start_all
from quotas.engine.status import SchedulerState
from quotas.engine.workload_manifests import read_workload
from quotas.engine.workloads import PlannedWorkload, Workload, group_pods

MAX_SEARCHES = 20
"""How many waiting workloads get advice without ``--explain``. The search for it is slow."""


@dataclass
class CheckedWorkload:
    """Pods that are checked together: a gang, the pods of one owner, or those of an applied workload."""

    name: str
    workload: AnyWorkload
    answer: WorkloadAnswer
    explained: bool = False
    """Whether ``--explain`` names one of the pods."""
    budget: PodAdmission | None = None

    @property
    def pods(self) -> list[Pod]:
        """Its pods that exist."""
        return self.workload.pods if isinstance(self.workload, Workload) else []

    def warnings(self) -> Iterator[Problem]:
        """What a script that reads only `admitted` and the warnings would otherwise miss."""
        start = self.answer.start
        pod_sets = self.workload.pod_sets if isinstance(self.workload, PlannedWorkload) else []
        for problem in (*start.notes, *filter(None, (pods.refusal for pods in pod_sets))):
            yield replace(problem, object=self.name, mentions=())
        for blocker in start.blockers:
            if blocker.code == "gang":
                yield Problem("gang_minimum", self.name, "", blocker.message)
            elif any(holder.outlook != "revoked" for claim in blocker.claims for holder in claim.holders):
                yield Problem("held_by_borrower", self.name, "", blocker.message)


@dataclass
class PendingPods:
    pods: list[tuple[Pod, PodAdmission]]
    existing: list[CheckedWorkload]
    applied: list[CheckedWorkload]
    budgets: dict[str, PodAdmission] = field(default_factory=dict)
    """For each pod, the result of the quota check on the decorated objects."""
    owed: dict[str, Owed] = field(default_factory=dict)
    """By quota, what its existing pods are owed."""

    def check_budgets(self, chain: Decorators, state: SchedulerState) -> None:
        """Repeats the quota check on the decorated objects. `state` is the one that `chain` computed."""
        self.budgets = {pod.key: admit(state, chain.pod(pod)) for pod, _ in self.pods}
        for checked in (*self.existing, *self.applied):
            checked.budget = check_budget(state, chain, checked.workload, checked.answer.start)


def check_pending_pods(
    objects: ObjectStore,
    state: SchedulerState,
    nodes: list[Node],
    now: float,
    manifests: list[Manifest],
    explained: Sequence[str],
    created: Collection[str] = (),
) -> PendingPods:
    """`explained` names quotas and pending pods. Those pods' workloads always get advice. Raises Invalid.

    `created` has the keys of the pods that the change creates.
    """
    pending = sorted(filter(is_pending, objects.all(POD)), key=lambda pod: pod.key)
    if unknown := set(explained) - state.statuses.keys() - {pod.key for pod in pending}:
        message = "--explain: {} is neither a quota nor the NAMESPACE/NAME of a pending pod."
        raise Invalid(Problem("not_found", name, "", message.format(name)) for name in sorted(unknown))
    if not pending and not manifests:
        return PendingPods([], [], [])
    inputs, admission = objects.start_inputs(state, nodes, now), objects.admission_inputs(state)
    if inputs.enforcement:
        pending = [inputs.as_created(pod) if pod.key in created else pod for pod in pending]
        inputs = inputs.with_pending(tuple(pending))
    workloads: list[AnyWorkload] = [
        *group_pods(pending),
        *(read_planned(manifest, admission) for manifest in manifests),
    ]
    starts = list(zip(workloads, start_all(inputs, workloads), strict=True))
    ahead = [workload for workload, start in starts if start.pods or isinstance(workload, PlannedWorkload)]
    result, searches = PendingPods([(pod, admit(state, pod)) for pod in pending], [], []), 0
    result.owed = owed_quotas(inputs, ((one, start) for one, start in starts if isinstance(one, Workload)))
    for workload, start in starts:
        if isinstance(workload, PlannedWorkload):
            name = f"{workload.namespace}/{workload.kind}/{workload.name}"
            result.applied.append(CheckedWorkload(name, workload, answer(inputs, workload, ahead, start=start)))
            continue
        named = any(pod.key in explained for pod in workload.pods)
        found = answer(inputs, workload, ahead, start=start, search=named or searches < MAX_SEARCHES)
        searches += bool(start.waiting)
        if all(pod.key in created for pod in workload.pods):  # The scheduler has yet to see them.
            found = replace(found, advice=[advice for advice in found.advice if advice.code != "retry"])
        result.existing.append(CheckedWorkload(f"{workload.namespace}/{workload.name}", workload, found, named))
    return result


def read_planned(manifest: Manifest, admission: AdmissionInputs) -> PlannedWorkload:
    try:
        return read_workload(manifest.content(), admission)
    except Invalid as error:
        raise manifest.invalid(ValueError(error)) from None
