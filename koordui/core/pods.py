"""The record of a Pod, with its effective request."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, Kind, Metadata, StatusCondition, Time, epoch_seconds, failed_condition
from koordui.core.quantity import UNIT, milli
from koordui.core.resources import Quantities, Resources, max_resources, parse_resources, total, with_current_names

QUOTA_LABEL = "quota.scheduling.koordinator.sh/name"
PREEMPTIBLE_LABEL = "quota.scheduling.koordinator.sh/preemptible"
REPLACE_RESOURCES = "pod.koordinator.sh/replace-resources"


class PodRequest(Struct, frozen=True, gc=False, omit_defaults=True):
    containers: Resources = {}
    """The effective request of the containers, sidecars and init containers. A pod-level request overrides it."""
    overhead: Resources = {}

    @property
    def with_overhead(self) -> Resources:
        """Do not modify the result."""
        return total((self.containers, self.overhead)) if self.overhead else self.containers


class Pod(Struct, frozen=True, gc=False, omit_defaults=True):
    namespace: str
    name: str
    node: str = ""
    phase: str = "Pending"
    request: PodRequest = field(default_factory=PodRequest)
    """Deprecated resource names are replaced by their current ones, as the scheduler does it."""
    replaced: PodRequest | None = None
    """The request when the gate ``ReplaceResourcesTransformer`` is on. None if the pod lacks the annotation."""
    priority: int | None = None
    qos: str = ""
    """The Kubernetes QoS class. If the status has none, this is ``BestEffort`` or empty."""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    """Only Koordinator's annotations are kept."""
    node_selector: dict[str, str] = {}
    owner: str = ""
    """``Kind/name`` of the controller."""
    scheduler: str = ""
    gated: bool = False
    """Whether the pod has scheduling gates."""
    unscheduled: str = ""
    """The message of a false ``PodScheduled`` condition."""
    created: float | None = None
    """This, `started` and `deleted` are seconds since the epoch."""
    started: float | None = None
    deleted: float | None = None
    grace: int = 0
    """``deletionGracePeriodSeconds``."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def quota_label(self) -> str:
        return self.labels.get(QUOTA_LABEL, "")

    @property
    def preemptible(self) -> bool:
        return self.labels.get(PREEMPTIBLE_LABEL) != "false"


class _ResourceRequirements(ApiStruct):
    requests: Quantities = {}
    limits: Quantities = {}


class _Container(ApiStruct):
    resources: _ResourceRequirements = field(default_factory=_ResourceRequirements)
    restart_policy: str = ""


class _PodSpec(ApiStruct):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    resources: _ResourceRequirements | None = None
    overhead: Quantities = {}
    node_name: str = ""
    node_selector: dict[str, str] = {}
    priority: int | None = None
    scheduler_name: str = ""
    scheduling_gates: list[dict[str, Any]] = []


class _PodStatus(ApiStruct):
    phase: str = "Pending"
    qos_class: str = ""
    start_time: Time = None
    conditions: list[StatusCondition] = []


class _Pod(ApiStruct):
    metadata: Metadata
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)


def _effective_request(spec: _PodSpec, rewrite: Callable[[Resources], Resources]) -> PodRequest:
    def requested_by(container: _Container) -> Resources:
        # The API server copies a limit into a missing request, so this changes nothing in a stored pod.
        return rewrite(parse_resources(container.resources.limits | container.resources.requests))

    effective = total(map(requested_by, spec.containers))
    if spec.init_containers:
        sidecars: Resources = {}
        startup: Resources = {}
        for container in spec.init_containers:
            stage = total((sidecars, requested_by(container)))
            startup = max_resources(startup, stage)
            if container.restart_policy == "Always":
                sidecars = stage
        effective = max_resources(total((effective, sidecars)), startup)
    if spec.resources:
        for name, amount in parse_resources(spec.resources.requests).items():
            if name in ("cpu", "memory") or name.startswith("hugepages-"):
                effective[name] = amount
    return PodRequest(effective, rewrite(parse_resources(spec.overhead)) if spec.overhead else {})


def _resource_replacer(annotation: str) -> Callable[[Resources], Resources]:
    pairs = [(pair[0].strip(), pair[1].strip()) for item in annotation.split(",") if len(pair := item.split(":")) == 2]
    erased = {source for source, target in pairs if not target}
    targets = {source: target for source, target in pairs if target}

    def rewrite(resources: Resources) -> Resources:
        result = {name: amount for name, amount in with_current_names(resources).items() if name not in erased}
        for source, target in targets.items():
            if source in result and target not in result:
                amount = result.pop(source)
                result[target] = milli(amount) * UNIT if source == "cpu" else amount
        return result

    return rewrite


def _is_best_effort(spec: _PodSpec) -> bool:
    return not any(
        amount > 0 and name in ("cpu", "memory")
        for container in spec.containers + spec.init_containers
        for quantities in (container.resources.requests, container.resources.limits)
        for name, amount in parse_resources(quantities).items()
    )


def _to_record(pod: _Pod) -> Pod:
    meta, spec, status = pod.metadata, pod.spec, pod.status
    replacements = meta.annotations.get(REPLACE_RESOURCES)
    return Pod(
        namespace=meta.namespace or "default",
        name=meta.name,
        node=spec.node_name,
        phase=status.phase,
        request=_effective_request(spec, with_current_names),
        replaced=_effective_request(spec, _resource_replacer(replacements)) if replacements else None,
        priority=spec.priority,
        qos=status.qos_class or ("BestEffort" if _is_best_effort(spec) else ""),
        labels=meta.labels,
        annotations=meta.koordinator_annotations(),
        node_selector=spec.node_selector,
        owner=next((f"{owner.kind}/{owner.name}" for owner in meta.owner_references if owner.controller), ""),
        scheduler=spec.scheduler_name,
        gated=bool(spec.scheduling_gates),
        unscheduled=failed_condition(status.conditions, "PodScheduled").message,
        created=epoch_seconds(meta.creation_timestamp),
        started=epoch_seconds(status.start_time),
        deleted=epoch_seconds(meta.deletion_timestamp),
        grace=meta.deletion_grace_period_seconds,
    )


POD = Kind("Pod", "v1", "pods", _Pod, Pod, _to_record)
