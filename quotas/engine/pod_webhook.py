"""Koordinator's mutating pod webhook: colocation profiles, the affinity of quota trees, and GPU requests."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from koordui.core.capabilities import Capability
from koordui.core.kinds import ApiStruct
from koordui.core.namespaces import NAMESPACE_NAME_LABEL
from koordui.core.pods import POD, Pod
from koordui.core.problems import Problem
from koordui.core.quantity import milli, parse_quantity, whole
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY
from koordui.core.scheduler_profiles import DEFAULT_SCHEDULER
from noderesources.engine.inputs import BATCH, MID, QOS_LABEL, priority_class
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED
from quotas.engine.admission_inputs import AdmissionInputs, ColocationProfile, PriorityClass
from quotas.engine.profiles import tree_of
from quotas.engine.strategic_merge import UnsupportedPatch, merge_patch

_TRANSLATIONS = {BATCH: {"cpu": BATCH_CPU, "memory": BATCH_MEMORY}, MID: {"cpu": MID_CPU, "memory": MID_MEMORY}}


class Denied(Exception):
    """An admission plug-in or a webhook refuses the pod."""

    def __init__(self, code: str, path: str, message: str, mentions: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.problem = Problem(code, "", path, message, mentions)


class _EditedSpec(ApiStruct):
    """msgspec reads the text "null" as an absent object. It must not do so for the objects that are edited here."""

    resources: dict[str, Any] = {}
    affinity: dict[str, dict[str, dict[str, Any] | list[Any]]] = {}


class EditablePod(ApiStruct):
    """The shape that a `NewPod`'s manifest must have, besides the one that `POD` reads."""

    spec: _EditedSpec


@dataclass
class NewPod:
    """A pod on its way through the API server. Each step edits the manifest in place."""

    manifest: dict[str, Any]
    """`POD` can read it, and it is an `EditablePod`."""
    notes: list[Problem] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def spec(self) -> dict[str, Any]:
        spec: dict[str, Any] = self.manifest["spec"]
        return spec

    def metadata(self, part: str) -> dict[str, str]:
        """The ``labels`` or the ``annotations``."""
        values: dict[str, str] = self.manifest["metadata"].setdefault(part, {})
        return values

    def containers(self, parts: Sequence[str] = ("initContainers", "containers")) -> Iterator[tuple[str, Any]]:
        """The path and the manifest of each container."""
        for part in parts:
            yield from ((f"{part}[{index}]", container) for index, container in enumerate(self.spec.get(part, ())))

    def record(self) -> Pod:
        return POD.read(self.manifest)

    def set_priority(self, chosen: PriorityClass) -> None:
        self.spec.update(priority=chosen.value, preemptionPolicy=chosen.preemption_policy)
        if chosen.name:
            self.spec["priorityClassName"] = chosen.name


def mutate_pod(pod: NewPod, inputs: AdmissionInputs) -> None:
    """Raises Denied."""
    _apply_profiles(pod, inputs)
    _add_tree_affinity(pod, inputs)
    if inputs.state.config.manager.has(Capability.GPU_REQUEST_REWRITE):
        _rewrite_gpus(pod)


# ClusterColocationProfiles


def _apply_profiles(pod: NewPod, inputs: AdmissionInputs) -> None:
    """The profiles are chosen by the labels that the pod arrives with, and applied in the order of their names."""
    by_name = sorted(inputs.colocation_profiles, key=lambda profile: profile.name)
    matching = [profile for profile in by_name if _matches(profile, pod, inputs)]
    for profile in matching:
        if _is_applied(profile, pod) and (changes := list(_apply_profile(profile, pod, inputs))):
            message = f"The ClusterColocationProfile {profile.name} {_in_a_sentence(changes)}."
            pod.notes.append(Problem("colocation_profile", "", "", message))
    keeps_resources = inputs.state.config.profiles_keep_resources or any(
        profile.keeps_resources for profile in matching
    )
    if matching and not keeps_resources:
        _translate_resources(pod, matching[-1].name)


