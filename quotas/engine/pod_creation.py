"""What the API server does with a new pod: defaults, the Priority plug-in, Koordinator's webhooks and validation."""

from contextlib import suppress

from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.quantity import format_quantity
from koordui.core.resources import GPU, parse_resources
from koordui.core.scheduler_profiles import DEFAULT_SCHEDULER
from noderesources.engine.names import COLOCATED_RESOURCES, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine.admission_inputs import AdmissionInputs, PriorityClass
from quotas.engine.pod_validation import validate_as_api_server, validate_as_webhook, webhook_quota
from quotas.engine.pod_webhook import Denied, NewPod, mutate_pod
from quotas.engine.records import ADMISSION, BUILT_IN, resource_annotation
from quotas.engine.workloads import QuotaAdmission

_EXEMPT_LABEL = "control-plane"
"""The chart keeps Koordinator's pod webhooks away from the namespaces that have this label."""
_ADMITTED_RESOURCES = (
    *(prefix + name for prefix in ("", "requests.") for name in ("cpu", "memory", "ephemeral-storage")),
    *(*COLOCATED_RESOURCES, PLUGIN_GPU, GPU, GPU_SHARED, GPU_MEMORY_RATIO),
)
"""Quota admission skips a quota whose max has none of these."""


def create_pod(pod: NewPod, inputs: AdmissionInputs) -> Problem | None:
    """Edits the pod into what the API server would store. Returns the refusal, if there is one."""
    has_webhooks = _has_webhooks(pod.manifest["metadata"]["namespace"], inputs)
    if "runtimeClassName" in pod.spec and "overhead" not in pod.spec:
        pod.unchecked.append(f"the overhead and nodes of the RuntimeClass {pod.spec['runtimeClassName']}")
    _set_defaults(pod)
    try:
        _resolve_priority(pod, inputs)
        if has_webhooks:
            mutate_pod(pod, inputs)
            # The API server runs its defaults and its own plug-ins again after a webhook.
            _set_defaults(pod)
            _resolve_priority(pod, inputs)
        validate_as_api_server(pod)
        if has_webhooks:
            validate_as_webhook(pod, inputs.state)
    except Denied as denied:
        return denied.problem
    return None


def quota_admission(pod: Pod, inputs: AdmissionInputs) -> QuotaAdmission | None:
    """What the webhook checks the pod against under ``EnableQuotaAdmission``. None if it checks nothing."""
    state = inputs.state
    name = webhook_quota(pod, state)
    applies = state.config.in_effect.enable_quota_admission and _has_webhooks(pod.namespace, inputs)
    if not applies or name in BUILT_IN or name not in state.statuses:
        return None
    status = state.statuses[name]
    limit = maximum = parse_resources(status.quota.spec.max)
    with suppress(ValueError):
        limit = resource_annotation(status.quota.spec.annotations.get(ADMISSION, "")) or maximum
    if maximum.keys().isdisjoint(_ADMITTED_RESOURCES):
        return None
    written = pod.replaced if pod.replaced and state.config.in_effect.evaluation_transform_pod else pod.request
    request = written.read_by(state.config.manager).with_overhead
    checked = {
        resource: amount for resource, amount in request.items() if amount and resource in maximum.keys() & limit
    }
    return QuotaAdmission(name, checked, limit, status.child_request)


def _has_webhooks(namespace: str, inputs: AdmissionInputs) -> bool:
    return _EXEMPT_LABEL not in inputs.labels_of(namespace)


def _set_defaults(pod: NewPod) -> None:
    pod.spec["schedulerName"] = pod.spec.get("schedulerName") or DEFAULT_SCHEDULER
    for _, container in pod.containers():
        if limits := container.get("resources", {}).get("limits"):
            container["resources"]["requests"] = limits | container["resources"].get("requests", {})
    if limits := pod.spec.get("resources", {}).get("limits"):
        # A missing pod-level request is what the containers request, or else the pod-level limit.
        requested = pod.record().request.containers
        summed = {name: format_quantity(requested[name], name) for name in ("cpu", "memory") if name in requested}
        pod.spec["resources"]["requests"] = limits | summed | pod.spec["resources"].get("requests", {})


def _resolve_priority(pod: NewPod, inputs: AdmissionInputs) -> None:
    """Where the classes are not known, a priority that the manifest states is believed."""
    record, classes = pod.record(), inputs.priority_classes or {}
    name = str(pod.spec.get("priorityClassName", ""))
    defaults = (found for found in classes.values() if found.global_default)
    default = min(defaults, key=lambda found: found.value, default=PriorityClass(""))
    chosen = inputs.priority_class(name) if name else default
    if not chosen and classes:
        message = f"The PriorityClass {name} does not exist. Create it, or correct the priorityClassName."
        raise Denied("priority_class_missing", "priorityClassName", message)
    if not chosen:
        if record.priority is None:
            pod.unchecked.append(f"the PriorityClass {name}")
        return
    stated = {"priority": record.priority, "preemptionPolicy": pod.spec.get("preemptionPolicy")}
    for key, value in (("priority", chosen.value), ("preemptionPolicy", chosen.preemption_policy)):
        if stated[key] not in (None, value) and (classes or name):
            source = f"the PriorityClass {chosen.name} gives" if chosen.name else "pods without a PriorityClass get"
            message = (
                f"Kubernetes does not accept these pods, because they set {key}: {stated[key]}, and {source} {value}. "
                f"Remove {key}, and name a PriorityClass that has the value you want."
            )
            raise Denied("priority_differs", key, message)
    if chosen.name and not name:
        message = f"These pods name no PriorityClass, so they get the cluster's default, {chosen.name}."
        pod.notes.append(Problem("default_priority", "", "priorityClassName", message))
    pod.set_priority(chosen)
    pod.spec.update({key: value for key, value in stated.items() if value is not None})
