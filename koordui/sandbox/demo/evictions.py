"""Ends pods as the scheduler does, so that they carry the same marks."""

from koordui.core.gojson import parse_duration
from koordui.core.pods import DISRUPTION_TARGET, POD, Pod
from koordui.core.scheduler_profiles import DEFAULT_SCHEDULER, scheduler_name
from koordui.sandbox.client import Client
from koordui.sandbox.demo.nodes import timestamp
from quotas.engine import revoking
from quotas.engine.amounts import fits
from quotas.engine.evictions import BY_SCHEDULER
from quotas.engine.start.inputs import StartInputs


def preemption_message(inputs: StartInputs, preemptor: Pod | None) -> str:
    """Only job preemption names the preemptor."""
    scheduler = scheduler_name(preemptor) if preemptor else DEFAULT_SCHEDULER
    profile = inputs.nodes.profiles.get(scheduler)
    if preemptor and profile and profile.coscheduling.enable_preemption:
        names = f"preemptor: {preemptor.key}, triggerPod: {preemptor.key}"
        return f"{scheduler}: preempting to accommodate higher priority pods, {names}"
    return f"{scheduler}: preempting to accommodate a higher priority pod"


def preempt(client: Client, pod: Pod, message: str, now: float) -> None:
    mark = {"type": DISRUPTION_TARGET, "status": "True", "reason": BY_SCHEDULER, "message": message}
    conditions = client.get(POD.name, pod.name, pod.namespace)["status"].get("conditions", [])
    others = [condition for condition in conditions if condition["type"] != DISRUPTION_TARGET]
    status = {"conditions": [*others, mark | {"lastTransitionTime": timestamp(now)}]}
    client.patch_status(POD.name, pod.name, status, pod.namespace)
    client.delete(POD.name, pod.name, pod.namespace)


def evict(client: Client, pod: Pod) -> None:
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
    client.request("POST", POD.path(pod.namespace, f"{pod.name}/eviction"), eviction)


class Revoker:
    """Chooses pods of the quotas that have been over their runtime for ``delayEvictTime``."""

    def __init__(self) -> None:
        self._over_since: dict[str, float] = {}

    def victims(self, inputs: StartInputs) -> list[Pod]:
        state, now = inputs.quotas, inputs.now
        over = (name for name, status in state.statuses.items() if not fits(status.used, status.runtime))
        self._over_since = {name: self._over_since.get(name, now) for name in over}
        delay = (parse_duration(state.config.delay_evict_time) or 0) / 1e9
        due = {name for name, since in self._over_since.items() if now - since >= delay}
        self._over_since |= dict.fromkeys(due, now)
        keys = [demand.key for demand in state.demand if state.tree.place(demand.key).quota in due]
        return [pod for pods in revoking.victims(state, inputs.fetch(keys, "assigned"), now).values() for pod in pods]