def _matches(profile: ColocationProfile, pod: NewPod, inputs: AdmissionInputs) -> bool:
    """The webhook treats a selector that is not valid as one that matches."""
    of_pods, of_namespaces = profile.spec.selector, profile.spec.namespace_selector
    if of_pods and not of_pods.error() and not of_pods.matches(pod.metadata("labels")):
        return False
    if not of_namespaces or of_namespaces.error():
        return True
    namespace = pod.manifest["metadata"]["namespace"]
    if namespace not in inputs.namespace_labels and of_namespaces.label_keys - {NAMESPACE_NAME_LABEL}:
        pod.unchecked.append(f"the labels of the namespace {namespace}")
        message = (
            f"The ClusterColocationProfile {profile.name} rewrites these pods if it selects their namespace. "
            f"koordui does not know the namespace {namespace}, and assumes that it has no labels."
        )
        pod.notes.append(Problem("colocation_profile", "", "", message))
    return of_namespaces.matches(inputs.labels_of(namespace))


def _is_applied(profile: ColocationProfile, pod: NewPod) -> bool:
    """A profile that changes only some pods is applied if it changes at least half of them."""
    probability = profile.spec.probability
    if not (match := re.fullmatch(r"([-+]?[0-9]{1,10})%?", str(100 if probability is None else probability))):
        message = (
            f"Koordinator's pod webhook fails on these pods, because the probability of the ClusterColocationProfile "
            f"{profile.name} is not a number. Set it to a percentage, such as 50%."
        )
        raise Denied("invalid_profile", "", message)
    percent = int(match[1])
    if 0 < percent < 100:
        pod.unchecked.append(f"which pods the ClusterColocationProfile {profile.name} picks")
        message = (
            f"The ClusterColocationProfile {profile.name} rewrites about {percent}% of these pods, at random. "
            f"The answer assumes that it rewrites {'all' if percent >= 50 else 'none'} of them."
        )
        pod.notes.append(Problem("colocation_profile", "", "", message))
    return percent >= 50


def _apply_profile(profile: ColocationProfile, pod: NewPod, inputs: AdmissionInputs) -> Iterator[str]:
    """Yields what it changes."""
    spec = profile.spec
    labels, annotations = pod.metadata("labels"), pod.metadata("annotations")
    old_labels, old_annotations = dict(labels), dict(annotations)
    labels.update(spec.labels)
    annotations.update(spec.annotations)
    for values, mapping in ((labels, spec.label_keys_mapping), (annotations, spec.annotation_keys_mapping)):
        for source, target in mapping.items():
            values[target] = values.get(source, "")
    labels.update({key: labels[key] + suffix for key, suffix in spec.label_suffixes.items() if key in labels})
    if spec.qos_class:
        labels[QOS_LABEL] = spec.qos_class
    if spec.koordinator_priority is not None:
        labels["koordinator.sh/priority"] = str(spec.koordinator_priority)
    if changed := [f"{key}={value}" for key, value in labels.items() if old_labels.get(key) != value]:
        yield f"labels the pods {', '.join(changed)}"
    if changed := [key for key, value in annotations.items() if old_annotations.get(key) != value]:
        yield f"annotates the pods with {', '.join(changed)}"
    if spec.scheduler_name not in ("", pod.spec["schedulerName"]):
        pod.spec["schedulerName"] = spec.scheduler_name
        yield f"sends the pods to {spec.scheduler_name}"
    if spec.priority_class_name not in ("", pod.spec.get("priorityClassName")):
        _set_priority_class(profile, pod, inputs)
        yield f"gives the pods the PriorityClass {spec.priority_class_name}"
    if spec.patch and _patch(profile.name, spec.patch, pod):
        yield "patches the pods"


def _set_priority_class(profile: ColocationProfile, pod: NewPod, inputs: AdmissionInputs) -> None:
    name = profile.spec.priority_class_name
    if chosen := inputs.priority_class(name):
        pod.set_priority(chosen)
    elif inputs.priority_classes:
        message = (
            f"Koordinator's pod webhook fails on these pods, because the ClusterColocationProfile {profile.name} names "
            f"the PriorityClass {name}, which does not exist. Create it, or correct the profile."
        )
        raise Denied("priority_class_missing", "", message)
    else:
        pod.spec["priorityClassName"] = name
        pod.spec.pop("priority", None)


def _patch(profile: str, patch: dict[str, Any], pod: NewPod) -> bool:
    """Returns whether the patch changed the pod."""
    try:
        patched = merge_patch(pod.manifest, patch)
        msgspec.convert(patched, EditablePod)
        if POD.read(patched).key != pod.record().key:
            raise UnsupportedPatch
    except (ValueError, RecursionError):
        pod.unchecked.append(f"the patch of the ClusterColocationProfile {profile}")
        return False
    patched["metadata"].setdefault("namespace", "default")
    patched["spec"].setdefault("schedulerName", DEFAULT_SCHEDULER)
    changed, pod.manifest = patched != pod.manifest, patched
    return changed


