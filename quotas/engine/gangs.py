"""Which gang a pod belongs to, and that gang's settings, which come from its PodGroup or from its pods."""

import re
from collections.abc import Mapping

from msgspec import Struct, field

from koordui.core import gojson
from koordui.core.kinds import ApiStruct, Kind, Metadata
from koordui.core.pods import NETWORK_TOPOLOGY_SPEC, Pod

POD_GROUP_LABEL = "pod-group.scheduling.sigs.k8s.io"
GANG_ANNOTATION = "gang.scheduling.koordinator.sh/name"
MIN_AVAILABLE_LABEL = f"{POD_GROUP_LABEL}/min-available"
MIN_AVAILABLE = "gang.scheduling.koordinator.sh/min-available"
ONCE_SATISFIED, ONLY_WAITING, WAITING_AND_RUNNING = "once-satisfied", "only-waiting", "waiting-and-running"
_NAME_LABELS = (POD_GROUP_LABEL, f"{POD_GROUP_LABEL}/name")
_MODE = "gang.scheduling.koordinator.sh/mode"
_GROUPS = "gang.scheduling.koordinator.sh/groups"
_MATCH_POLICY = "gang.scheduling.koordinator.sh/match-policy"
_MATCH_POLICY_ALIAS = f"{POD_GROUP_LABEL}/match-policy"


class PodGroup(Struct, frozen=True, gc=False, omit_defaults=True):
    namespace: str
    name: str
    min_member: int = 0
    annotations: dict[str, str] = {}
    """Only Koordinator's annotations are kept."""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class Gang(Struct, frozen=True, gc=False):
    key: str
    """``namespace/name``."""
    min_member: int
    strict: bool
    """A strict gang gives up the nodes that it has found as soon as one of its pods finds none."""
    match_policy: str
    group: tuple[str, ...]
    """The keys of the gangs that must start together, sorted."""
    needs_network_topology: bool


def gang_in(labels: Mapping[str, str], annotations: Mapping[str, str]) -> str:
    return next(filter(None, map(labels.get, _NAME_LABELS)), "") or annotations.get(GANG_ANNOTATION, "")


def gang_name(pod: Pod) -> str:
    """Empty if the pod belongs to no gang."""
    return gang_in(pod.labels, pod.annotations)


def gang_of(key: str, pod: Pod | None, pod_groups: Mapping[str, PodGroup], default_match_policy: str) -> Gang | None:
    """The gang that `pod` is a member of. None if nothing defines it, in which case its pods are never scheduled."""
    if pod_group := pod_groups.get(key):
        min_member, annotations = pod_group.min_member, pod_group.annotations
    elif pod and not pod.labels.get(POD_GROUP_LABEL):
        text = pod.labels.get(MIN_AVAILABLE_LABEL) or pod.annotations.get(MIN_AVAILABLE, "")
        if not re.fullmatch(r"[-+]?[0-9]{1,9}", text):
            return None
        min_member, annotations = int(text), pod.annotations
    else:
        return None
    policy = annotations.get(_MATCH_POLICY) or annotations.get(_MATCH_POLICY_ALIAS)
    group = gojson.decode_or(annotations.get(_GROUPS, ""), list[str], None)
    return Gang(
        key=key,
        min_member=min_member,
        strict=annotations.get(_MODE) != "NonStrict",
        match_policy=policy if policy in (ONCE_SATISFIED, ONLY_WAITING, WAITING_AND_RUNNING) else default_match_policy,
        group=tuple(sorted({key, *(group or ())})),
        needs_network_topology=bool(annotations.get(NETWORK_TOPOLOGY_SPEC)),
    )


class _PodGroupSpec(ApiStruct):
    min_member: int = 0


class _PodGroup(ApiStruct):
    metadata: Metadata
    spec: _PodGroupSpec = field(default_factory=_PodGroupSpec)


def _to_record(group: _PodGroup) -> PodGroup:
    meta = group.metadata
    alias = {key: value for key, value in meta.annotations.items() if key == _MATCH_POLICY_ALIAS}
    return PodGroup(
        meta.namespace or "default", meta.name, group.spec.min_member, meta.koordinator_annotations() | alias
    )


POD_GROUP = Kind("PodGroup", "scheduling.sigs.k8s.io/v1alpha1", "podgroups", _PodGroup, PodGroup, _to_record)
