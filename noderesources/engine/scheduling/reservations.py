"""Reservations: room on a node that only the pods of its owners may use."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from koordui.core import gojson
from koordui.core.constraints import CORDON, NodeRequirement, NodeSelector, NodeSelectorTerm, Toleration, untolerated
from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds
from koordui.core.nodes import Node, Taint, reservation
from koordui.core.pods import POD, Pod
from koordui.core.quantity import UNIT
from koordui.core.resources import Quantities, Resources, mask, parse_resources, subtract, total, with_current_names
from koordui.core.selectors import LabelRequirement, Selector
from noderesources.engine.scheduling.devices import DeviceAllocation, allocation_of
from noderesources.engine.scheduling.node_info import PODS, NodeInfo, rounded

_PREFIX = "scheduling.koordinator.sh/"
RESERVATION_AFFINITY = _PREFIX + "reservation-affinity"
RESERVATION_IGNORED = _PREFIX + "reservation-ignored"
RESERVATION_ORDER = _PREFIX + "reservation-order"
EXACT_MATCH = _PREFIX + "exact-match-reservation"
RESTRICTED_OPTIONS = _PREFIX + "reservation-restricted-options"


class OwnerObject(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Names a pod, or the controller of pods."""

    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""

    def names(self, namespace: str, name: str) -> bool:
        """A pod's record has no uids, so the name stands for the uid. A uid alone matches nothing."""
        return self.namespace in ("", namespace) and (self.name == name if self.name else not self.uid)


class ReservationOwner(Struct, frozen=True, omit_defaults=True, rename="camel"):
    object: OwnerObject | None = None
    controller: OwnerObject | None = None
    label_selector: Selector | None = None

    def matches(self, pod: Pod) -> bool:
        # The scheduler compares the apiVersion with that of its own copy of the pod, which has none.
        if self.object and (self.object.api_version or not self.object.names(pod.namespace, pod.name)):
            return False
        if self.controller:
            kind, _, name = pod.owner.partition("/")
            if not (kind and self.controller.kind in ("", kind) and self.controller.names(pod.namespace, name)):
                return False
        return self.label_selector is None or self.label_selector.matches(pod.labels)


class ReservationRecord(Struct, frozen=True, omit_defaults=True):
    name: str
    pod: Pod
    """The pod that stands for it on its node: the template, with the Reservation's labels and annotations added."""
    uid: str = ""
    node: str = ""
    """Empty unless it is ``Available``."""
    labels: dict[str, str] = {}
    allocatable: Resources = {}
    withheld: Resources = {}
    """The part of `allocatable` that its annotation keeps even from the owners."""
    owners: tuple[ReservationOwner, ...] = ()
    """Empty if the scheduler cannot parse them. The Reservation then holds its room for nobody."""
    allocate_once: bool = True
    restricted: tuple[str, ...] = ()
    """Under the ``Restricted`` policy, the resources that a pod must take from the Reservation alone."""
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    pre_allocation: bool = False
    expires: float | None = None
    """In seconds since the epoch."""

    def is_active(self, now: float) -> bool:
        return bool(self.node) and (self.expires is None or now <= self.expires)

    @property
    def resource_names(self) -> tuple[str, ...]:
        """The resources for which it counts what its pods take."""
        return self.restricted or tuple(self.allocatable)


class Hold(Struct, frozen=True):
    """A Reservation on its node, less what its pods have taken."""

    reservation: ReservationRecord
    pods: int
    left: Resources
    """What it keeps from other pods, including one of `PODS`. It is negative where its pods took more than it has."""
    devices: DeviceAllocation | None

    def available(self, resource: str) -> int:
        """What one more pod of its owners can take."""
        if resource == PODS:
            return self.reservation.allocatable.get(PODS, (self.pods + 1) * UNIT) - self.pods * UNIT
        return max(self.left.get(resource, 0) - self.reservation.withheld.get(resource, 0), 0)


def holds_on(info: NodeInfo, records: Iterable[ReservationRecord]) -> list[Hold]:
    """What these Reservations, which are on the node, still hold."""
    return [hold for record in records if (hold := _hold_of(record, info))]


def _hold_of(record: ReservationRecord, info: NodeInfo) -> Hold | None:
    """None once a Reservation with ``allocateOnce`` has a pod, because its controller then frees the rest."""
    pods = [
        usage
        for usage in info.reserved_pods
        if (taken := usage.reservation)
        and taken.name == record.name
        and (taken.uid == record.uid or not (taken.uid and record.uid))
    ]
    if pods and record.allocate_once:
        return None
    allocated = mask(total(usage.request for usage in pods), record.resource_names)
    devices = allocation_of(record.pod.annotations) or None
    for usage in pods:
        if devices and usage.devices:
            devices = devices.without(usage.devices)
    return Hold(record, len(pods), subtract(record.allocatable, allocated) | {PODS: UNIT}, devices)


def order_of(record: ReservationRecord) -> float:
    """Among Reservations that match, the scheduler takes the one with the lowest order."""
    text = record.labels.get(RESERVATION_ORDER, "")
    return (int(text) if re.fullmatch(r"[+-]?[0-9]{1,18}", text) else 0) or float("inf")


class _SelectorTerm(ApiStruct):
    match_expressions: list[LabelRequirement] = []
    match_fields: list[LabelRequirement] = []


class _SelectorTerms(ApiStruct):
    reservation_selector_terms: list[_SelectorTerm] = []