def _translate_resources(pod: NewPod, profile: str) -> None:
    tier = priority_class(pod.record())
    amounts = [
        container.get("resources", {}).get(part, {})
        for _, container in pod.containers()
        for part in ("requests", "limits")
    ]
    translated = {}
    for name, new_name in _TRANSLATIONS.get(tier, {}).items():
        for quantities in (*amounts, pod.spec.get("overhead", {})):
            if name in quantities:
                quantity = quantities.pop(name)
                quantities[new_name] = str(milli(parse_quantity(quantity))) if name == "cpu" else quantity
                translated[name] = new_name
    if translated:
        message = (
            f"The ClusterColocationProfile {profile} matches these pods and their priority is {tier}, so Koordinator's "
            f"pod webhook turns their {' and '.join(translated)} into {' and '.join(translated.values())}."
        )
        pod.notes.append(Problem("colocation_profile", "", "resources", message))


def _in_a_sentence(parts: list[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]


# Quota trees


def _add_tree_affinity(pod: NewPod, inputs: AdmissionInputs) -> None:
    """Keeps the pod on the nodes of its quota's tree."""
    if not inputs.state.config.in_manager.multi_quota_tree:
        return
    record, quotas = pod.record(), inputs.state.tree.quotas
    listing = (quota for quota in quotas.values() if record.namespace in quota.namespaces)
    quota = quotas.get(record.quota_label or record.namespace) or next(listing, None)
    if not quota or not quota.tree:
        return
    profile = next((profile for profile in inputs.quota_profiles if tree_of(profile) == quota.tree), None)
    if not profile or not (selector := profile.node_selector):
        return
    requirements = [{"key": key, "operator": "In", "values": [value]} for key, value in selector.match_labels.items()]
    requirements += msgspec.to_builtins(selector.match_expressions)
    node_affinity = pod.spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = node_affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    required["nodeSelectorTerms"] = [
        term | {"matchExpressions": [*term.get("matchExpressions", ()), *requirements]}
        for term in required.get("nodeSelectorTerms") or [{}]
    ]
    message = (
        f"{quota.name} belongs to a quota tree, so Koordinator's pod webhook adds a node affinity that keeps these "
        f"pods on the nodes of the ElasticQuotaProfile {profile.name}."
    )
    pod.notes.append(Problem("tree_affinity", "", "affinity", message, (quota.name,)))


# GPUs


def _rewrite_gpus(pod: NewPod) -> None:
    """Init containers are left as they are."""
    for _, container in pod.containers(["containers"]):
        resources = container.get("resources", {})
        requests, added = resources.get("requests", {}), {}
        if requests.keys().isdisjoint((GPU, GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO)):
            continue
        if not resources.get("limits") and (GPU in requests or GPU_SHARED not in requests):
            message = (
                "Koordinator's pod webhook fails on a container that requests a GPU and has no limits. "
                "Give the GPU a limit that equals the request."
            )
            raise Denied("limit_missing", "resources.limits", message)
        if GPU in requests:
            percent = whole(parse_quantity(requests.pop(GPU)))
            resources["limits"].pop(GPU, None)
            added = {GPU_CORE: str(percent), GPU_MEMORY_RATIO: str(percent)}
            message = (
                f"Koordinator's pod webhook turns {GPU}: {percent} into {GPU_CORE}: {percent} and {GPU_MEMORY_RATIO}: "
                f"{percent}. A quota limits these pods only if its max has the new names."
            )
            pod.notes.append(Problem("gpu_renamed", "", "resources", message))
        if GPU_SHARED not in requests:
            added[GPU_SHARED] = str(_shared_cards(requests | added))
        requests.update(added)
        resources.setdefault("limits", {}).update(added)


def _shared_cards(requests: Mapping[str, Any]) -> int:
    """The webhook divides the memory ratio even if only the cores ask for whole cards, which then gives 0."""
    ratio = whole(parse_quantity(requests.get(GPU_MEMORY_RATIO, 0)))
    percent = ratio if GPU_MEMORY_RATIO in requests else whole(parse_quantity(requests.get(GPU_CORE, 0)))
    return ratio // 100 if percent > 100 and percent % 100 == 0 else 1
