"""The record of a Pod, with its effective request and what restricts its nodes."""

from collections.abc import Callable
from functools import reduce

from msgspec import Struct, field

from koordui.core.capabilities import Capability, Release
from koordui.core.constraints import (
    ANY_ADDRESS,
    DEFAULT_TOLERATIONS,
    HostPort,
    NodeSelector,
    PodAffinityTerm,
    PreferredTerm,
    SpreadConstraint,
    Toleration,
    with_label_keys,
)
from koordui.core.kinds import ApiStruct, Kind, Metadata, StatusCondition, Time, epoch_seconds, failed_condition
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import UNIT, milli, parse_quantity
from koordui.core.resources import Quantities, Resources, max_resources, parse_resources, total, with_current_names
from koordui.core.selectors import Selector

QUOTA_LABEL = "quota.scheduling.koordinator.sh/name"
PREEMPTIBLE_LABEL = "quota.scheduling.koordinator.sh/preemptible"
REPLACE_RESOURCES = "pod.koordinator.sh/replace-resources"
NETWORK_TOPOLOGY_SPEC = "gang.scheduling.koordinator.sh/network-topology-spec"
DISRUPTION_TARGET = "DisruptionTarget"
_LONGEST_TEXT = 2000


class PodRequest(Struct, frozen=True, gc=False, omit_defaults=True):
    containers: Resources = {}
    """The effective request of the containers, sidecars and init containers. A pod-level request overrides it."""
    overhead: Resources = {}
    without_pod_level: Resources | None = None
    """`containers` for a release that ignores pod-level resources. None if that makes no difference."""
    without_sidecars: tuple[int, int] | None = None
    """Its cpu and memory for a release that also takes sidecars for plain init containers. None if they are equal."""

    @property
    def with_overhead(self) -> Resources:
        """Do not modify the result."""
        return total((self.containers, self.overhead)) if self.overhead else self.containers

    def rewritten(self, rewrite: Callable[[Resources], Resources]) -> "PodRequest":
        """With the containers' request changed, for every release."""
        plain = None if self.without_pod_level is None else rewrite(self.without_pod_level)
        return PodRequest(rewrite(self.containers), self.overhead, plain, self.without_sidecars)

    def read_by(self, release: Release) -> "PodRequest":
        """The request as the scheduler or the quota webhook of that release works it out."""
        if self.without_pod_level is None or release.has(Capability.POD_LEVEL_REQUESTS):
            return self
        return PodRequest(self.without_pod_level, self.overhead)


class Disruption(Struct, frozen=True, gc=False, omit_defaults=True):
    """A true ``DisruptionTarget`` condition. Whoever is about to end a pod sets it, and may then fail."""

    reason: str = ""
    message: str = ""
    time: float | None = None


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
    limits: Resources = {}
    """The effective limits, worked out as the request is. They include the overhead."""
    priority_class_name: str = ""
    preemption_policy: str = ""
    """Empty for the default, ``PreemptLowerPriority``."""
    nominated_node: str = ""
    scheduled: float | None = None
    """When the ``PodScheduled`` condition became true, in seconds since the epoch."""
    initialized: float | None = None
    """When the ``Initialized`` condition became true."""
    gates: tuple[str, ...] = ()
    """The names of the scheduling gates."""
    tolerations: tuple[Toleration, ...] = ()
    """Without `DEFAULT_TOLERATIONS`."""
    node_affinity: NodeSelector | None = None
    """The required node affinity."""
    preferred_nodes: tuple[PreferredTerm, ...] = ()
    """The preferred node affinity. It is kept only while the pod has no node."""
    pod_affinity: tuple[PodAffinityTerm, ...] = ()
    """This and `pod_anti_affinity` hold the required terms."""
    pod_anti_affinity: tuple[PodAffinityTerm, ...] = ()
    spread: tuple[SpreadConstraint, ...] = ()
    host_ports: tuple[HostPort, ...] = ()
    unchecked: tuple[str, ...] = ()
    """What the spec needs and koordui does not model: ``volumes`` and ``dra``."""
    uid: str = ""
    disruption: Disruption | None = None

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def belongs_to_node(self) -> bool:
        """Whether it is a DaemonSet's pod or a static pod, which run on their own node or nowhere."""
        return self.owner.startswith(("DaemonSet/", "Node/"))

    @property
    def quota_label(self) -> str:
        return self.labels.get(QUOTA_LABEL, "")

    @property
    def preemptible(self) -> bool:
        return self.labels.get(PREEMPTIBLE_LABEL) != "false"


def request_of(pod: Pod, config: KoordinatorConfig) -> Resources:
    """The pod's effective request, as the quota plug-in reads it. Do not modify the result."""
    request = _transformed_request(pod, config)
    return request.containers if config.ignore_pod_overhead else request.with_overhead


