"""Reads a workload's manifest into the pods that the API server would store for it."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import field
from msgspec.structs import replace

from koordui.core.gojson import join_path
from koordui.core.kinds import ApiStruct
from koordui.core.pods import POD, QUOTA_LABEL
from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import QuantityError, parse_quantity
from koordui.core.selectors import is_dns_label, is_dns_subdomain
from quotas.engine.admission_inputs import AdmissionInputs
from quotas.engine.controllers import jobset, kubeflow, kubernetes, ray, spark, volcano
from quotas.engine.controllers.templates import (
    MAX_TEMPLATES,
    ControllerOutput,
    ManifestError,
    ReplicaGroup,
    TemplateMetadata,
    WorkloadManifest,
    convert,
)
from quotas.engine.misplaced_fields import fields_outside_pod, misplaced_fields
from quotas.engine.pod_creation import create_pod, quota_admission
from quotas.engine.pod_webhook import EditablePod, NewPod
from quotas.engine.workloads import PlannedWorkload, PodSet, with_quota_admission

MAX_PODS = 1_000_000
_MAX_DEPTH = 64
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")


class _WorkloadKind(NamedTuple):
    name: str
    api_versions: tuple[str, ...]
    read: Callable[[WorkloadManifest], ControllerOutput]
    own_fields: tuple[str, ...] = ()
    """The names of a pod's scheduling fields that the kind also has outside its pod templates."""

    def is_in_group_of(self, api_version: str) -> bool:
        return not api_version or api_version.rpartition("/")[0] == self.api_versions[0].rpartition("/")[0]


_KINDS = (
    _WorkloadKind("Pod", ("v1",), kubernetes.read_pod),
    _WorkloadKind("Job", ("batch/v1",), kubernetes.read_job),
    _WorkloadKind("CronJob", ("batch/v1", "batch/v1beta1"), kubernetes.read_cron_job),
    _WorkloadKind("Deployment", ("apps/v1",), kubernetes.read_deployment),
    _WorkloadKind("ReplicaSet", ("apps/v1",), kubernetes.read_replica_set),
    _WorkloadKind("StatefulSet", ("apps/v1",), kubernetes.read_stateful_set),
    _WorkloadKind("DaemonSet", ("apps/v1",), kubernetes.read_daemon_set),
    _WorkloadKind("PyTorchJob", ("kubeflow.org/v1",), kubeflow.read_pytorch_job),
    _WorkloadKind("TFJob", ("kubeflow.org/v1",), kubeflow.read_tf_job),
    _WorkloadKind("MPIJob", ("kubeflow.org/v2beta1", "kubeflow.org/v1"), kubeflow.read_mpi_job),
    _WorkloadKind("RayJob", ("ray.io/v1", "ray.io/v1alpha1"), ray.read_ray_job, ("resources",)),
    _WorkloadKind("RayCluster", ("ray.io/v1", "ray.io/v1alpha1"), ray.read_ray_cluster, ("resources",)),
    _WorkloadKind("JobSet", ("jobset.x-k8s.io/v1alpha2",), jobset.read_job_set),
    _WorkloadKind(
        "SparkApplication",
        ("sparkoperator.k8s.io/v1beta2",),
        spark.read_spark_application,
        ("affinity", "initContainers", "nodeSelector", "priorityClassName", "schedulerName", "tolerations"),
    ),
    _WorkloadKind(
        "Job", ("batch.volcano.sh/v1alpha1",), volcano.read_volcano_job, ("priorityClassName", "schedulerName")
    ),
)
WORKLOAD_KINDS = tuple(dict.fromkeys(kind.name for kind in _KINDS))
"""Volcano's Job has the same name as Kubernetes' own."""


class _WorkloadMetadata(TemplateMetadata):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""


class _WorkloadHeader(ApiStruct):
    api_version: str = ""
    kind: str = ""
    metadata: _WorkloadMetadata = field(default_factory=_WorkloadMetadata)
    spec: dict[str, Any] = {}


def is_workload_kind(api_version: str, kind: str) -> bool:
    """Whether `read_workload` knows this kind of this API group. A missing ``apiVersion`` matches any group."""
    return _find_kind(api_version, kind) is not None


def served_versions(api_version: str, kind: str) -> tuple[str, ...]:
    """The API versions in which koordui reads this kind, the current one first. Empty if it is not a workload.

    If several API groups have the kind, `api_version` chooses between them.
    """
    found = _find_kind(api_version, kind) or _find_kind("", kind)
    return found.api_versions if found else ()


