"""Verdicts on the pods that wait, alone and in their groups, and on workloads that do not exist yet."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.manifests import Manifest
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem
from quotas.engine import decorators
from quotas.engine.admission import PodAdmission, admit, admit_new
from quotas.engine.demand import is_pending, sum_demand
from quotas.engine.explanations import Explanation, explain, explain_new
from quotas.engine.records import Quota
from quotas.engine.status import SchedulerState, compute
from quotas.engine.workloads import group_pods, pod_from_manifest

MAX_SEARCHES = 20
"""Refused groups that get a suggestion unasked. The search is the slow part of an explanation."""


@dataclass
class CheckedWorkload:
    """Pods judged together: a gang, those of one owner, or the replicas of an applied workload."""

    name: str
    pods: list[Pod]
    explanation: Explanation
    asked: bool = False
    budget: PodAdmission | None = None
    manifest: Manifest | None = None
    """Of an applied workload. None for pods that exist."""


@dataclass
class PendingPods:
    pods: list[tuple[Pod, PodAdmission]]
    groups: list[CheckedWorkload]
    workloads: list[CheckedWorkload]
    budgets: dict[str, PodAdmission] = field(default_factory=dict)
    """By pod, the verdict on the decorated objects."""

    def check_budgets(
        self,
        names: Sequence[str],
        quotas: list[Quota],
        pods: list[Pod],
        nodes: list[Node],
        setup: KoordinatorConfig,
        now: float,
    ) -> list[Problem]:
        """Adds the second verdict, if there are decorators, and returns their failures."""
        chain = decorators.load(names)
        if chain:
            state = chain.compute(quotas, pods, nodes, setup, now)
            self.budgets = {pod.key: admit(state, chain.pod(pod)) for pod, _ in self.pods}
            for group in self.groups:
                group.budget = explain(state, list(map(chain.pod, group.pods)), search=False).admission
            for group in self.workloads:
                group.budget = admit_new(state, chain.pod(group.pods[0]), group.explanation.pods)
        return chain.problems


def check_pending_pods(
    state: SchedulerState, pods: list[Pod], now: float, manifests: list[Manifest], asked: Sequence[str]
) -> PendingPods:
    """`asked` may name quotas and pending pods. The groups of those always get a suggestion. Raises Invalid."""
    pending = sorted(filter(is_pending, pods), key=lambda pod: pod.key)
    if unknown := set(asked) - state.statuses.keys() - {pod.key for pod in pending}:
        message = "--explain: {} is neither a quota nor the NAMESPACE/NAME of a pending pod."
        raise Invalid(Problem("not_found", name, "", message.format(name)) for name in sorted(unknown))
    groups, searches = [], 0
    for workload in group_pods(pending):
        named = any(pod.key in asked for pod in workload.pods)
        explanation = explain(state, workload.pods, search=named or searches < MAX_SEARCHES)
        searches += not explanation.admission.admitted
        groups.append(CheckedWorkload(f"{workload.namespace}/{workload.name}", workload.pods, explanation, named))
    workloads = [_workload(state, pods, now, manifest) for manifest in manifests]
    return PendingPods([(pod, admit(state, pod)) for pod in pending], groups, workloads)


def _workload(state: SchedulerState, pods: list[Pod], now: float, manifest: Manifest) -> CheckedWorkload:
    try:
        pod, replicas = pod_from_manifest(manifest.content())
    except Invalid as error:
        raise manifest.invalid(ValueError(error)) from None
    # An applied workload replaces the pods it has. Those of a Deployment belong to a ReplicaSet named after it.
    name = re.escape(manifest.name)
    owner = re.compile(f"ReplicaSet/{name}-[a-z0-9]+" if manifest.kind == "Deployment" else f"{manifest.kind}/{name}")
    others = [other for other in pods if other.namespace != pod.namespace or not owner.fullmatch(other.owner)]
    if len(others) < len(pods):
        state = compute(state.tree.quotas.values(), sum_demand(others, state.setup, now), state.total, state.setup)
    title = f"{pod.namespace}/{manifest.kind}/{manifest.name}"
    return CheckedWorkload(title, [pod], explain_new(state, pod, replicas), manifest=manifest)
