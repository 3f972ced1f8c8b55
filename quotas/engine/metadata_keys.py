"""Labels and annotations that look like Koordinator's, but that it does not read. Nothing else warns of them."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from koordui.core.manifests import Manifest
from koordui.core.pods import PREEMPTIBLE_LABEL, QUOTA_LABEL
from koordui.core.problems import Problem
from noderesources.engine import names
from quotas.engine import records

_SECTIONS = ("labels", "annotations")
_QUOTA_PREFIX = "quota.scheduling.koordinator.sh"
_ON_QUOTAS = dict.fromkeys(records.OWNED_LABELS, "labels") | dict.fromkeys(
    (
        *(key for key in records.OWNED_ANNOTATIONS if key.startswith(_QUOTA_PREFIX)),
        *records.WRITTEN_BACK,
        *(records.TOTAL_RESOURCE, records.RESOURCE_KEYS, f"{_QUOTA_PREFIX}/unschedulable-resource"),
    ),
    "annotations",
)
_ON_PROFILES = {records.TREE_ID: "labels", records.RESOURCE_KEYS: "annotations"}
# The keys of Koordinator v1.5 to v1.8 and its main branch, by what their prefix has before koordinator.sh.
_OTHER_KEYS = {
    "": """binding-admission-bypass blkioQOS core-sched-group-id core-sched-policy cpuBurst cpuQOS evict-policy
        evict-reason evict-trigger eviction-enabled eviction-policy eviction-priority gpu-isolation-provider
        job-created-by memoryQOS networkQOS oom-score-adj oom-score-adj-spec priority priority-class qosClass""",
    "config.": "controller-managed skip-update-resources",
    "descheduler.": "passed-arbitration pod-arbitrating",
    "gang.scheduling.": """groups match-policy min-available mode name network-topology-index network-topology-spec
        timeout total-number waiting-time""",
    "internal.scheduling.": "bind-gang-group-id bind-gang-member-count original-scheduler-name scheduling-hint",
    "kubelet.": "cpu-manager-policy",
    "node.": """be-cpu-shared-pools colocation-strategy cpu-basic-info cpu-bind-policy cpu-normalization-enabled
        cpu-normalization-ratio cpu-reclaim-ratio cpu-shared-pools cpu-topology enable-numa-reservation
        extended-resource-spec gpu-driver-version gpu-model gpu-partition-policy gpu-vendor memory-reclaim-ratio
        mid-static-cpu-reserved-ratio mid-static-memory-reserved-ratio network-bandwidth numa-allocate-strategy
        numa-topology-policy originExtendedAllocatable pod-cpu-allocs raw-allocatable resctrl reservation
        resource-amplification-ratio secondary-device-well-planned system-qos-resource thirdPartyAllocations""",
    "pod.": "is-pre-allocatable mutating-update pre-allocatable-priority replace-resources skip-enhanced-validation",
    "scheduling.": """bind-gang-group-id bind-gang-member-count bind-timestamp device-allocate-hint device-allocated
        device-joint-allocate disable-preemptible eviction-cost exact-match-reservation gpu-minors gpu-partition-spec
        gpu-partitions is-pre-allocation load-estimated-scaling-factors load-estimated-seconds-after-initialized
        load-estimated-seconds-after-pod-scheduled network-topology-selector numa-topology-spec operating-mode
        pre-allocation-required preemption-policy questioned-object-key reservation-affinity reservation-allocated
        reservation-current-owner reservation-ignored reservation-name reservation-node reservation-order
        reservation-owners reservation-resize-allocatable reservation-restricted-options reserve-pod resource-spec
        resource-status scheduler-name scheduling-hint soft-eviction topology-key-to-explain usage-thresholds""",
}
_ELSEWHERE = {
    **{f"{prefix}koordinator.sh/{name}": "" for prefix, keys in _OTHER_KEYS.items() for name in keys.split()},
    **dict.fromkeys((QUOTA_LABEL, PREEMPTIBLE_LABEL, names.NORMALIZATION_ENABLED, *names.RATIO_LABELS), "labels"),
    **dict.fromkeys(("koordinator.sh/qosClass", "koordinator.sh/priority-class"), "labels"),
    **dict.fromkeys((names.COLOCATION_STRATEGY, "node.koordinator.sh/reservation"), "annotations"),
}
"""Each key with its section, which is empty where it is not checked."""
_KNOWN = {records.ELASTIC_QUOTA.name: _ON_QUOTAS, records.QUOTA_PROFILE.name: _ON_PROFILES}
_MAX_WARNINGS = 100


def unread_metadata(manifests: Iterable[Manifest]) -> list[Problem]:
    """A warning for each such key of these objects and their pod templates, up to a limit. Raises Invalid."""
    warnings: list[Problem] = []
    for manifest in manifests:
        for path, keys, section, known in _key_sets(manifest):
            for key in keys:
                if message := unread_key(key, section, known):
                    warnings.append(manifest.problem("unread_metadata", f"{path}.{key[:320]}", message))
                if len(warnings) == _MAX_WARNINGS:
                    return warnings
    return warnings


def unread_key(key: str, section: str, known: Mapping[str, str] = _ON_QUOTAS) -> str:
    """Why a key among a quota's ``labels`` or ``annotations`` has no effect. Empty if it has one, or is a user's."""
    prefix, _, name = key[:320].rpartition("/")
    if key in known:
        if known[key] in ("", section):
            return ""
        return f"Koordinator does not read this among the {section}. Move it to the {known[key]}."
    if "koordinator" not in prefix.lower():
        return ""
    by_name = {other.rpartition("/")[2].lower(): other for other in known}
    meant = [by_name[close] for close in get_close_matches(name.lower(), by_name, 1, 0.8)]
    if meant and known is _ELSEWHERE:
        # Here one name can have several prefixes.
        meant = get_close_matches(key[:320], [other for other in known if other.endswith(meant[0].split("/")[1])], 1, 0)
    # Koordinator's manual has people choose labels such as koordinator.sh/enable-colocation for their own selectors.
    if known is _ELSEWHERE and prefix == "koordinator.sh" and not meant:
        return ""
    return f"Koordinator does not read this {section[:-1]} here." + (f" Did you mean {meant[0]}?" if meant else "")


def _key_sets(manifest: Manifest) -> Iterator[tuple[str, Iterable[str], str, Mapping[str, str]]]:
    """The path, keys and section of each set of labels or annotations, with the keys that Koordinator reads there."""
    content, known = manifest.content(), _KNOWN.get(manifest.kind, _ELSEWHERE)
    for holder in ("metadata", "spec.template.metadata", "spec.jobTemplate.spec.template.metadata"):
        for section in _SECTIONS:
            yield f"{holder}.{section}", _at(content, f"{holder}.{section}"), section, known
    if manifest.kind == records.QUOTA_PROFILE.name:
        yield "spec.quotaLabels", _at(content, "spec.quotaLabels"), "labels", _ON_QUOTAS


def _at(content: Any, path: str) -> Mapping[str, Any]:
    for step in path.split("."):
        content = content.get(step) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}
