"""The records that decide how the API server and Koordinator's webhooks admit a new pod."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, Kind, Metadata
from koordui.core.namespaces import NAMESPACE_NAME_LABEL
from koordui.core.selectors import Selector
from noderesources.engine.inputs import BATCH, FREE, MID, PROD
from quotas.engine.records import QuotaProfile
from quotas.engine.status import SchedulerState

PREEMPT_LOWER_PRIORITY = "PreemptLowerPriority"
_SKIP_RESOURCES = "config.koordinator.sh/skip-update-resources"


class PriorityClass(Struct, frozen=True, gc=False, omit_defaults=True):
    name: str
    value: int = 0
    global_default: bool = False
    preemption_policy: str = PREEMPT_LOWER_PRIORITY


_SYSTEM_CLASSES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}
_CHART_CLASSES = {PROD: 9000, MID: 7000, BATCH: 5000, FREE: 3000}


class ColocationProfileSpec(Struct, frozen=True, rename="camel", omit_defaults=True):
    selector: Selector | None = None
    namespace_selector: Selector | None = None
    probability: int | str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    label_keys_mapping: dict[str, str] = {}
    annotation_keys_mapping: dict[str, str] = {}
    label_suffixes: dict[str, str] = {}
    scheduler_name: str = ""
    qos_class: str = ""
    priority_class_name: str = ""
    koordinator_priority: int | None = None
    patch: dict[str, Any] | None = None


class ColocationProfile(Struct, frozen=True, omit_defaults=True):
    name: str
    spec: ColocationProfileSpec = field(default_factory=ColocationProfileSpec)
    keeps_resources: bool = False
    """Whether it has the annotation that stops the translation of cpu and memory."""


class AdmissionInputs(Struct, frozen=True):
    """What the API server and Koordinator's webhooks read when a pod is created."""

    state: SchedulerState
    colocation_profiles: Sequence[ColocationProfile] = ()
    priority_classes: Mapping[str, PriorityClass] | None = None
    """By name. None if koordui cannot read them. Every cluster has some, so an empty mapping means the same."""
    namespace_labels: Mapping[str, Mapping[str, str]] = {}
    quota_profiles: Sequence[QuotaProfile] = ()

    def priority_class(self, name: str) -> PriorityClass | None:
        """A list without Kubernetes' own classes was written by hand, so the chart's classes are assumed as well."""
        classes = self.priority_classes or {}
        assumed = _SYSTEM_CLASSES | (_CHART_CLASSES if classes.keys().isdisjoint(_SYSTEM_CLASSES) else {})
        return classes.get(name) or (PriorityClass(name, assumed[name]) if name in assumed else None)

    def labels_of(self, namespace: str) -> dict[str, str]:
        return {**self.namespace_labels.get(namespace, {}), NAMESPACE_NAME_LABEL: namespace}


class _PriorityClass(ApiStruct):
    metadata: Metadata
    value: int = 0
    global_default: bool = False
    preemption_policy: str | None = None


class _ClusterColocationProfile(ApiStruct):
    metadata: Metadata
    spec: ColocationProfileSpec = field(default_factory=ColocationProfileSpec)


def _priority_class_record(stored: _PriorityClass) -> PriorityClass:
    policy = stored.preemption_policy or PREEMPT_LOWER_PRIORITY
    return PriorityClass(stored.metadata.name, stored.value, stored.global_default, policy)


def _profile_record(stored: _ClusterColocationProfile) -> ColocationProfile:
    return ColocationProfile(stored.metadata.name, stored.spec, _SKIP_RESOURCES in stored.metadata.annotations)


PRIORITY_CLASS = Kind(
    "PriorityClass", "scheduling.k8s.io/v1", "priorityclasses", _PriorityClass, PriorityClass, _priority_class_record
)
COLOCATION_PROFILE = Kind(
    "ClusterColocationProfile",
    "config.koordinator.sh/v1alpha1",
    "clustercolocationprofiles",
    _ClusterColocationProfile,
    ColocationProfile,
    _profile_record,
)