def read_workload(manifest: Mapping[str, Any], inputs: AdmissionInputs) -> PlannedWorkload:
    """A manifest without a kind is a Pod. Raises Invalid."""
    subject = "manifest"
    try:
        manifest = _tidied(dict(manifest), 1)
        header = convert(manifest, _WorkloadHeader, "")
        kind = _supported_kind(header.api_version, header.kind or "Pod")
        subject, meta = kind.name, header.metadata
        name = meta.name or f"{meta.generate_name[:58]}xxxxx"
        workload = WorkloadManifest(header.api_version, kind.name, meta.namespace or "default", name, meta, header.spec)
        _check_names(workload)
        output = kind.read(workload)
        for group in output.groups[:MAX_TEMPLATES]:
            output.notes += fields_outside_pod(manifest, group.path, kind.own_fields)
        planned = _plan(workload, output, inputs)
        return planned if meta.name else replace(planned, name=meta.generate_name, owners="")
    except ManifestError as error:
        place = f" at {error.path}" if error.path else ""
        message = f"The {subject} cannot be checked{place}. {error}"
        raise Invalid([Problem("invalid_workload", "", error.path, message)]) from None


def _find_kind(api_version: str, name: str) -> _WorkloadKind | None:
    return next((kind for kind in _KINDS if kind.name == name and kind.is_in_group_of(api_version)), None)


def _supported_kind(api_version: str, name: str) -> _WorkloadKind:
    if (kind := _find_kind(api_version, name)) and api_version in ("", *kind.api_versions):
        return kind
    if versions := [version for known in _KINDS if known.name == name for version in known.api_versions]:
        message = f"koordui reads a {name} of {' or '.join(versions)}, but this one is of {api_version[:100]!r}."
        raise ManifestError("apiVersion", message)
    kinds = f"{', '.join(WORKLOAD_KINDS[:-1])} or {WORKLOAD_KINDS[-1]}"
    raise ManifestError("kind", f"Expected a {kinds}, but the kind is {name[:100]!r}.")


def _check_names(workload: WorkloadManifest) -> None:
    for key, text, is_valid in (
        ("name", workload.name, is_dns_subdomain),
        ("namespace", workload.namespace, is_dns_label),
    ):
        if not is_valid(text):
            message = f"{text[:100]!r} is not a valid {key}. Use lower-case letters, digits and dashes."
            raise ManifestError(f"metadata.{key}", message)


def _tidied(value: Any, depth: int) -> Any:
    """A copy without nulls. Charts often leave a key such as ``resources:`` empty, which counts as absent."""
    if depth > _MAX_DEPTH:
        raise ManifestError("", "It is nested too deeply.")
    if isinstance(value, str) and _LONE_SURROGATE.search(value):
        raise ManifestError("", "It has text that is not valid Unicode.")
    if isinstance(value, dict):
        return {_tidied(key, depth): _tidied(item, depth + 1) for key, item in value.items() if item is not None}
    return [_tidied(item, depth + 1) for item in value if item is not None] if isinstance(value, list) else value


def _plan(workload: WorkloadManifest, output: ControllerOutput, inputs: AdmissionInputs) -> PlannedWorkload:
    groups = output.groups
    if len(groups) > MAX_TEMPLATES:
        raise ManifestError("spec", f"It has more than {MAX_TEMPLATES} pod templates, which is koordui's limit.")
    if sum(group.count for group in groups) > MAX_PODS:
        raise ManifestError("spec", f"It asks for more than {MAX_PODS:,} pods at once, which is koordui's limit.")
    pod_sets, notes, unchecked = [], list(output.notes), list(output.unchecked)
    for group in groups:
        new = _new_pod(workload, group)
        notes += misplaced_fields(new, join_path(group.path, "spec"))
        refusal = create_pod(new, inputs)
        if refusal and len(groups) > 1:
            refusal = replace(refusal, message=f"{group.name}: {refusal.message}")
        pod = replace(new.record(), owner=group.owner)
        admission = None if refusal else quota_admission(pod, inputs)
        if admission and group.per_node:
            admission = None
            new.unchecked.append("the webhook's quota admission")
        pod_sets.append(
            PodSet(group.name, pod, group.count, refusal, group.per_node, new.manifest, admission, group.after_earlier)
        )
        notes += new.notes
        unchecked += new.unchecked
    if any(note.code == "misplaced_field" for note in notes):
        unchecked.append("the fields that are misspelt or misplaced")
    notes += _label_on_owner(workload, pod_sets, inputs)
    notes += _unknown_quotas(pod_sets, inputs)
    unchecked += _queues(workload, output)
    if output.suspended:
        message = f"The {workload.kind} is suspended, so it creates no pods yet. The answer is for when it is resumed."
        notes.append(Problem("suspended", "", "spec", message))
    return PlannedWorkload(
        workload.kind,
        workload.namespace,
        workload.name,
        with_quota_admission(pod_sets),
        list(dict.fromkeys(notes)),
        list(dict.fromkeys(unchecked)),
        owners=output.owners,
        workers=max(range(len(groups)), key=lambda index: (not groups[index].single, groups[index].count, index)),
    )


