"""Finds likely typos that Koordinator would silently accept: in resource names, quantities, labels and annotations."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from typing import Any

from koordui.core.manifests import Manifest
from koordui.core.pods import PREEMPTIBLE_LABEL, QUOTA_LABEL
from koordui.core.problems import MAX_PROBLEMS, Problem
from koordui.core.quantity import UNIT, Quantity, QuantityError, format_quantity, is_bytes, parse_quantity
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, BATCH_RENAMES, MID_CPU, MID_MEMORY, RENAMES
from koordui.core.units import humanize, scaled, unit_of
from noderesources.engine import names
from noderesources.engine.names import GPU_MEMORY_RATIO, PLUGIN_GPU
from quotas.engine import records
from quotas.engine.records import Quota, Spec, quota_from

_KNOWN_RESOURCES = {"cpu", "memory", "ephemeral-storage", "pods", MID_CPU, MID_MEMORY, PLUGIN_GPU, *RENAMES.values()}
_OWN_PREFIXES = ("", "kubernetes.io", "koordinator.sh", "koordinator.io", "koordinator")
_INTENDED_RESOURCES = {name.rpartition("/")[2]: name for name in _KNOWN_RESOURCES} | {
    "gpu": f"{PLUGIN_GPU} (in cards) or {GPU_MEMORY_RATIO} (100 to a card)",
    "core": "cpu",
    "vcpu": "cpu",
    "mem": "memory",
    "ram": "memory",
    "batch-mem": BATCH_MEMORY,
    "batchcpu": BATCH_CPU,
    "nvidia-gpu": PLUGIN_GPU,
}
"""For a name without its prefix, the resource that was probably intended."""


def typos_in_quota(quota: Quota) -> Iterator[Problem]:
    for resource in quota.spec.max | quota.spec.min:
        if intended := _intended_resource(resource):
            field = f"{'max' if resource in quota.spec.max else 'min'}.{resource}"
            message = (
                f"{quota.name} limits {resource}, but pods do not request a resource of that name. "
                f"Did you mean {intended}?"
            )
            yield Problem("suspicious_resource", quota.name, field, message)
    for side, quantities in quota.spec.limits.items():
        for resource, quantity in quantities.items():
            if advice := _quantity_advice(BATCH_RENAMES.get(resource, resource), str(quantity).strip()):
                words = describe_quantity(resource, quantity)
                message = f"The {resource} {side} of {quota.name} is {quantity}, which means {words}. {advice}"
                yield Problem("suspicious_quantity", quota.name, f"{side}.{resource}", message)
    for label in (records.IS_PARENT, records.ALLOW_LENT):
        if (value := quota.spec.labels.get(label, "true")) not in ("true", "false"):
            field = records.FIELD_NAMES[label]
            read = str(getattr(quota, field)).lower()
            message = f"Koordinator reads {value!r} in the label {label} as {read}. Write true or false."
            yield Problem("suspicious_label", quota.name, field, message)


def typos_in_specs(specs: Mapping[str, Spec | None]) -> Iterator[Problem]:
    """`typos_in_quota`, for specs that may be invalid. A typo is often the reason that a change is refused."""
    for name, spec in specs.items():
        with suppress(QuantityError):
            yield from typos_in_quota(quota_from(name, spec)) if spec else ()


def describe_quantity(resource: str, quantity: Quantity) -> str:
    """What a quantity means, such as ``64 bytes`` or ``0.04 cards``. Raises QuantityError."""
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


def _intended_resource(resource: str) -> str:
    if resource in _KNOWN_RESOURCES or resource in BATCH_RENAMES:
        return ""
    # People copy these prefixes from a ResourceQuota.
    name = resource.lower().replace("_", "-").removeprefix("requests.").removeprefix("limits.")
    if name in _KNOWN_RESOURCES:
        return name
    prefix, _, name = name.rpartition("/")
    if prefix in ("nvidia", "nvidia.com", "nvidia.io"):
        return PLUGIN_GPU if name in ("gpu", "gpus") else ""
    if prefix not in _OWN_PREFIXES:
        return ""
    return _INTENDED_RESOURCES.get(name) or _INTENDED_RESOURCES.get(name.removesuffix("s"), "")


def _quantity_advice(resource: str, text: str) -> str:
    """What to write instead, if the quantity is very likely a mistake. Otherwise empty."""
    amount, unit = parse_quantity(text), unit_of(resource).removesuffix("s")
    if amount <= 0:
        return ""
    if is_bytes(resource):
        if amount >= 2**20 * UNIT or not _in_bytes(resource) or text.endswith(("Ki", "k")):
            return ""
        if text.endswith("m"):
            return f"Did you mean {text[:-1]}Mi?"
        number = format_quantity(amount) if text[-1].isalpha() or "e" in text.lower() else text
        return f"Did you mean {number}Gi or {number}Mi?" if number[-1].isdigit() else "Add a unit, such as Gi."
    if not unit:
        return ""
    if text.endswith(("Mi", "Gi", "Ti")):
        return f"{text[-2:]} is a unit of memory."
    if resource == "cpu":
        return f"Did you mean {text[:-1]}m?" if text.endswith("M") else ""
    per_unit = round(1 / scaled(UNIT, resource))
    if per_unit == 1:
        return "Pods request it in whole cards." if amount < UNIT else ""
    # People give round shares, such as a tenth, a quarter or a half, on purpose.
    twentieths, rest = divmod(amount * 20, per_unit * UNIT)
    if twentieths < 2 or (twentieths < 20 and rest):
        intended = amount * per_unit
        written = str(intended // UNIT) if intended % UNIT == 0 else format_quantity(intended)
        return (
            f"This resource counts {per_unit} for each {unit}, so for {humanize(intended, resource)} write {written}."
        )
    return ""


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
# The keys of Koordinator v1.5 to v1.8 and its main branch, grouped by the part of the prefix before koordinator.sh.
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
_ON_OTHER_KINDS = {
    **{f"{prefix}koordinator.sh/{name}": "" for prefix, keys in _OTHER_KEYS.items() for name in keys.split()},
    **dict.fromkeys((QUOTA_LABEL, PREEMPTIBLE_LABEL, names.NORMALIZATION_ENABLED, *names.RATIO_LABELS), "labels"),
    **dict.fromkeys(("koordinator.sh/qosClass", "koordinator.sh/priority-class"), "labels"),
    **dict.fromkeys((names.COLOCATION_STRATEGY, "node.koordinator.sh/reservation"), "annotations"),
}
"""Whether each key belongs in ``labels`` or ``annotations``. Empty means that this is not checked."""
_KEYS_BY_KIND = {records.ELASTIC_QUOTA.name: _ON_QUOTAS, records.QUOTA_PROFILE.name: _ON_PROFILES}


def unread_metadata(manifests: Iterable[Manifest]) -> list[Problem]:
    """Warns about labels and annotations that look like Koordinator's, but that it does not read. Raises Invalid."""
    warnings = (
        manifest.problem("unread_metadata", f"{path}.{key[:320]}", message)
        for manifest in manifests
        for path, keys, section, known in _key_sets(manifest)
        for key in keys
        if (message := _unread_key_message(key, section, known))
    )
    return list(islice(warnings, MAX_PROBLEMS))