class _ReservationAffinity(ApiStruct):
    name: str = ""
    required: _SelectorTerms | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    reservation_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []

    def selects(self, record: ReservationRecord, node: Node) -> bool:
        labels = node.labels | record.labels
        if not self.reservation_selector.items() <= labels.items():
            return False
        if self.required is None:
            return True

        def converted(requirements: list[LabelRequirement]) -> tuple[NodeRequirement, ...]:
            return tuple(NodeRequirement(item.key, item.operator, tuple(item.values)) for item in requirements)

        terms = tuple(
            NodeSelectorTerm(converted(term.match_expressions), converted(term.match_fields))
            for term in self.required.reservation_selector_terms
        )
        return NodeSelector(terms).matches(record.name, labels)


class _ExactMatch(ApiStruct):
    resource_names: list[str] = []


class ReservationMatcher:
    """Which Reservations a pod may use."""

    def __init__(self, pod: Pod, request: Resources) -> None:
        self._pod, self._request = pod, request
        self.ignores = pod.labels.get(RESERVATION_IGNORED) == "true"
        """Whether the pod is placed as if there were no Reservations."""
        self.required = bool(pod.annotations.get(RESERVATION_AFFINITY))
        """Whether the pod can only start in a Reservation."""
        self.malformed = ""
        """The annotation that the scheduler cannot parse, if any. It then places the pod nowhere."""
        self._affinity = self._read(RESERVATION_AFFINITY, _ReservationAffinity)
        self._exact = self._read(EXACT_MATCH, _ExactMatch).resource_names

    def _read(self, annotation: str, into: type[Any]) -> Any:
        try:
            return gojson.decode(text, into) if (text := self._pod.annotations.get(annotation)) else into()
        except ValueError:
            self.malformed = annotation
            return into()

    def matches(self, record: ReservationRecord, node: Node) -> bool:
        if not any(owner.matches(self._pod) for owner in record.owners):
            return False
        if self._affinity.name:
            return self._affinity.name == record.name and self._matches_exactly(record)
        taints = (*record.taints, CORDON) if record.unschedulable else record.taints
        return (
            not untolerated(taints, self._affinity.tolerations)
            and self._affinity.selects(record, node)
            and self._matches_exactly(record)
        )

    def _matches_exactly(self, record: ReservationRecord) -> bool:
        for name in self._exact:
            if record.allocatable.get(name) != self._request.get(name):
                return False
            if name not in self._request:
                break  # The scheduler stops at a resource that neither has.
        return True


class _RestrictedOptions(ApiStruct):
    resources: list[str] = []


class _ReservationSpec(ApiStruct):
    template: dict[str, Any] = {}
    owners: tuple[ReservationOwner, ...] = ()
    ttl: str = ""
    expires: Time = None
    pre_allocation: bool = False
    allocate_once: bool | None = None
    allocate_policy: str = ""
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class _ReservationStatus(ApiStruct):
    phase: str = ""
    node_name: str = ""
    allocatable: Quantities = {}


class _Reservation(ApiStruct):
    metadata: Metadata
    spec: _ReservationSpec = field(default_factory=_ReservationSpec)
    status: _ReservationStatus = field(default_factory=_ReservationStatus)


def _expiry(manifest: _Reservation) -> float | None:
    ttl, created = gojson.parse_duration(manifest.spec.ttl), epoch_seconds(manifest.metadata.creation_timestamp)
    if ttl == 0:
        return None
    times = epoch_seconds(manifest.spec.expires), created + ttl / 1e9 if ttl and created else None
    return min((time for time in times if time is not None), default=None)


def _to_record(manifest: _Reservation) -> ReservationRecord:
    meta, spec, status = manifest.metadata, manifest.spec, manifest.status
    node = status.node_name if status.phase == "Available" else ""
    annotations = meta.koordinator_annotations()
    template = POD.read({"metadata": spec.template.get("metadata") or {}, "spec": spec.template.get("spec") or {}})
    allocatable = rounded(with_current_names(parse_resources(status.allocatable)))
    parsed = not any(owner.label_selector and owner.label_selector.error() for owner in spec.owners)
    restricted: tuple[str, ...] = ()
    if spec.allocate_policy == "Restricted":
        options = gojson.decode_or(annotations.get(RESTRICTED_OPTIONS) or "{}", _RestrictedOptions, None)
        parsed = parsed and options is not None
        restricted = tuple(mask(allocatable, options.resources if options else ()) or allocatable)
    return ReservationRecord(
        name=meta.name,
        pod=Pod(
            template.namespace,
            meta.name,
            node,
            labels=template.labels | meta.labels,
            annotations=template.annotations | annotations,
            pod_anti_affinity=template.pod_anti_affinity,
            host_ports=template.host_ports,
        ),
        uid=meta.uid,
        node=node,
        labels=meta.labels,
        allocatable=allocatable,
        withheld=reservation(Node(meta.name, annotations=annotations)).resources,
        owners=spec.owners if parsed else (),
        allocate_once=spec.allocate_once is not False,
        restricted=restricted,
        taints=spec.taints,
        unschedulable=spec.unschedulable or meta.deletion_timestamp is not None,
        pre_allocation=spec.pre_allocation,
        expires=_expiry(manifest),
    )


RESERVATION_KIND = Kind(
    "Reservation", "scheduling.koordinator.sh/v1alpha1", "reservations", _Reservation, ReservationRecord, _to_record
)
