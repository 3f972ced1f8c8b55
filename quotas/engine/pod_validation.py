"""Why a new pod is refused: by the API server's own validation, or by Koordinator's validating pod webhook."""

from collections.abc import Iterator, Mapping
from typing import Any

from koordui.core.capabilities import Capability
from koordui.core.pods import Pod
from koordui.core.quantity import UNIT, format_quantity, milli, whole
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Quantities, is_extended, parse_resources
from koordui.core.selectors import LabelRequirement, is_label_value, is_qualified_name
from noderesources.engine.inputs import BATCH, FREE, MID, PRIORITY_CLASS_LABEL, PROD, QOS_LABEL, stated_priority_class
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED
from quotas.engine.pod_webhook import Denied, NewPod
from quotas.engine.records import DEFAULT
from quotas.engine.status import SchedulerState

_RESERVE_POD = "scheduling.koordinator.sh/reserve-pod"
_ALLOWED_CLASSES = {"BE": (BATCH, MID, FREE), "LSR": (PROD,)}
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage")


def validate_as_api_server(pod: NewPod) -> None:
    """Checks the fields that decide where a pod runs, and no others. Raises Denied."""
    for path, container in pod.containers():
        subject = f"the container {container['name']}" if "name" in container else path
        _check_resources(container.get("resources", {}), f"{path}.resources", subject)
    _check_labels(pod.metadata("labels"), "labels")
    _check_labels(pod.spec.get("nodeSelector", {}), "nodeSelector")
    if pod.spec.get("nodeName") and pod.spec.get("schedulingGates"):
        raise _invalid("invalid_pod", "nodeName", "they have both a nodeName and scheduling gates. Remove one of them.")
    for path, reason in _constraint_faults(pod.record()):
        raise _invalid("invalid_pod", path, reason)


def _constraint_faults(pod: Pod) -> Iterator[tuple[str, str]]:
    """The path and the reason for each toleration, affinity and spread constraint that is not valid."""
    for toleration in pod.tolerations:
        if toleration.operator not in ("", "Equal", "Exists"):
            yield "tolerations", f"a toleration has the operator {toleration.operator[:63]!r}. Use Equal or Exists."
        elif toleration.operator == "Exists" and toleration.value:
            yield "tolerations", "a toleration with the operator Exists has a value. Remove it, or use Equal."
        elif toleration.operator != "Exists" and not toleration.key:
            yield "tolerations", "a toleration has no key. Add one, or use the operator Exists to tolerate every taint."
        elif toleration.effect not in ("", *_EFFECTS):
            yield (
                "tolerations",
                f"a toleration has the effect {toleration.effect[:63]!r}. Use {', '.join(_EFFECTS)} or none.",
            )
    if pod.node_affinity and not pod.node_affinity.node_selector_terms:
        yield "affinity.nodeAffinity", "their required node affinity has no nodeSelectorTerms. Add one, or remove it."
    for term in pod.node_affinity.node_selector_terms if pod.node_affinity else ():
        for requirement in term.match_expressions:
            error = LabelRequirement(requirement.key, requirement.operator, list(requirement.values)).error()
            if error and requirement.operator not in ("Gt", "Lt"):
                yield "affinity.nodeAffinity", f"their node affinity is not valid. {error}"
    for path, rules in (
        ("affinity", pod.pod_affinity + pod.pod_anti_affinity),
        ("topologySpreadConstraints", pod.spread),
    ):
        for rule in rules:
            if not rule.topology_key:
                yield path, f"a rule in their {path} has no topologyKey. Add one, such as kubernetes.io/hostname."
            if rule.label_selector and (error := rule.label_selector.error()):
                yield path, f"a labelSelector in their {path} is not valid. {error}"
    if any(constraint.max_skew < 1 for constraint in pod.spread):
        yield "topologySpreadConstraints", "a maxSkew is below 1. Use 1 or more."


def _invalid(code: str, path: str, reason: str) -> Denied:
    return Denied(code, path, f"Kubernetes does not accept these pods, because {reason}")


def _check_resources(resources: Mapping[str, Any], path: str, subject: str) -> None:
    requests, limits = (parse_resources(resources.get(part, {})) for part in ("requests", "limits"))
    for name, request in requests.items():
        limit, huge_pages = limits.get(name), name.startswith("hugepages-")
        extended = is_extended(name)
        asks = f"{subject} requests {format_quantity(request, name)} of {name}"
        if not is_qualified_name(name) or not ("/" in name or huge_pages or name in _STANDARD_RESOURCES):
            reason = f"{asks}, which is not a resource. Use cpu, memory or a full name such as nvidia.com/gpu."
            raise _invalid("invalid_resource", f"{path}.requests", reason)
        if min(request, limit or 0) < 0:
            raise _invalid("invalid_resource", path, f"{subject} has a negative amount of {name}. Use 0 or more.")
        if extended and milli(request) % 1000:
            fix = "To share a card, ask for a percentage, such as koordinator.sh/gpu: 50." if "gpu" in name else ""
            reason = f"{asks}, which must be a whole number. {fix or 'Round it up.'}"
            raise _invalid("invalid_resource", f"{path}.requests", reason)
        if limit is None:
            if extended or huge_pages:
                reason = f"{asks} and has no limit for it. Add a limit that equals the request."
                raise _invalid("limit_missing", f"{path}.limits", reason)
        elif request > limit or (request != limit and (extended or huge_pages)):
            fix = "Make them equal." if extended or huge_pages else "Lower the request or raise the limit."
            reason = f"{asks}, and its limit is {format_quantity(limit, name)}. {fix}"
            raise _invalid("limit_differs", f"{path}.limits", reason)
        if huge_pages and requests.keys().isdisjoint(("cpu", "memory")):
            reason = f"{asks}, but neither cpu nor memory. Add a request for one of them."
            raise _invalid("invalid_resource", f"{path}.requests", reason)


