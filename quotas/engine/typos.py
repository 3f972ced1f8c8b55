"""What a quantity means, and values that are valid but surely not what their author meant."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from koordui.core.manifests import Manifest
from koordui.core.pods import PREEMPTIBLE_LABEL, QUOTA_LABEL
from koordui.core.problems import Problem
from koordui.core.quantity import UNIT, Quantity, QuantityError, format_quantity, is_bytes, parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, BATCH_RENAMES, GPU, MID_CPU, MID_MEMORY, RENAMES
from koordui.core.units import humanize, scaled, unit_of
from noderesources.engine import names
from quotas.engine import records
from quotas.engine.records import Quota, Spec, quota_from

_BOOLEANS = {records.IS_PARENT: "is_parent", records.ALLOW_LENT: "allow_lent"}
_NVIDIA_GPU = "nvidia.com/gpu"
_KNOWN_RESOURCES = {"cpu", "memory", "ephemeral-storage", "pods", MID_CPU, MID_MEMORY, _NVIDIA_GPU, *RENAMES.values()}
_OWN_PREFIXES = ("", "kubernetes.io", "koordinator.sh", "koordinator.io", "koordinator")
_MEANT = {name.rpartition("/")[2]: name for name in _KNOWN_RESOURCES} | {
    "gpu": f"{_NVIDIA_GPU} (in cards) or {GPU} (100 to a card)",
    "core": "cpu",
    "vcpu": "cpu",
    "mem": "memory",
    "ram": "memory",
    "batch-mem": BATCH_MEMORY,
    "batchcpu": BATCH_CPU,
    "nvidia-gpu": _NVIDIA_GPU,
}
"""By a name without its prefix, the resource that pods request."""


def typos_in_quota(quota: Quota) -> Iterator[Problem]:
    for resource in quota.spec.max | quota.spec.min:
        if meant := _meant_resource(resource):
            field = f"{'max' if resource in quota.spec.max else 'min'}.{resource}"
            message = f"{quota.name} limits {resource}, which pods do not request by that name. Did you mean {meant}?"
            yield Problem("suspicious_resource", quota.name, field, message)
    for side, quantities in (("min", quota.spec.min), ("max", quota.spec.max)):
        for resource, quantity in quantities.items():
            if doubt := _doubt(BATCH_RENAMES.get(resource, resource), str(quantity).strip()):
                words = describe_quantity(resource, quantity)
                message = f"The {resource} {side} of {quota.name} is {quantity}, which means {words}. {doubt}"
                yield Problem("suspicious_quantity", quota.name, f"{side}.{resource}", message)
    for label, field in _BOOLEANS.items():
        if (value := quota.spec.labels.get(label, "true")) not in ("true", "false"):
            read = str(getattr(quota, field)).lower()
            message = f"Koordinator reads {value!r} in the label {label} as {read}. Write true or false."
            yield Problem("suspicious_label", quota.name, field, message)


def typos_in_specs(specs: Mapping[str, Spec | None]) -> Iterator[Problem]:
    """For a change that may be refused, since a typing mistake is often the reason."""
    for name, spec in specs.items():
        with suppress(QuantityError):
            yield from typos_in_quota(quota_from(name, spec)) if spec else ()


def describe_quantity(resource: str, quantity: Quantity) -> str:
    """Such as ``64 bytes`` or ``0.04 cards``. Raises QuantityError."""
    resource, amount = BATCH_RENAMES.get(resource, resource), parse_quantity(quantity)
    if is_bytes(resource) and not _in_bytes(resource):
        return humanize(amount, "")
    words = humanize(amount, resource)
    if words.endswith(" B"):
        return f"{humanize(amount, '')} {'byte' if amount == UNIT else 'bytes'}"
    return f"less than 0.001 {unit_of(resource)}".rstrip() if amount > 0 and words.split()[0] == "0" else words


def _in_bytes(resource: str) -> bool:
    """Other vendors count their devices' memory in units of their own."""
    return is_bytes(resource) and (resource in _KNOWN_RESOURCES or "/" not in resource)


def _meant_resource(resource: str) -> str:
    if resource in _KNOWN_RESOURCES or resource in BATCH_RENAMES:
        return ""
    # A ResourceQuota's names have these beginnings.
    name = resource.lower().replace("_", "-").removeprefix("requests.").removeprefix("limits.")
    if name in _KNOWN_RESOURCES:
        return name
    prefix, _, name = name.rpartition("/")
    if prefix in ("nvidia", "nvidia.com", "nvidia.io"):
        return _NVIDIA_GPU if name in ("gpu", "gpus") else ""
    return _MEANT.get(name) or _MEANT.get(name.removesuffix("s"), "") if prefix in _OWN_PREFIXES else ""


def _doubt(resource: str, text: str) -> str:
    """What to write instead, if the quantity is in all likelihood a mistake."""
    amount, thing = parse_quantity(text), unit_of(resource).removesuffix("s")
    if amount <= 0:
        return ""
    if is_bytes(resource):
        if amount >= 2**20 * UNIT or not _in_bytes(resource) or text.endswith(("Ki", "k")):
            return ""
        if text.endswith("m"):
            return f"Did you mean {text[:-1]}Mi?"
        number = format_quantity(amount) if text[-1].isalpha() or "e" in text.lower() else text
        return f"Did you mean {number}Gi or {number}Mi?" if number[-1].isdigit() else "Add a unit, such as Gi."
    if not thing:
        return ""
    if text.endswith(("Mi", "Gi", "Ti")):
        return f"{text[-2:]} is a unit of memory."
    if resource == "cpu":
        return f"Did you mean {text[:-1]}m?" if text.endswith("M") else ""
    parts = round(1 / scaled(UNIT, resource))
    if parts == 1:
        return "Pods request it in whole cards." if amount < UNIT else ""
    # Round shares, such as a tenth, a quarter or a half, are what people do give on purpose.
    twentieths, rest = divmod(amount * 20, parts * UNIT)
    if twentieths < 2 or (twentieths < 20 and rest):
        meant = amount * parts
        written = str(meant // UNIT) if meant % UNIT == 0 else format_quantity(meant)
        return f"One {thing} is {parts}, so for {humanize(meant, resource)} write {written}."
    return ""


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
_KEYS_BY_KIND = {records.ELASTIC_QUOTA.name: _ON_QUOTAS, records.QUOTA_PROFILE.name: _ON_PROFILES}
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
    content, known = manifest.content(), _KEYS_BY_KIND.get(manifest.kind, _ELSEWHERE)
    for holder in ("metadata", "spec.template.metadata", "spec.jobTemplate.spec.template.metadata"):
        for section in _SECTIONS:
            yield f"{holder}.{section}", _at(content, f"{holder}.{section}"), section, known
    if manifest.kind == records.QUOTA_PROFILE.name:
        yield "spec.quotaLabels", _at(content, "spec.quotaLabels"), "labels", _ON_QUOTAS


def _at(content: Any, path: str) -> Mapping[str, Any]:
    for step in path.split("."):
        content = content.get(step) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}
