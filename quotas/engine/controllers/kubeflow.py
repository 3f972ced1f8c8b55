"""Kubeflow's training jobs: PyTorchJob, TFJob and MPIJob."""

import re
from collections.abc import Iterator, Mapping

from msgspec import field
from msgspec.structs import replace

from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from koordui.core.wording import counted
from quotas.engine.controllers.kubernetes import JobSpec
from quotas.engine.controllers.templates import (
    ControllerOutput,
    Count,
    ManifestError,
    PodTemplate,
    ReplicaGroup,
    WorkloadManifest,
    convert,
    unread_gang,
)

_PREFIX = "training.kubeflow.org/"
_WORKER, _LAUNCHER = "Worker", "Launcher"
_WAIT_FOR_MASTER = {
    "name": "init-pytorch",
    "resources": {"requests": {"cpu": "50m", "memory": "10Mi"}, "limits": {"cpu": "100m", "memory": "20Mi"}},
}
_KUBECTL_DELIVERY = {
    "name": "kubectl-delivery",
    "resources": {"limits": {"cpu": "100m", "memory": "512Mi", "ephemeral-storage": "5Gi"}},
}


class _ReplicaSpec(ApiStruct):
    replicas: Count | None = None
    template: PodTemplate = field(default_factory=PodTemplate)


class _SchedulingPolicy(ApiStruct):
    min_available: Count | None = None


class _RunPolicy(ApiStruct):
    suspend: bool = False
    scheduling_policy: _SchedulingPolicy | None = None


class _ElasticPolicy(ApiStruct):
    min_replicas: Count | None = None
    max_replicas: Count | None = None


class _TrainingSpec(ApiStruct):
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)
    elastic_policy: _ElasticPolicy | None = None
    launcher_creation_policy: str = ""


def read_pytorch_job(workload: WorkloadManifest) -> ControllerOutput:
    groups = list(_replica_groups(workload, "pytorchReplicaSpecs", {"Master": 1, _WORKER: 1}))
    has_master = groups[0].name == "Master"
    for index, group in enumerate(groups):
        template = _labelled(workload, group, is_master=group.name == "Master")
        template = template.with_port("pytorch", "pytorchjob-port", 23456, group.path)
        if has_master and group.name == _WORKER:
            template = template.with_item("initContainers", _WAIT_FOR_MASTER, group.path)
        groups[index] = replace(group, template=template)
    return _output(workload, groups, re.escape(workload.owner))


def read_tf_job(workload: WorkloadManifest) -> ControllerOutput:
    roles = dict.fromkeys(("Chief", "Master", "PS", _WORKER, "Evaluator"), 1)
    groups = list(_replica_groups(workload, "tfReplicaSpecs", roles))
    for index, group in enumerate(groups):
        template = _labelled(workload, group, is_master=group.name in ("Chief", "Master"))
        groups[index] = replace(group, template=template.with_port("tensorflow", "tfjob-port", 2222, group.path))
    return _output(workload, groups, re.escape(workload.owner))


def read_mpi_job(workload: WorkloadManifest) -> ControllerOutput:
    """The Training Operator runs v1. The MPI Operator runs v2beta1, and makes the launcher a Job."""
    groups = list(_replica_groups(workload, "mpiReplicaSpecs", {_WORKER: 0, _LAUNCHER: 1}))
    if groups[-1].name != _LAUNCHER:
        raise ManifestError("spec.mpiReplicaSpecs", "It has no Launcher.")
    job = f"{workload.name}-launcher"
    waits = convert(workload.spec, _TrainingSpec, "spec").launcher_creation_policy == "WaitForWorkersReady"
    for index, group in enumerate(groups):
        if workload.api_version == "kubeflow.org/v1":
            template = _labelled(workload, group, is_master=group.name == _LAUNCHER)
            if group.name == _LAUNCHER:
                template = template.with_item("initContainers", _KUBECTL_DELIVERY, group.path)
            groups[index] = replace(group, template=template)
            continue
        labels = {"operator-name": "mpi-operator", "job-name": workload.name, "job-role": group.name.lower()}
        template = group.template.with_labels({_PREFIX + key: value for key, value in labels.items()})
        groups[index] = replace(group, template=template)
        if group.name == _LAUNCHER:
            template = JobSpec(template).template_for(job, workload.hash)
            groups[index] = replace(group, template=template, owner=f"Job/{job}", after_earlier=waits)
    return _output(workload, groups, f"{re.escape(workload.owner)}|Job/{re.escape(job)}")


def _replica_groups(workload: WorkloadManifest, key: str, roles: Mapping[str, int]) -> Iterator[ReplicaGroup]:
    """`roles` has the default number of replicas of each role, in order. The operators ignore a role's case."""
    path = f"spec.{key}"
    specs = convert(workload.spec.get(key, {}), dict[str, object], path)
    if not specs:
        raise ManifestError(path, f"It has no replicas. Describe them under {' or '.join(roles)}.")
    written = {name.lower(): name for name in specs}
    if unknown := written.keys() - set(map(str.lower, roles)):
        name = written[min(unknown)][:100]
        raise ManifestError(f"{path}.{name}", f"{name} is not a role. The roles are {', '.join(roles)}.")
    for role, default in roles.items():
        if name := written.get(role.lower(), ""):
            spec = convert(specs[name], _ReplicaSpec, f"{path}.{name}")
            count = default if spec.replicas is None else spec.replicas
            is_leader = role in ("Master", "Chief", _LAUNCHER)
            yield ReplicaGroup(role, spec.template, count, f"{path}.{name}.template", workload.owner, single=is_leader)


def _labelled(workload: WorkloadManifest, group: ReplicaGroup, *, is_master: bool) -> PodTemplate:
    labels = {
        "operator-name": f"{workload.kind.lower()}-controller",
        "job-name": workload.name,
        "replica-type": group.name.lower(),
        **({"job-role": "master"} if is_master else {}),
    }
    return group.template.with_labels({_PREFIX + key: value for key, value in labels.items()})


def _output(workload: WorkloadManifest, groups: list[ReplicaGroup], owners: str) -> ControllerOutput:
    spec = convert(workload.spec, _TrainingSpec, "spec")
    output = ControllerOutput(groups, owners, spec.run_policy.suspend)
    if policy := spec.run_policy.scheduling_policy:
        # Since 2023 the operators' PodGroups are of scheduling.x-k8s.io, and Koordinator reads scheduling.sigs.k8s.io.
        output.unchecked.append("the operator's gang scheduling")
        output.notes += unread_gang(groups, "spec.runPolicy.schedulingPolicy", policy.min_available)
    if (elastic := spec.elastic_policy) and (fewest := elastic.min_replicas or elastic.max_replicas):
        message = (
            f"The job is elastic: it trains once it has {counted(fewest, 'pod')}. The answer is for the replicas that "
            "the manifest asks for."
        )
        output.notes.append(Problem("elastic", "", "spec.elasticPolicy", message))
    return output