def _check_labels(labels: Mapping[str, str], path: str) -> None:
    for key, value in labels.items():
        if not (is_qualified_name(key) and is_label_value(value)):
            reason = (
                f"{f'{key}={value}'[:400]!r} in their {path} is not a valid label. Use at most 63 letters, digits, "
                "dashes, underscores and dots, and start and end with a letter or a digit."
            )
            raise _invalid("invalid_label", path, reason)


def validate_as_webhook(new: NewPod, state: SchedulerState) -> None:
    """Raises Denied."""
    pod = new.record()
    if _RESERVE_POD in pod.annotations:
        reason = f"only the scheduler may set the annotation {_RESERVE_POD}. Remove it."
        raise _denied("reserve_pod", "annotations", reason)
    if not state.config.manager.has(Capability.QOS_REFUSALS_LOST):
        _check_qos(pod)
    _check_quota(pod, state)
    if state.config.in_effect.validate_pod_device_resource or state.config.manager.has(
        Capability.GPU_REQUESTS_ALWAYS_VALIDATED
    ):
        for path, container in new.containers(["containers"]):
            if reason := _gpu_fault(container.get("resources", {}).get("requests", {})):
                raise _denied("invalid_gpu", f"{path}.resources.requests", reason)


def _denied(code: str, path: str, reason: str, *mentions: str) -> Denied:
    return Denied(code, path, f"Koordinator's pod webhook denies these pods, because {reason}", mentions)


def _check_qos(pod: Pod) -> None:
    qos, request = pod.labels.get(QOS_LABEL, ""), pod.request.with_overhead
    if qos != "BE" and (batch := [name for name in (BATCH_CPU, BATCH_MEMORY) if request.get(name)]):
        reason = (
            f"they request {batch[0]} and their QoS class is not BE. Give them the label {QOS_LABEL}: BE and the "
            f"PriorityClass {BATCH}."
        )
        raise _denied("batch_without_be", "labels", reason)
    tier = stated_priority_class(pod)
    is_known = pod.priority is not None or PRIORITY_CLASS_LABEL in pod.labels
    if is_known and qos in _ALLOWED_CLASSES and tier not in _ALLOWED_CLASSES[qos]:
        priority = (
            f"the priority {tier}" if tier in (PROD, MID, BATCH, FREE) else "a priority outside Koordinator's classes"
        )
        reason = (
            f"the QoS class {qos} cannot be combined with {priority}. Set priorityClassName: "
            f"{_ALLOWED_CLASSES[qos][0]}, or change the label {QOS_LABEL}."
        )
        raise _denied("qos_and_priority", "priorityClassName", reason)
    cpu = request.get("cpu", 0)
    if qos in ("LSR", "LSE") and (not cpu or milli(cpu) % 1000):
        reason = (
            f"a pod of the QoS class {qos} must request whole cores, and they request {format_quantity(cpu, 'cpu')}. "
            f"Request {cpu // UNIT + 1}, or use the QoS class LS."
        )
        raise _denied("whole_cores", "resources.requests", reason)


def _gpu_fault(quantities: Quantities) -> str:
    """The mutating webhook has already turned every request for a GPU into one with a number of cards."""
    requests = {name: whole(amount) for name, amount in parse_resources(quantities).items()}
    if (cards := requests.get(GPU_SHARED)) is None:
        return ""
    if not cards:
        return f"{GPU_SHARED} is 0. Set it to the number of cards, and request {GPU_MEMORY_RATIO}."
    if requests.get("huawei.com/npu-core"):
        return ""
    if bool(requests.get(GPU_MEMORY)) == bool(requests.get(GPU_MEMORY_RATIO)):
        return f"a container must request exactly one of {GPU_MEMORY} and {GPU_MEMORY_RATIO}. Give it one of them."
    uneven = (name for name in (GPU_CORE, GPU_MEMORY_RATIO) if requests.get(name, 0) % cards)
    return next(
        (f"{name} cannot be divided among {cards} cards. Make it a multiple of {cards}." for name in uneven), ""
    )


def webhook_quota(pod: Pod, state: SchedulerState) -> str:
    """The quota that the webhook finds for a pod. Unlike the scheduler, it keeps a label that names no quota."""
    if pod.quota_label or state.config.in_manager.disable_default_quota:
        return pod.quota_label
    if placed := state.tree.place((pod.namespace, "")).quota:
        return placed
    # Only the scheduler has DisableDefaultQuota, so the webhook still goes by the namespace.
    quotas = state.tree.quotas
    if pod.namespace in quotas and quotas[pod.namespace].spec.namespace == pod.namespace:
        return pod.namespace
    return next((quota.name for quota in quotas.values() if pod.namespace in quota.namespaces), DEFAULT)


def _check_quota(pod: Pod, state: SchedulerState) -> None:
    name = webhook_quota(pod, state)
    quota = state.tree.quotas.get(name)
    if quota and quota.is_parent and name != DEFAULT and not state.config.support_parent_quota_submit_pod:
        reason = (
            f"{name} is a parent quota. "
            "Put them in a leaf quota, or turn on the feature gate SupportParentQuotaSubmitPod."
        )
        raise _denied("pods_in_parent", "labels", reason, name)
    if name and not quota and state.config.in_effect.enable_quota_admission:
        reason = f"their label names the quota {name}, which does not exist. Correct the label, or create the quota."
        raise _denied("quota_missing", "labels", reason, name)