def node_request_of(pod: Pod, config: KoordinatorConfig) -> Resources:
    """What the pod takes from its node, which always includes the overhead. Do not modify the result."""
    return _transformed_request(pod, config).with_overhead


def _transformed_request(pod: Pod, config: KoordinatorConfig) -> PodRequest:
    request = pod.replaced if pod.replaced and config.in_effect.replace_resources else pod.request
    return request if request.without_pod_level is None else request.read_by(config.scheduler)


class _ResourceRequirements(ApiStruct):
    requests: Quantities = {}
    limits: Quantities = {}


class _Port(ApiStruct):
    container_port: int = 0
    host_port: int = 0
    host_ip: str = field(default="", name="hostIP")
    protocol: str = ""


class _Container(ApiStruct):
    resources: _ResourceRequirements = field(default_factory=_ResourceRequirements)
    restart_policy: str = ""
    ports: tuple[_Port, ...] = ()


class _NodeAffinity(ApiStruct):
    required: NodeSelector | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[PreferredTerm, ...] = field(default=(), name="preferredDuringSchedulingIgnoredDuringExecution")


class _PodAffinityTerm(ApiStruct):
    topology_key: str = ""
    label_selector: Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()


class _PodAffinity(ApiStruct):
    required: tuple[_PodAffinityTerm, ...] = field(default=(), name="requiredDuringSchedulingIgnoredDuringExecution")


class _Affinity(ApiStruct):
    node_affinity: _NodeAffinity | None = None
    pod_affinity: _PodAffinity | None = None
    pod_anti_affinity: _PodAffinity | None = None


_NO_AFFINITY = _Affinity()


class _SpreadConstraint(ApiStruct):
    topology_key: str = ""
    max_skew: int = 1
    when_unsatisfiable: str = ""
    label_selector: Selector | None = None
    match_label_keys: tuple[str, ...] = ()
    min_domains: int | None = None
    node_affinity_policy: str | None = None
    node_taints_policy: str | None = None


class _Named(ApiStruct):
    name: str = ""


class _Present(ApiStruct):
    """A part of which koordui reads only whether it is there."""


class _Volume(ApiStruct):
    """Only the sources that can keep a pod off a node."""

    persistent_volume_claim: _Present | None = None
    ephemeral: _Present | None = None
    aws_elastic_block_store: _Present | None = None
    gce_persistent_disk: _Present | None = None
    iscsi: _Present | None = None
    rbd: _Present | None = None


_LOCAL_VOLUME = _Volume()


class _PodSpec(ApiStruct):
    containers: list[_Container] = []
    init_containers: list[_Container] = []
    resources: _ResourceRequirements | None = None
    overhead: Quantities = {}
    node_name: str = ""
    node_selector: dict[str, str] = {}
    priority: int | None = None
    scheduler_name: str = ""
    scheduling_gates: tuple[_Named, ...] = ()
    priority_class_name: str = ""
    preemption_policy: str | None = None
    tolerations: tuple[Toleration, ...] = ()
    affinity: _Affinity | None = None
    topology_spread_constraints: tuple[_SpreadConstraint, ...] = ()
    host_network: bool = False
    volumes: tuple[_Volume, ...] = ()
    resource_claims: tuple[_Present, ...] = ()


class _PodCondition(StatusCondition):
    last_transition_time: Time = None


class _PodStatus(ApiStruct):
    phase: str = "Pending"
    qos_class: str = ""
    start_time: Time = None
    conditions: list[_PodCondition] = []
    nominated_node_name: str = ""


class _Pod(ApiStruct):
    metadata: Metadata
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)


def _effective(spec: _PodSpec, amounts_of: Callable[[_Container], Resources], pod_level: Quantities) -> Resources:
    effective = total(map(amounts_of, spec.containers))
    if spec.init_containers:
        sidecars: Resources = {}
        startup: Resources = {}
        for container in spec.init_containers:
            stage = total((sidecars, amounts_of(container)))
            startup = max_resources(startup, stage)
            if container.restart_policy == "Always":
                sidecars = stage
        effective = max_resources(total((effective, sidecars)), startup)
    for name, quantity in pod_level.items():
        if name in ("cpu", "memory") or name.startswith("hugepages-"):
            effective[name] = parse_quantity(quantity)
    return effective


