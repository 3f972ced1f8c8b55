"""The simulator's copy of the cluster. It makes the engine's inputs, and sums again only what has changed."""

import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG
from koordui.core.kinds import Kind, R
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.namespaces import NAMESPACE
from koordui.core.nodes import NODE, Node
from koordui.core.pods import POD, Pod
from koordui.core.resources import mask
from koordui.core.scheduler_profiles import read_profiles, scheduler_arguments
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, Manifest
from noderesources.engine.records import DEVICE, NODE_METRIC
from noderesources.engine.scheduling.node_info import NodeInfo, build_node_info
from noderesources.engine.scheduling.reservations import RESERVATION_KIND
from noderesources.engine.scheduling.snapshot import NodeSnapshot
from quotas.engine.admission_inputs import COLOCATION_PROFILE, PRIORITY_CLASS, AdmissionInputs
from quotas.engine.demand import Demand, DemandKey, PodSelection, cluster_total, demand_key, is_pending, sum_demand
from quotas.engine.gangs import POD_GROUP
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import SchedulerState, compute

log = logging.getLogger(__name__)

JOB = "Job"
JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"
_KINDS: dict[str, Kind[Any]] = {
    kind.name: kind
    for kind in (
        *(POD, NODE, NODE_METRIC, DEVICE, RESERVATION_KIND, NAMESPACE, CONFIG_MAP),
        *(ELASTIC_QUOTA, QUOTA_PROFILE, POD_GROUP, PRIORITY_CLASS, COLOCATION_PROFILE),
    )
}
CACHED_KINDS = (*_KINDS, JOB)
_SCHEDULER_CONFIG_KEY = f"{KOORDINATOR_NAMESPACE}/{SCHEDULER_CONFIG}"


class ClusterCache:
    """`store` may be called from any thread. Hold `lock` for everything else, and while you use what it returns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.changed = threading.Event()
        """It is set by a change that could start a pod, but not by the steady drift of the nodes' usage."""
        self.pending: dict[str, Pod] = {}
        self.job_pods: dict[str, dict[str, Pod]] = defaultdict(dict)
        """By the Job's uid, and then by key. Generated pods are not here, since no Job exists for them."""
        self._records: dict[str, dict[str, Any]] = {kind: {} for kind in CACHED_KINDS}
        self._by_node: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._by_demand: dict[DemandKey, dict[str, Pod]] = defaultdict(dict)
        self._infos: dict[str, NodeInfo] = {}
        self._demand: dict[DemandKey, list[Demand]] = {}
        self._state: SchedulerState | None = None
        self._configure()

    def records(self, kind: Kind[R]) -> dict[str, R]:
        return self._records[kind.name]

    @property
    def jobs(self) -> Iterable[Manifest]:
        return self._records[JOB].values()

    def store(self, kind: str, key: str, manifest: Manifest | None) -> None:
        try:
            new: Any = _KINDS[kind].read(manifest) if manifest and kind != JOB else manifest
        except ValueError as error:
            log.warning("The simulator ignores the %s %s, which it cannot read: %s", kind, key, error)
            new = None
        with self.lock:
            old = self._records[kind].pop(key, None)
            if new is not None:
                self._records[kind][key] = new
            if new == old:
                return
            if kind == POD.name:
                self._index(key, old, new)
            elif kind in (NODE.name, NODE_METRIC.name, DEVICE.name):
                self._infos.pop(key, None)
            elif kind == CONFIG_MAP.name and key == _SCHEDULER_CONFIG_KEY:
                self._configure()
            if not self.changed.is_set() and self._is_urgent(old, new, kind):
                self.changed.set()

    def _configure(self) -> None:
        config_map = self.records(CONFIG_MAP).get(_SCHEDULER_CONFIG_KEY)
        text = config_map.data.get(SCHEDULER_CONFIG, "") if config_map else None
        self.config = KoordinatorConfig(node_mutating_webhook=True).with_options(scheduler_arguments(text))
        self.profiles = read_profiles(text)
        self._infos.clear()
        self._demand.clear()

    def _index(self, key: str, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            self._infos.pop(pod.node, None)
            self._demand.pop(demand_key(pod), None)
            for index in self._indexes(pod):
                if pod is new:
                    index[key] = pod
                else:
                    del index[key]

    def _indexes(self, pod: Pod) -> Iterator[dict[str, Pod]]:
        if uid := pod.labels.get(JOB_UID_LABEL):
            yield self.job_pods[uid]
        if not pod.finished:
            yield self._by_demand[demand_key(pod)]
            yield self.pending if is_pending(pod) else self._by_node[pod.node]

    def _is_urgent(self, old: object, new: object, kind: str) -> bool:
        if isinstance(old, Pod) and isinstance(new, Pod):
            return replace(old, unscheduled=new.unscheduled) != new
        if isinstance(old, Node) and isinstance(new, Node):
            # Mid and batch resources change with every report, and matter only to the pods that request them.
            if replace(old, capacity=new.capacity, allocatable=new.allocatable, annotations=new.annotations) != new:
                return True
            wanted = {"pods"}.union(*(pod.request.containers for pod in self.pending.values()))
            return mask(old.allocatable, wanted) != mask(new.allocatable, wanted)
        return kind != NODE_METRIC.name

    def on_nodes(self, names: Collection[str]) -> Mapping[str, list[Pod]]:
        return {name: list(self._by_node[name].values()) for name in names}

    def in_namespaces(self, namespaces: Collection[str] | None, mentioning: str = "") -> Iterable[Pod]:
        keys = [key for key in self._by_demand if namespaces is None or key[0] in namespaces]
        return self._fetch(keys, "assigned")

    def _fetch(self, keys: Sequence[DemandKey], selection: PodSelection) -> list[Pod]:
        assigned = selection == "assigned"
        return [pod for key in keys for pod in self._by_demand.get(key, {}).values() if bool(pod.node) == assigned]

    def _quota_state(self, now: float) -> SchedulerState:
        for key in self._by_demand.keys() - self._demand.keys():
            self._demand[key] = sum_demand(self._by_demand[key].values(), self.config, now)
        demand = (sums for parts in self._demand.values() for sums in parts)
        quotas, nodes = self.records(ELASTIC_QUOTA).values(), self.records(NODE).values()
        self._state = compute(quotas, demand, cluster_total(nodes), self.config, self._state)
        return self._state

    def _namespace_labels(self) -> dict[str, Mapping[str, str]]:
        return {name: namespace.labels for name, namespace in self.records(NAMESPACE).items()}

    def start_inputs(self, now: float) -> StartInputs:
        nodes, devices, metrics = self.records(NODE), self.records(DEVICE), self.records(NODE_METRIC)
        for name, pods in self.on_nodes(nodes.keys() - self._infos.keys()).items():
            reports = devices.get(name), metrics.get(name)
            self._infos[name] = build_node_info(nodes[name], pods, *reports, self.config, self.profiles, now)
        infos, reservations = [self._infos[name] for name in sorted(nodes)], self.records(RESERVATION_KIND).values()
        snapshot = NodeSnapshot(infos, reservations, self, self._namespace_labels(), self.profiles, self.config, now)
        return StartInputs(self._quota_state(now), snapshot, self.records(POD_GROUP), self._fetch, now)

    def admission_inputs(self, now: float) -> AdmissionInputs:
        return AdmissionInputs(
            state=self._quota_state(now),
            colocation_profiles=list(self.records(COLOCATION_PROFILE).values()),
            priority_classes=self.records(PRIORITY_CLASS),
            namespace_labels=self._namespace_labels(),
            quota_profiles=list(self.records(QUOTA_PROFILE).values()),
        )
