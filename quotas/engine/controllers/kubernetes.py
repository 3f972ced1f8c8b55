"""Kubernetes' own workloads."""

import re

from msgspec import field

from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from quotas.engine.controllers.templates import (
    ControllerOutput,
    Count,
    PodTemplate,
    ReplicaGroup,
    TemplateMetadata,
    WorkloadManifest,
    convert,
)
from quotas.engine.gangs import gang_in

_DAEMON_TOLERATIONS = {
    **dict.fromkeys(("not-ready", "unreachable"), "NoExecute"),
    **dict.fromkeys(("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"), "NoSchedule"),
}


class JobSpec(ApiStruct):
    template: PodTemplate = field(default_factory=PodTemplate)
    parallelism: Count = 1
    completions: Count | None = None
    suspend: bool = False
    manual_selector: bool = False

    @property
    def pods(self) -> int:
        """How many pods run at once."""
        return self.parallelism if self.completions is None else min(self.parallelism, self.completions)

    def template_for(self, name: str, uid: str) -> PodTemplate:
        """The template with the labels that the API server adds, unless it has them already."""
        labels = {"job-name": name, "controller-uid": uid}
        labels |= {f"batch.kubernetes.io/{key}": value for key, value in labels.items()}
        return self.template.with_labels({} if self.manual_selector else labels | self.template.metadata.labels)


class JobTemplate(ApiStruct):
    metadata: TemplateMetadata = field(default_factory=TemplateMetadata)
    spec: JobSpec = field(default_factory=JobSpec)


class _CronJobSpec(ApiStruct):
    job_template: JobTemplate = field(default_factory=JobTemplate)
    suspend: bool = False


class _ReplicatedSpec(ApiStruct):
    """The spec of a Deployment, a ReplicaSet, a StatefulSet or a DaemonSet."""

    template: PodTemplate = field(default_factory=PodTemplate)
    replicas: Count = 1
    paused: bool = False
    pod_management_policy: str = ""
    volume_claim_templates: list[object] = []


def read_pod(workload: WorkloadManifest) -> ControllerOutput:
    return ControllerOutput([ReplicaGroup("", PodTemplate(workload.metadata, workload.spec), 1, "", "")], "")


def read_job(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, JobSpec, "spec")
    template = spec.template_for(workload.name, workload.hash)
    group = ReplicaGroup("", template, spec.pods, "spec.template", workload.owner)
    return ControllerOutput([group], re.escape(workload.owner), spec.suspend)


def read_cron_job(workload: WorkloadManifest) -> ControllerOutput:
    """The pods of one run. Each run is a Job that is named after the minute for which it is scheduled."""
    spec = convert(workload.spec, _CronJobSpec, "spec")
    job, name = spec.job_template.spec, f"{workload.name}-0"
    template = job.template_for(name, workload.hash)
    group = ReplicaGroup("", template, job.pods, "spec.jobTemplate.spec.template", f"Job/{name}")
    return ControllerOutput([group], rf"Job/{re.escape(workload.name)}-[0-9]{{8,}}", spec.suspend or job.suspend)


def read_replica_set(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _ReplicatedSpec, "spec")
    group = ReplicaGroup("", spec.template, spec.replicas, "spec.template", workload.owner)
    return ControllerOutput([group], re.escape(workload.owner))


def read_deployment(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _ReplicatedSpec, "spec")
    template = spec.template.with_labels({"pod-template-hash": workload.hash})
    group = ReplicaGroup("", template, spec.replicas, "spec.template", f"ReplicaSet/{workload.name}-{workload.hash}")
    return ControllerOutput([group], f"ReplicaSet/{re.escape(workload.name)}-[a-z0-9]+", spec.paused)


def read_stateful_set(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _ReplicatedSpec, "spec")
    template = spec.template.with_labels({"controller-revision-hash": workload.hash})
    group = ReplicaGroup("", template, spec.replicas, "spec.template", workload.owner)
    output = ControllerOutput([group], re.escape(workload.owner))
    if spec.volume_claim_templates:
        output.unchecked.append("volumes")
    is_gang = gang_in(template.metadata.labels, template.metadata.annotations)
    if is_gang and spec.replicas > 1 and spec.pod_management_policy != "Parallel":
        message = (
            "A StatefulSet creates each pod only when the one before it is ready, so a gang that needs several of "
            "them never starts. Set podManagementPolicy: Parallel."
        )
        output.notes.append(Problem("ordered_gang", "", "spec.podManagementPolicy", message))
        output.unchecked.append("the order in which the StatefulSet creates its pods")
    return output


def read_daemon_set(workload: WorkloadManifest) -> ControllerOutput:
    template = convert(workload.spec, _ReplicatedSpec, "spec").template
    effects = dict(_DAEMON_TOLERATIONS)
    if convert(template.spec.get("hostNetwork", False), bool, "spec.template.spec.hostNetwork"):
        effects["network-unavailable"] = "NoSchedule"
    added = [
        {"key": f"node.kubernetes.io/{condition}", "operator": "Exists", "effect": effect}
        for condition, effect in effects.items()
    ]
    own = template.items("tolerations", "spec.template")
    template = template.with_spec(tolerations=own + [toleration for toleration in added if toleration not in own])
    template = template.with_labels({"controller-revision-hash": workload.hash})
    # With a nodeName in its template, a DaemonSet has a pod on that node only.
    group = ReplicaGroup("", template, 1, "spec.template", workload.owner, not template.spec.get("nodeName"))
    return ControllerOutput([group], re.escape(workload.owner))