def _effective_request(spec: _PodSpec, rewrite: Callable[[Resources], Resources]) -> PodRequest:
    def requested_by(container: _Container) -> Resources:
        # The API server copies a limit into a missing request, so this changes nothing in a stored pod.
        return rewrite(parse_resources(container.resources.limits | container.resources.requests))

    effective = _effective(spec, requested_by, spec.resources.requests if spec.resources else {})
    overhead = rewrite(parse_resources(spec.overhead)) if spec.overhead else {}
    if not spec.resources and not spec.init_containers:
        return PodRequest(effective, overhead)
    without_pod_level = _effective(spec, requested_by, {}) if spec.resources else effective
    plain = reduce(max_resources, map(requested_by, spec.init_containers), total(map(requested_by, spec.containers)))
    without_sidecars = plain.get("cpu", 0), plain.get("memory", 0)
    return PodRequest(
        effective,
        overhead,
        None if without_pod_level == effective else without_pod_level,
        None if without_sidecars == (effective.get("cpu", 0), effective.get("memory", 0)) else without_sidecars,
    )


def _effective_limits(spec: _PodSpec) -> Resources:
    def limits_of(container: _Container) -> Resources:
        return with_current_names(parse_resources(container.resources.limits))

    limits = _effective(spec, limits_of, spec.resources.limits if spec.resources else {})
    for name, quantity in spec.overhead.items():
        if limits.get(name):
            limits[name] += parse_quantity(quantity)
    return limits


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


def _affinity_terms(affinity: _PodAffinity | None, meta: Metadata) -> tuple[PodAffinityTerm, ...]:
    if affinity is None:
        return ()
    return tuple(
        PodAffinityTerm(
            term.topology_key,
            with_label_keys(term.label_selector, meta.labels, term.match_label_keys, term.mismatch_label_keys),
            term.namespaces or ((meta.namespace or "default",) if term.namespace_selector is None else ()),
            term.namespace_selector,
        )
        for term in affinity.required
    )


def _spread(spec: _PodSpec, meta: Metadata) -> tuple[SpreadConstraint, ...]:
    return tuple(
        SpreadConstraint(
            constraint.topology_key,
            constraint.max_skew,
            with_label_keys(constraint.label_selector, meta.labels, constraint.match_label_keys),
            constraint.min_domains or 1,
            honor_affinity=constraint.node_affinity_policy != "Ignore",
            honor_taints=constraint.node_taints_policy == "Honor",
        )
        for constraint in spec.topology_spread_constraints
        if constraint.when_unsatisfiable == "DoNotSchedule"
    )


def _host_ports(spec: _PodSpec) -> tuple[HostPort, ...]:
    sidecars = [container for container in spec.init_containers if container.restart_policy == "Always"]
    return tuple(
        HostPort(number, port.protocol or "TCP", port.host_ip or ANY_ADDRESS)
        for container in sidecars + spec.containers
        for port in container.ports
        # On the host's network, the API server copies each container port into a missing host port.
        if (number := port.host_port or (port.container_port if spec.host_network else 0)) > 0
    )


def _unchecked(spec: _PodSpec) -> tuple[str, ...]:
    claims_volumes = any(volume != _LOCAL_VOLUME for volume in spec.volumes)
    return ("volumes",) * claims_volumes + ("dra",) * bool(spec.resource_claims)


def _disruption(status: _PodStatus) -> Disruption:
    mark = next(condition for condition in status.conditions if condition.type == DISRUPTION_TARGET)
    reason, message = mark.reason[:_LONGEST_TEXT], mark.message[:_LONGEST_TEXT]
    return Disruption(reason, message, epoch_seconds(mark.last_transition_time))


def _to_record(pod: _Pod) -> Pod:
    meta, spec, status = pod.metadata, pod.spec, pod.status
    replacements = meta.annotations.get(REPLACE_RESOURCES)
    affinity = spec.affinity or _NO_AFFINITY
    true_since = {
        condition.type: condition.last_transition_time for condition in status.conditions if condition.status == "True"
    }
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
        limits=_effective_limits(spec),
        priority_class_name=spec.priority_class_name,
        preemption_policy="Never" if spec.preemption_policy == "Never" else "",
        nominated_node=status.nominated_node_name,
        scheduled=epoch_seconds(true_since.get("PodScheduled")),
        initialized=epoch_seconds(true_since.get("Initialized")),
        gates=tuple(gate.name for gate in spec.scheduling_gates),
        tolerations=tuple(toleration for toleration in spec.tolerations if toleration not in DEFAULT_TOLERATIONS),
        node_affinity=affinity.node_affinity.required if affinity.node_affinity else None,
        preferred_nodes=affinity.node_affinity.preferred if affinity.node_affinity and not spec.node_name else (),
        pod_affinity=_affinity_terms(affinity.pod_affinity, meta),
        pod_anti_affinity=_affinity_terms(affinity.pod_anti_affinity, meta),
        spread=_spread(spec, meta),
        host_ports=_host_ports(spec),
        unchecked=_unchecked(spec),
        uid=meta.uid,
        disruption=_disruption(status) if DISRUPTION_TARGET in true_since else None,
    )


POD = Kind("Pod", "v1", "pods", _Pod, Pod, _to_record)
