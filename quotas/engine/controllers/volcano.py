"""Volcano's Job."""

import re
from typing import Any

from msgspec import field

from koordui.core.kinds import ApiStruct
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

_VOLCANO = "volcano"


class _VolcanoTask(ApiStruct):
    name: str = ""
    replicas: Count = 0
    template: PodTemplate = field(default_factory=PodTemplate)
    depends_on: dict[str, Any] = {}


class _VolcanoJobSpec(ApiStruct):
    tasks: list[_VolcanoTask] = []
    min_available: Count | None = None
    scheduler_name: str = ""
    priority_class_name: str = ""
    queue: str = ""
    volumes: list[object] = []


def read_volcano_job(workload: WorkloadManifest) -> ControllerOutput:
    spec = convert(workload.spec, _VolcanoJobSpec, "spec")
    if not spec.tasks:
        raise ManifestError("spec.tasks", "It has no tasks.")
    groups = []
    for index, task in sorted(enumerate(spec.tasks), key=lambda numbered: bool(numbered[1].depends_on)):
        name = task.name or f"default{index}"
        labels = {
            "volcano.sh/job-name": workload.name,
            "volcano.sh/job-namespace": workload.namespace,
            "volcano.sh/queue-name": spec.queue or "default",
            "volcano.sh/task-spec": name,
        }
        template = task.template.with_labels(labels).with_defaults(
            schedulerName=spec.scheduler_name or _VOLCANO, priorityClassName=spec.priority_class_name
        )
        path, waits = f"spec.tasks[{index}].template", bool(task.depends_on)
        groups.append(ReplicaGroup(name, template, task.replicas, path, workload.owner, after_earlier=waits))
    # Whichever scheduler places the pods, the controller creates them only once Volcano's queue has admitted the Job.
    output = ControllerOutput(groups, re.escape(workload.owner), unchecked=["Volcano's queue"])
    if any(group.template.spec["schedulerName"] != _VOLCANO for group in groups):
        output.notes += unread_gang(groups, "spec.minAvailable", spec.min_available)
    if spec.volumes:
        output.unchecked.append("volumes")
    return output
