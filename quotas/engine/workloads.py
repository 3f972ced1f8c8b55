"""Pods as people think of them: a gang, the pods of one owner, or a workload's manifest."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from koordui.core.grouping import grouped
from koordui.core.kinds import ApiStruct
from koordui.core.pods import POD, Pod
from koordui.core.problems import Invalid, Problem

WORKLOAD_VERSIONS = {
    **dict.fromkeys(("Job", "CronJob"), "batch/v1"),
    **dict.fromkeys(("Deployment", "StatefulSet", "ReplicaSet"), "apps/v1"),
}
WORKLOAD_KINDS = ("Pod", *WORKLOAD_VERSIONS)
_GANG_LABELS = ("pod-group.scheduling.sigs.k8s.io", "pod-group.scheduling.sigs.k8s.io/name")
_GANG_ANNOTATION = "gang.scheduling.koordinator.sh/name"


class Workload(Struct, frozen=True):
    """Pods that are scheduled together. They share a namespace and a quota label."""

    namespace: str
    name: str
    """``Gang/name``, the owner's ``Kind/name``, or ``Pod/name``."""
    pods: list[Pod]


def workload_name(pod: Pod) -> str:
    gang = next(filter(None, map(pod.labels.get, _GANG_LABELS)), "") or pod.annotations.get(_GANG_ANNOTATION)
    return f"Gang/{gang}" if gang else pod.owner or f"Pod/{pod.name}"


def group_pods(pods: Iterable[Pod]) -> list[Workload]:
    """Groups pods by gang or else by owner, sorted by name. A workload is listed once for each of its quota labels."""
    by_name = sorted(pods, key=lambda pod: pod.name)
    groups = grouped(((pod.namespace, workload_name(pod), pod.quota_label), pod) for pod in by_name)
    return [Workload(namespace, name, members) for (namespace, name, _), members in sorted(groups.items())]


class _PodTemplate(ApiStruct):
    metadata: dict[str, Any] | None = None
    spec: dict[str, Any] | None = None


class _WorkloadSpec(ApiStruct):
    replicas: int | None = None
    parallelism: int | None = None
    completions: int | None = None
    template: _PodTemplate = field(default_factory=_PodTemplate)
    job_template: "_Workload | None" = None


class _Workload(ApiStruct):
    metadata: dict[str, Any] | None = None
    spec: _WorkloadSpec = field(default_factory=_WorkloadSpec)


def pod_from_manifest(manifest: Mapping[str, Any]) -> tuple[Pod, int]:
    """The pending pod that a workload's manifest would create, and how many of them at once. Raises Invalid."""
    kind = manifest.get("kind") or "Pod"
    if kind not in WORKLOAD_KINDS:
        kinds = f"{', '.join(WORKLOAD_KINDS[:-1])} or {WORKLOAD_KINDS[-1]}"
        raise _invalid("kind", f"Expected a {kinds}, but the kind is {kind!r}.")
    try:
        template, replicas = (msgspec.convert(manifest, _PodTemplate), 1) if kind == "Pod" else _unwrap(manifest)
        spec = {key: value for key, value in (template.spec or {}).items() if key != "nodeName"}
        metadata = {key: value for key, value in (template.metadata or {}).items() if key != "deletionTimestamp"}
        pod = POD.read(_without_nulls({"metadata": metadata, "spec": spec}))
    except ValueError as error:
        raise _invalid("", f"The {kind} cannot be read: {error}") from None
    if not spec.get("containers"):
        raise _invalid("spec", f"The {kind} has no containers.")
    if replicas < 0:
        raise _invalid("spec", f"The {kind} asks for a negative number of pods.")
    return pod, replicas


def _unwrap(manifest: Mapping[str, Any]) -> tuple[_PodTemplate, int]:
    controller = msgspec.convert(manifest, _Workload, strict=False)
    spec = controller.spec.job_template.spec if controller.spec.job_template else controller.spec
    replicas = next((count for count in (spec.replicas, spec.parallelism) if count is not None), 1)
    if spec.completions is not None:
        replicas = min(replicas, spec.completions)
    identity = {key: (controller.metadata or {}).get(key) for key in ("name", "namespace")}
    return _PodTemplate((spec.template.metadata or {}) | identity, spec.template.spec), replicas


def _without_nulls(value: Any) -> Any:
    """Charts often leave a key such as ``resources:`` empty, which the API server reads as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _invalid(path: str, message: str) -> Invalid:
    return Invalid([Problem("invalid_workload", "", path, message)])