def _new_pod(workload: WorkloadManifest, group: ReplicaGroup) -> NewPod:
    template, name = group.template, "-".join(filter(None, (workload.name, group.name.lower())))
    metadata = {"name": name, "namespace": workload.namespace}
    parts = {"labels": template.metadata.labels, "annotations": template.metadata.annotations}
    pod = NewPod(_tidied({"apiVersion": "v1", "kind": "Pod", "metadata": metadata | parts, "spec": template.spec}, 1))
    for shape in (POD.api_type, EditablePod):
        convert(pod.manifest, shape, group.path)
    path = join_path(group.path, "spec")
    if not pod.spec.get("containers"):
        raise ManifestError(path, "It has no containers.")
    for place, quantity in _quantities(pod):
        try:
            parse_quantity(quantity)
        except QuantityError as error:
            raise ManifestError(f"{path}.{place}", str(error)) from None
    return pod


def _quantities(pod: NewPod) -> Iterator[tuple[str, Any]]:
    """The path and the value of each quantity in the pod's spec."""
    yield from ((f"overhead.{name}", quantity) for name, quantity in pod.spec.get("overhead", {}).items())
    for path, holder in (("", pod.spec), *pod.containers()):
        for part in ("requests", "limits"):
            for name, quantity in holder.get("resources", {}).get(part, {}).items():
                yield join_path(path, f"resources.{part}.{name}"), quantity


def _label_on_owner(workload: WorkloadManifest, pod_sets: list[PodSet], inputs: AdmissionInputs) -> Iterator[Problem]:
    named = workload.metadata.labels.get(QUOTA_LABEL)
    if not named or workload.kind == "Pod":
        return
    keys = ((pods.pod.namespace, pods.pod.quota_label) for pods in pod_sets if pods.count)
    if any(named not in (key[1], inputs.state.tree.place(key).quota) for key in keys):
        message = (
            f"The {workload.kind} names the quota {named}, but its pods do not. The scheduler reads only a pod's own "
            f"label, so put {QUOTA_LABEL} in the labels of {'each' if len(pod_sets) > 1 else 'the'} pod template."
        )
        yield Problem("label_not_on_pods", "", "metadata.labels", message)


def _unknown_quotas(pod_sets: list[PodSet], inputs: AdmissionInputs) -> Iterator[Problem]:
    for pod in (pods.pod for pods in pod_sets if not pods.refusal):
        placement = inputs.state.tree.place((pod.namespace, pod.quota_label))
        if placement.rule == "unknown_label":
            outcome = f"are charged to {placement.quota}" if placement.quota else "are charged to no quota"
            message = f"The quota label names {pod.quota_label}, which does not exist, so the pods {outcome}."
            yield Problem("unknown_quota", "", "metadata.labels", message)


def _queues(workload: WorkloadManifest, output: ControllerOutput) -> Iterator[str]:
    """What holds the workload back before its pods reach a scheduler."""
    templates = (group.template.metadata for group in output.groups)
    if any("kueue.x-k8s.io/queue-name" in metadata.labels for metadata in (workload.metadata, *templates)):
        yield "Kueue's admission"
    elif workload.metadata.annotations.get("scheduling.x-k8s.io/suspend") == "true" or (
        output.suspended and QUOTA_LABEL in workload.metadata.labels
    ):
        yield "Koord-Queue's admission"
    elif output.suspended:
        yield f"when the {workload.kind} is resumed"
