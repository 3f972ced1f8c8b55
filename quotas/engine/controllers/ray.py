"""KubeRay's RayCluster and RayJob."""

import re
from typing import Any, Literal

from msgspec import field
from msgspec.structs import replace

from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from quotas.engine.controllers.kubernetes import JobSpec
from quotas.engine.controllers.templates import (
    ControllerOutput,
    Count,
    ManifestError,
    PodTemplate,
    ReplicaGroup,
    WorkloadManifest,
    convert,
)

_AUTOSCALER_RESOURCES = {"limits": {"cpu": "500m", "memory": "512Mi"}}
_SUBMITTER = {
    "name": "ray-job-submitter",
    "resources": {"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
}
_RANDOM_SUFFIX = "[bcdfghjklmnpqrstvwxz2456789]{5}"


class _RayGroupSpec(ApiStruct):
    template: PodTemplate = field(default_factory=PodTemplate)
    labels: dict[str, str] = {}
    group_name: str = ""
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Count = 1
    suspend: bool = False

    @property
    def pods(self) -> int:
        replicas = self.min_replicas if self.replicas < self.min_replicas else min(self.replicas, self.max_replicas)
        return 0 if self.suspend else replicas * self.num_of_hosts


class _AutoscalerOptions(ApiStruct):
    resources: dict[str, Any] | None = None


class _RayClusterSpec(ApiStruct):
    head_group_spec: _RayGroupSpec = field(default_factory=_RayGroupSpec)
    worker_group_specs: list[_RayGroupSpec] = []
    enable_in_tree_autoscaling: bool = False
    autoscaler_options: _AutoscalerOptions = field(default_factory=_AutoscalerOptions)
    suspend: bool = False


class _RayJobSpec(ApiStruct):
    ray_cluster_spec: _RayClusterSpec | None = None
    cluster_selector: dict[str, str] = {}
    submission_mode: Literal["K8sJobMode", "HTTPMode", "InteractiveMode", "SidecarMode"] = "K8sJobMode"
    submitter_pod_template: PodTemplate | None = None
    suspend: bool = False


def read_ray_cluster(workload: WorkloadManifest) -> ControllerOutput:
    return _cluster_output(workload, workload.name, convert(workload.spec, _RayClusterSpec, "spec"), "spec")


def read_ray_job(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _RayJobSpec, "spec")
    if spec.cluster_selector:
        if spec.submission_mode != "K8sJobMode":
            raise ManifestError("spec.clusterSelector", "It runs on an existing RayCluster, and creates no pods.")
        output = ControllerOutput([], "", unchecked=["the RayCluster that it selects"])
    elif spec.ray_cluster_spec:
        output = _cluster_output(workload, f"{workload.name}-xxxxx", spec.ray_cluster_spec, "spec.rayClusterSpec")
    else:
        raise ManifestError("spec.rayClusterSpec", "It has neither a rayClusterSpec nor a clusterSelector.")
    if spec.submission_mode == "SidecarMode":
        head = output.groups[0]
        output.groups[0] = replace(head, template=head.template.with_item("containers", _SUBMITTER, head.path))
    elif spec.submission_mode == "K8sJobMode":
        job = JobSpec(spec.submitter_pod_template or PodTemplate(spec={"containers": [_SUBMITTER]}))
        template, path = job.template_for(workload.name, workload.hash), "spec.submitterPodTemplate"
        owner = f"Job/{workload.name}"
        output.groups.append(ReplicaGroup("submitter", template, 1, path, owner, single=True, after_earlier=True))
    name = re.escape(workload.name)
    owners = f"RayCluster/{name}(-raycluster)?-{_RANDOM_SUFFIX}|Job/{name}"
    return replace(output, owners=owners, suspended=spec.suspend or output.suspended)


def _cluster_output(workload: WorkloadManifest, cluster: str, spec: _RayClusterSpec, path: str) -> ControllerOutput:
    owner, head_path = f"RayCluster/{cluster}", f"{path}.headGroupSpec.template"
    head = _ray_template(spec.head_group_spec, cluster, "head", "headgroup", head_path)
    output = ControllerOutput([], re.escape(owner), spec.suspend)
    if spec.enable_in_tree_autoscaling:
        resources = spec.autoscaler_options.resources
        autoscaler = {"name": "autoscaler", "resources": _AUTOSCALER_RESOURCES if resources is None else resources}
        head = head.with_item("containers", autoscaler, head_path)
        message = "The answer is for the pods that the cluster starts with. Ray's autoscaler may add workers later."
        output.notes.append(Problem("elastic", "", f"{path}.enableInTreeAutoscaling", message))
    output.groups.append(ReplicaGroup("head", head, 1, head_path, owner, single=True))
    for index, group in enumerate(spec.worker_group_specs):
        name, group_path = group.group_name or "worker", f"{path}.workerGroupSpecs[{index}].template"
        template = _ray_template(group, cluster, "worker", name, group_path)
        output.groups.append(ReplicaGroup(name, template, group.pods, group_path, owner))
    if not workload.metadata.labels.keys().isdisjoint(("ray.io/scheduler-name", "ray.io/gang-scheduling-enabled")):
        output.unchecked.append("KubeRay's batch scheduler")
    return output


def _ray_template(group: _RayGroupSpec, cluster: str, node_type: str, name: str, path: str) -> PodTemplate:
    """A worker's init container is left out, because it asks for no more than the Ray container does."""
    containers = group.template.items("containers", path)
    if not containers:
        raise ManifestError(f"{path}.spec", "It has no containers.")
    defaults = {
        "ray.io/is-ray-node": "yes",
        "ray.io/identifier": f"{cluster}-{node_type}"[-63:].lstrip("-."),
        "app.kubernetes.io/name": "kuberay",
        "app.kubernetes.io/created-by": "kuberay-operator",
    }
    fixed = {"ray.io/cluster": cluster, "ray.io/node-type": node_type, "ray.io/group": name}
    template = group.template.with_labels(defaults | group.template.metadata.labels | group.labels | fixed)
    return template.with_port(containers[0].get("name"), "metrics", 8080, path)