def _unread_key_message(key: str, section: str, known: Mapping[str, str]) -> str:
    """Why a key in ``labels`` or ``annotations`` has no effect. Empty if it has one, or is the user's own key."""
    prefix, _, name = key[:320].rpartition("/")
    if key in known:
        if known[key] in ("", section):
            return ""
        return f"Koordinator does not read this key in {section}. Move it to {known[key]}."
    if "koordinator" not in prefix.lower():
        return ""
    by_name = {other.rpartition("/")[2].lower(): other for other in known}
    intended = [by_name[close] for close in get_close_matches(name.lower(), by_name, 1, 0.8)]
    if intended and known is _ON_OTHER_KINDS:
        # The same name can occur under several prefixes, so pick the closest whole key.
        same_name = [other for other in known if other.endswith(intended[0].split("/")[1])]
        intended = get_close_matches(key[:320], same_name, 1, 0)
    # Koordinator's manual has people choose labels such as koordinator.sh/enable-colocation for their own selectors.
    if known is _ON_OTHER_KINDS and prefix == "koordinator.sh" and not intended:
        return ""
    hint = f" Did you mean {intended[0]}?" if intended else ""
    return f"Koordinator does not read this {section[:-1]} here.{hint}"


def _key_sets(manifest: Manifest) -> Iterator[tuple[str, Iterable[str], str, Mapping[str, str]]]:
    """The path, keys and section of each set of labels or annotations, with the keys that Koordinator reads there."""
    content, known = manifest.content(), _KEYS_BY_KIND.get(manifest.kind, _ON_OTHER_KINDS)
    for path in ("metadata", "spec.template.metadata", "spec.jobTemplate.spec.template.metadata"):
        for section in ("labels", "annotations"):
            yield f"{path}.{section}", _mapping_at(content, f"{path}.{section}"), section, known
    if manifest.kind == records.QUOTA_PROFILE.name:
        yield "spec.quotaLabels", _mapping_at(content, "spec.quotaLabels"), "labels", _ON_QUOTAS


def _mapping_at(content: Any, path: str) -> Mapping[str, Any]:
    for step in path.split("."):
        content = content.get(step) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}
