"""The slim record of a Pod, with its effective request."""

from collections.abc import Callable

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds
from koordui.core.quantity import UNIT, milli
from koordui.core.resources import (
    Quantities,
    Resources,
    add_to,
    max_resources,
    parse_resources,
    total,
    with_current_names,
)

QUOTA_LABEL = "quota.scheduling.koordinator.sh/name"
PREEMPTIBLE_LABEL = "quota.scheduling.koordinator.sh/preemptible"
REPLACE_RESOURCES = "pod.koordinator.sh/replace-resources"


class PodRequest(Struct, frozen=True, gc=False, omit_defaults=True):
    containers: Resources = {}
    """The effective request of containers, sidecars and init containers, or the pod's own where it has one."""
    overhead: Resources = {}


class Pod(Struct, frozen=True, gc=False, omit_defaults=True):
    namespace: str
    name: str
    node: str = ""
    phase: str = "Pending"
    request: PodRequest = field(default_factory=PodRequest)
    """After the scheduler's renames of deprecated resource names."""
    replaced: PodRequest | None = None
    """The request under ``ReplaceResourcesTransformer``, if the pod has the annotation."""
    priority: int | None = None
    qos: str = ""
    """The Kubernetes class. Only ``BestEffort`` is worked out when the status has none."""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    """Koordinator's only."""
    node_selector: dict[str, str] = {}
    owner: str = ""
    """``Kind/name`` of the controller."""
    scheduler: str = ""
    gated: bool = False
    unscheduled: str = ""
    """The message of a false ``PodScheduled`` condition."""
    created: float | None = None
    """Seconds since the epoch, as `started` and `deleted` are."""
    started: float | None = None
    deleted: float | None = None
    grace: int = 0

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


class _Requirements(ApiStruct):
    requests: Quantities = {}
    limits: Quantities = {}


class _Container(ApiStruct):
    resources: _Requirements = field(default_factory=_Requirements)
    restart_policy: str = ""


class _Gate(ApiStruct):
    pass


class _Spec(ApiStruct):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    resources: _Requirements | None = None
    overhead: Quantities = {}
    node_name: str = ""
    node_selector: dict[str, str] = {}
    priority: int | None = None
    scheduler_name: str = ""
    scheduling_gates: list[_Gate] = []


class _Condition(ApiStruct):
    type: str = ""
    status: str = ""
    message: str = ""


class _Status(ApiStruct):
    phase: str = "Pending"
    qos_class: str = ""
    start_time: Time = None
    conditions: list[_Condition] = []


class _Pod(ApiStruct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


def _request(spec: _Spec, rewrite: Callable[[Resources], Resources]) -> PodRequest:
    def asked(container: _Container) -> Resources:
        # The API server copies a limit into a missing request, so this changes nothing in a stored pod.
        return rewrite(parse_resources(container.resources.limits | container.resources.requests))

    effective = total(map(asked, spec.containers))
    if spec.init_containers:
        sidecars: Resources = {}
        startup: Resources = {}
        for container in spec.init_containers:
            stage = total((sidecars, asked(container)))
            startup = max_resources(startup, stage)
            if container.restart_policy == "Always":
                sidecars = stage
        add_to(effective, sidecars)
        effective = max_resources(effective, startup)
    if spec.resources:
        for name, amount in parse_resources(spec.resources.requests).items():
            if name in ("cpu", "memory") or name.startswith("hugepages-"):
                effective[name] = amount
    return PodRequest(effective, rewrite(parse_resources(spec.overhead)) if spec.overhead else {})


def _replacer(annotation: str) -> Callable[[Resources], Resources]:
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


def _best_effort(spec: _Spec) -> bool:
    return not any(
        amount > 0 and name in ("cpu", "memory")
        for container in spec.containers + spec.init_containers
        for quantities in (container.resources.requests, container.resources.limits)
        for name, amount in parse_resources(quantities).items()
    )


def _slim(pod: _Pod) -> Pod:
    meta, spec, status = pod.metadata, pod.spec, pod.status
    replacements = meta.annotations.get(REPLACE_RESOURCES)
    return Pod(
        namespace=meta.namespace or "default",
        name=meta.name,
        node=spec.node_name,
        phase=status.phase,
        request=_request(spec, with_current_names),
        replaced=_request(spec, _replacer(replacements)) if replacements else None,
        priority=spec.priority,
        qos=status.qos_class or ("BestEffort" if _best_effort(spec) else ""),
        labels=meta.labels,
        annotations=meta.koordinator_annotations(),
        node_selector=spec.node_selector,
        owner=next((f"{o.kind}/{o.name}" for o in meta.owner_references if o.controller), ""),
        scheduler=spec.scheduler_name,
        gated=bool(spec.scheduling_gates),
        unscheduled=next((c.message for c in status.conditions if c.type == "PodScheduled" and c.status != "True"), ""),
        created=epoch_seconds(meta.creation_timestamp),
        started=epoch_seconds(status.start_time),
        deleted=epoch_seconds(meta.deletion_timestamp),
        grace=meta.deletion_grace_period_seconds,
    )


POD = Kind("Pod", "v1", "pods", _Pod, Pod, _slim)
