"""Sums what pods request and what nodes offer, which is all that the quota computation needs of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node, schedulable
from koordui.core.pods import Pod, request_of
from koordui.core.resources import Resources, add_to, total
from quotas.engine.gpu_limits import GpuRequests, gpu_requests_of, merge_gpu_requests

DemandKey = tuple[str, str]
"""A namespace and a quota label, which may be empty. All pods with the same key are charged to the same quota."""
PodSelection = Literal["pending", "assigned"]
FetchPods = Callable[[Sequence[DemandKey], PodSelection], Iterable[Pod]]
"""Returns the pending or the assigned pods with these namespaces and quota labels. Extra pods are ignored."""


class Demand(Struct, gc=False, omit_defaults=True):
    """The sums of the pods with one `DemandKey`, for every resource that they request, limited or not."""

    namespace: str
    label: str = ""
    pods: int = 0
    pending: int = 0
    request: Resources = {}
    used: Resources = {}
    """The part of `request` that belongs to pods with a node."""
    non_preemptible_request: Resources = {}
    non_preemptible_used: Resources = {}
    gpu_requests: list[GpuRequests] = []

    @property
    def key(self) -> DemandKey:
        return self.namespace, self.label


def demand_key(pod: Pod) -> DemandKey:
    return pod.namespace, pod.quota_label


def is_counted(pod: Pod, config: KoordinatorConfig, now: float) -> bool:
    """Whether the pod is charged to its quota. `now` matters only under ``ElasticQuotaIgnoreTerminatingPod``."""
    if pod.deleted is not None and (
        config.in_effect.immediate_ignore_terminating_pod
        or (config.in_effect.ignore_terminating_pod and now > pod.deleted + pod.grace)
    ):
        return False
    return not pod.finished


def is_pending(pod: Pod) -> bool:
    return not pod.node and not pod.finished


def sum_demand(pods: Iterable[Pod], config: KoordinatorConfig, now: float) -> list[Demand]:
    """One `Demand` for each key that has a counted pod. Sum again when one of its pods or the configuration changes."""
    sums: dict[DemandKey, Demand] = {}
    for pod in pods:
        if not is_counted(pod, config, now):
            continue
        key = demand_key(pod)
        demand = sums.get(key) or sums.setdefault(key, Demand(*key))
        request = request_of(pod, config)
        demand.pods += 1
        add_to(demand.request, request)
        if gpus := gpu_requests_of(pod, request):
            demand.gpu_requests = merge_gpu_requests(demand.gpu_requests, gpus)
        if pod.node:
            add_to(demand.used, request)
        else:
            demand.pending += 1
        if not pod.preemptible:
            add_to(demand.non_preemptible_request, request)
            if pod.node:
                add_to(demand.non_preemptible_used, request)
    return list(sums.values())


def demand_of(pod: Pod, count: int, config: KoordinatorConfig) -> Demand:
    """The sums of `count` pods like this one. With a negative `count`, adding them takes such pods away."""
    request = {resource: amount * count for resource, amount in request_of(pod, config).items()}
    used = request if pod.node else {}
    non_preemptible = ({}, {}) if pod.preemptible else (request, used)
    gpus = gpu_requests_of(pod, request_of(pod, config), count)
    return Demand(*demand_key(pod), count, 0 if pod.node else count, request, used, *non_preemptible, gpus)


def merge_demand(parts: Iterable[Demand]) -> list[Demand]:
    """Adds up partial sums, giving one `Demand` for each key."""
    sums: dict[DemandKey, Demand] = {}
    for part in parts:
        demand = sums.get(part.key) or sums.setdefault(part.key, Demand(*part.key))
        demand.pods += part.pods
        demand.pending += part.pending
        add_to(demand.request, part.request)
        add_to(demand.used, part.used)
        add_to(demand.non_preemptible_request, part.non_preemptible_request)
        add_to(demand.non_preemptible_used, part.non_preemptible_used)
        if part.gpu_requests:
            demand.gpu_requests = merge_gpu_requests(demand.gpu_requests, part.gpu_requests)
    return list(sums.values())


def node_share(node: Node) -> Resources:
    """What a node adds to the cluster total. Cordoned and unready nodes count in full."""
    return {} if node.deleting else schedulable(node)


def cluster_total(nodes: Iterable[Node]) -> Resources:
    return total(map(node_share, nodes))
