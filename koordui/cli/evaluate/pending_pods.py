"""The quota check for pending pods, alone and as workloads, and for applied workloads that do not exist yet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from koordui.core.manifests import Manifest
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem
from quotas.engine.admission import PodAdmission, admit, admit_new
from quotas.engine.decorators import Decorators
from quotas.engine.demand import is_pending, sum_demand
from quotas.engine.explanations import Explanation, explain, explain_new
from quotas.engine.status import SchedulerState, compute
from quotas.engine.workloads import group_pods, pod_from_manifest

MAX_SEARCHES = 20
"""How many refused workloads get a suggestion without ``--explain``. The search for one is slow."""


@dataclass
class CheckedWorkload:
    """Pods that are checked together: a gang, the pods of one owner, or the replicas of an applied workload."""

    name: str
    pods: list[Pod]
    explanation: Explanation
    explained: bool = False
    """Whether ``--explain`` names one of the pods."""
    budget: PodAdmission | None = None
    manifest: Manifest | None = None
    """Only an applied workload has one."""


@dataclass
class PendingPods:
    pods: list[tuple[Pod, PodAdmission]]
    existing: list[CheckedWorkload]
    applied: list[CheckedWorkload]
    budgets: dict[str, PodAdmission] = field(default_factory=dict)
    """For each pod, the result of the quota check on the decorated objects."""

    def check_budgets(self, chain: Decorators, state: SchedulerState) -> None:
        """Repeats the quota check on the decorated objects. `state` is the one that `chain` computed."""
        self.budgets = {pod.key: admit(state, chain.pod(pod)) for pod, _ in self.pods}
        for workload in self.existing:
            workload.budget = admit(state, *map(chain.pod, workload.pods))
        for workload in self.applied:
            workload.budget = admit_new(state, chain.pod(workload.pods[0]), workload.explanation.pods)


def check_pending_pods(
    state: SchedulerState, pods: list[Pod], now: float, manifests: list[Manifest], explained: Sequence[str]
) -> PendingPods:
    """`explained` names quotas and pending pods. Those pods' workloads always get a suggestion. Raises Invalid."""
    pending = sorted(filter(is_pending, pods), key=lambda pod: pod.key)
    if unknown := set(explained) - state.statuses.keys() - {pod.key for pod in pending}:
        message = "--explain: {} is neither a quota nor the NAMESPACE/NAME of a pending pod."
        raise Invalid(Problem("not_found", name, "", message.format(name)) for name in sorted(unknown))
    existing, searches = [], 0
    for workload in group_pods(pending):
        named = any(pod.key in explained for pod in workload.pods)
        explanation = explain(state, workload.pods, search=named or searches < MAX_SEARCHES)
        searches += not explanation.admission.admitted
        existing.append(CheckedWorkload(f"{workload.namespace}/{workload.name}", workload.pods, explanation, named))
    applied = [_check_applied(state, pods, now, manifest) for manifest in manifests]
    return PendingPods([(pod, admit(state, pod)) for pod in pending], existing, applied)


def _check_applied(state: SchedulerState, pods: list[Pod], now: float, manifest: Manifest) -> CheckedWorkload:
    try:
        pod, replicas = pod_from_manifest(manifest.content())
    except Invalid as error:
        raise manifest.invalid(ValueError(error)) from None
    # An applied workload replaces its existing pods. Those of a Deployment belong to a ReplicaSet named after it.
    name = re.escape(manifest.name)
    owner = re.compile(f"ReplicaSet/{name}-[a-z0-9]+" if manifest.kind == "Deployment" else f"{manifest.kind}/{name}")
    others = [other for other in pods if other.namespace != pod.namespace or not owner.fullmatch(other.owner)]
    if len(others) < len(pods):
        state = compute(state.tree.quotas.values(), sum_demand(others, state.config, now), state.total, state.config)
    title = f"{pod.namespace}/{manifest.kind}/{manifest.name}"
    return CheckedWorkload(title, [pod], explain_new(state, pod, replicas), manifest=manifest)
