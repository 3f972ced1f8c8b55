"""Pods as people think of them: a gang, the pods of one owner, or those that a manifest would create."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.resources import Resources, add_to
from koordui.core.units import humanize
from quotas.engine.gangs import gang_name


class Workload(Struct, frozen=True):
    """Pods that are scheduled together. They share a namespace and a quota label."""

    namespace: str
    name: str
    """``Gang/name``, the owner's ``Kind/name``, or ``Pod/name``."""
    pods: list[Pod]


def workload_name(pod: Pod) -> str:
    gang = gang_name(pod)
    return f"Gang/{gang}" if gang else pod.owner or f"Pod/{pod.name}"


def group_pods(pods: Iterable[Pod]) -> list[Workload]:
    """Groups pods by gang or else by owner, sorted by name. A workload is listed once for each of its quota labels."""
    by_name = sorted(pods, key=lambda pod: pod.name)
    groups = grouped(((pod.namespace, workload_name(pod), pod.quota_label), pod) for pod in by_name)
    return [Workload(namespace, name, members) for (namespace, name, _), members in sorted(groups.items())]


class QuotaAdmission(Struct, frozen=True):
    """Under ``EnableQuotaAdmission``, the webhook denies a pod that would take its quota's request over a limit."""

    quota: str
    request: Resources
    """What one pod requests of the resources that are checked."""
    limit: Resources
    requested: Resources
    """What the quota's existing pods request."""


class PodSet(Struct, frozen=True):
    """Equal pods that do not exist yet."""

    name: str
    """The role, such as ``Worker``. It is empty if the workload has only one."""
    pod: Pod
    """As the API server would store it."""
    count: int
    refusal: Problem | None = None
    """Why the API server or a webhook denies these pods."""
    per_node: bool = False
    """Whether there is one pod for each eligible node, as for a DaemonSet. Then `count` means nothing."""
    manifest: dict[str, Any] = {}
    """The manifest of `pod`, without its owner."""
    admission: QuotaAdmission | None = None
    after_earlier: bool = False
    """Whether this set and the later ones are created only once all the earlier pods run, as Spark's executors are."""


class PlannedWorkload(Struct, frozen=True):
    """The pods that a manifest would create. See `read_workload`."""

    kind: str
    namespace: str
    name: str
    pod_sets: list[PodSet]
    """In the order in which they are created. There is at least one."""
    notes: list[Problem] = []
    unchecked: list[str] = []
    owners: str = ""
    """A regular expression for the `Pod.owner` of its pods. It is empty if the manifest has no name."""
    workers: int = 0
    """The position, among its templates, of the role that `with_replicas` scales."""

    def owns(self, pod: Pod) -> bool:
        """Whether this existing pod belongs to the workload, which therefore replaces it."""
        if pod.namespace != self.namespace or not self.name:
            return False
        return pod.name == self.name if self.kind == "Pod" else bool(pod.owner and re.fullmatch(self.owners, pod.owner))

    def with_replicas(self, count: int) -> "PlannedWorkload":
        """The workload with this many workers. Its other roles, such as a driver, keep their pods."""
        pod_sets = _without_quota_admission(self.pod_sets)
        pod_sets[self.workers] = replace(pod_sets[self.workers], count=count)
        return replace(self, pod_sets=with_quota_admission(pod_sets))


def with_quota_admission(pod_sets: Iterable[PodSet]) -> list[PodSet]:
    """Moves the pods that the webhook's quota admission denies into a set of their own, after those it accepts."""
    result: list[PodSet] = []
    requested: dict[str, Resources] = {}
    for pods in pod_sets:
        if not (admission := pods.admission) or not admission.request:
            result.append(pods)
            continue
        so_far = requested.setdefault(admission.quota, dict(admission.requested))
        room, resource = min(
            (max(admission.limit[name] - so_far.get(name, 0), 0) // amount, name)
            for name, amount in admission.request.items()
        )
        accepted = min(room, pods.count)
        add_to(so_far, {name: amount * accepted for name, amount in admission.request.items()})
        if accepted or not pods.count:
            result.append(replace(pods, count=accepted))
        if accepted < pods.count:
            result.append(replace(pods, count=pods.count - accepted, refusal=_over_admission(admission, resource)))
    return result


def _over_admission(admission: QuotaAdmission, resource: str) -> Problem:
    message = (
        f"Koordinator's pod webhook denies each pod that would take the {resource} request of {admission.quota} above "
        f"{humanize(admission.limit[resource], resource)}, because EnableQuotaAdmission is on. Ask for less, or raise "
        "the quota's admission limit, which is its max unless it sets one."
    )
    return Problem("quota_admission", "", "resources.requests", message, (admission.quota,))


def _without_quota_admission(pod_sets: Iterable[PodSet]) -> list[PodSet]:
    result: list[PodSet] = []
    for pods in pod_sets:
        accepted = result.pop().count if pods.admission and result and result[-1].pod is pods.pod else 0
        result.append(replace(pods, count=accepted + pods.count, refusal=None) if pods.admission else pods)
    return result
