"""The JobSet, which creates several Jobs from each of its templates."""

import re
from collections.abc import Iterator

from msgspec import field

from koordui.core.digests import digest
from koordui.core.kinds import ApiStruct
from koordui.core.problems import Problem
from koordui.core.wording import listed
from quotas.engine.controllers.kubernetes import JobSpec, JobTemplate
from quotas.engine.controllers.templates import (
    MAX_TEMPLATES,
    ControllerOutput,
    Count,
    ManifestError,
    ReplicaGroup,
    WorkloadManifest,
    convert,
)

_PREFIX = "jobset.sigs.k8s.io/"
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"


class _JobDependency(ApiStruct):
    name: str = ""
    status: str = ""


class _ReplicatedJob(ApiStruct):
    name: str = ""
    replicas: Count = 1
    template: JobTemplate = field(default_factory=JobTemplate)
    depends_on: list[_JobDependency] = []


class _StartupPolicy(ApiStruct):
    startup_policy_order: str = ""


class _JobSetSpec(ApiStruct):
    replicated_jobs: list[_ReplicatedJob] = []
    startup_policy: _StartupPolicy = field(default_factory=_StartupPolicy)
    volume_claim_policies: list[object] = []
    suspend: bool = False


def read_job_set(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _JobSetSpec, "spec")
    jobs = spec.replicated_jobs
    names = "|".join(re.escape(job.name) for job in jobs)
    output = ControllerOutput([], f"Job/{re.escape(workload.name)}-({names})-[0-9]+", spec.suspend)
    finished = {earlier.name for job in jobs for earlier in job.depends_on if earlier.status == "Complete"}
    in_order = spec.startup_policy.startup_policy_order == "InOrder"
    for index, job in sorted(enumerate(jobs), key=lambda numbered: bool(numbered[1].depends_on)):
        if job.name not in finished and len(output.groups) <= MAX_TEMPLATES:
            waits = in_order or any(earlier.name not in finished for earlier in job.depends_on)
            output.groups += _job_groups(workload, job, f"spec.replicatedJobs[{index}]", waits)
    if not output.groups:
        raise ManifestError("spec.replicatedJobs", "It has no Jobs to run.")
    if finished:
        message = f"The other Jobs wait for {listed(finished)} to complete, so the answer is for the others only."
        output.notes.append(Problem("runs_in_stages", "", "spec.replicatedJobs", message))
        output.unchecked.append("the Jobs that must complete first")
    if any(_EXCLUSIVE in meta.annotations for meta in (workload.metadata, *(job.template.metadata for job in jobs))):
        output.unchecked.append("the JobSet's exclusive placement")
    if spec.volume_claim_policies:
        output.unchecked.append("volumes")
    return output


def _job_groups(workload: WorkloadManifest, job: _ReplicatedJob, path: str, waits: bool) -> Iterator[ReplicaGroup]:
    """The pods of all the Jobs are one group, unless their rules can tell one Job from another."""
    spec = job.template.spec
    rules = repr([spec.template.spec.get(key) for key in ("affinity", "topologySpreadConstraints")])
    apart = job.replicas > 1 and re.search("job-name|job-key|job-index|controller-uid", rules) is not None
    for index in range(min(job.replicas, MAX_TEMPLATES + 1) if apart else 1):
        name = f"{workload.name}-{job.name}-{index}"
        uid = digest([workload.namespace, name])
        labels = {"jobset-name": workload.name, "replicatedjob-name": job.name, "job-index": str(index), "job-key": uid}
        template = spec.template.with_labels({_PREFIX + key: value for key, value in labels.items()})
        yield ReplicaGroup(
            f"{job.name}-{index}" if apart else job.name,
            JobSpec(template).template_for(name, uid),
            spec.pods if apart else spec.pods * job.replicas,
            f"{path}.template.spec.template",
            f"Job/{name}",
            after_earlier=waits and index == 0,
        )
