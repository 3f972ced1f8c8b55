"""The objects that a set of manifests describes, as the engines' records."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG, SLO_CONFIG
from koordui.core.grouping import grouped
from koordui.core.installation import DEPLOYMENT, MANAGER, component_options
from koordui.core.kinds import Kind, R
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.manifests import Manifest, misspelt_kinds
from koordui.core.namespaces import NAMESPACE
from koordui.core.nodes import NODE, Node
from koordui.core.pods import POD, Pod
from koordui.core.problems import MAX_PROBLEMS, Invalid
from koordui.core.scheduler_profiles import SCHEDULER, read_profiles, scheduler_arguments
from noderesources.engine.inputs import NodeInputs, build_inputs
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY
from noderesources.engine.scheduling.reservations import RESERVATION_KIND
from noderesources.engine.scheduling.snapshot import snapshot_from
from quotas.engine.demand import DemandKey, PodSelection, demand_key, is_pending
from quotas.engine.gangs import POD_GROUP
from quotas.engine.pod_webhook import COLOCATION_PROFILE, PRIORITY_CLASS, AdmissionInputs
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import SchedulerState
from quotas.engine.workload_manifests import served_versions

KINDS: dict[str, Kind[Any]] = {
    kind.name: kind
    for kind in (
        *(POD, ELASTIC_QUOTA, QUOTA_PROFILE, NODE, NODE_METRIC, DEVICE, TOPOLOGY, CONFIG_MAP, DEPLOYMENT),
        *(NAMESPACE, POD_GROUP, RESERVATION_KIND, PRIORITY_CLASS, COLOCATION_PROFILE),
    )
}
_NAMESPACED = {POD.name, ELASTIC_QUOTA.name, QUOTA_PROFILE.name, POD_GROUP.name}
_KOORDINATOR_OBJECTS = {CONFIG_MAP.name: (SLO_CONFIG, SCHEDULER_CONFIG), DEPLOYMENT.name: (MANAGER, SCHEDULER)}


def kind_of(manifest: Manifest) -> Kind[Any] | None:
    """None for an object that the engines do not read."""
    kind, names = KINDS.get(manifest.kind), _KOORDINATOR_OBJECTS.get(manifest.kind)
    return kind if kind and manifest.is_a(kind) and (names is None or manifest.name in names) else None


def is_workload(manifest: Manifest) -> bool:
    """Whether it is a Job, a Deployment or the like, which creates pods when it is applied."""
    served = served_versions(manifest.api_version, manifest.kind) if manifest.kind != POD.name else ()
    return bool(served) and manifest.api_version in ("", *served) and not kind_of(manifest)


def is_used(manifest: Manifest) -> bool:
    return kind_of(manifest) is not None or is_workload(manifest)


class ObjectStore:
    """Records by kind and name. A later manifest replaces an earlier one, or a record of `base`."""

    def __init__(self, manifests: list[Manifest], base: "ObjectStore | None" = None) -> None:
        """Raises Invalid."""
        self._records: dict[str, dict[str, Any]] = {name: dict(base._records[name]) if base else {} for name in KINDS}
        problems = list(islice(misspelt_kinds(manifests, KINDS), MAX_PROBLEMS))
        for manifest in manifests:
            if len(problems) < MAX_PROBLEMS and (kind := kind_of(manifest)):
                try:
                    record = manifest.read(kind)
                except Invalid as error:
                    problems += error.problems
                    continue
                key = f"{record.namespace}/{record.name}" if kind.name in _NAMESPACED else manifest.name
                self._records[kind.name][key] = record
        if problems:
            raise Invalid(problems)

    def all(self, kind: Kind[R]) -> list[R]:
        return list(self._records[kind.name].values())

    def by_key(self, kind: Kind[R]) -> Mapping[str, R]:
        return self._records[kind.name]

    def get(self, kind: Kind[R], key: str) -> R | None:
        record: R | None = self._records[kind.name].get(key)
        return record

    def policy_data(self) -> dict[str, str]:
        config_map = self.get(CONFIG_MAP, SLO_CONFIG)
        return config_map.data if config_map else {}

    def config(self, options: Mapping[str, object]) -> KoordinatorConfig:
        """The configuration in Koordinator's own objects, overridden by `options`. Raises Invalid."""
        config_map = self.get(CONFIG_MAP, SCHEDULER_CONFIG)
        found = component_options(self.all(DEPLOYMENT)) | (scheduler_arguments(config_map) if config_map else {})
        return KoordinatorConfig().with_options({**found, **options})

    def pods_by_node(self) -> dict[str, list[Pod]]:
        return grouped((pod.node, pod) for pod in self.all(POD))

    def node_inputs(self) -> list[NodeInputs]:
        pods, get = self.pods_by_node(), self.get
        return [
            build_inputs(node, pods.get(name, ()), get(NODE_METRIC, name), get(DEVICE, name), get(TOPOLOGY, name))
            for name, node in sorted(self._records[NODE.name].items())
        ]

    def fetch_pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> list[Pod]:
        return [pod for key in keys for pod in self._unfinished_pods.get((key, selection == "assigned"), ())]

    @cached_property
    def _unfinished_pods(self) -> dict[tuple[DemandKey, bool], list[Pod]]:
        return grouped(((demand_key(pod), bool(pod.node)), pod) for pod in self.all(POD) if not pod.finished)

    def start_inputs(self, state: SchedulerState, nodes: list[Node], now: float) -> StartInputs:
        """`nodes` are the store's own, or what a policy makes of them."""
        snapshot = snapshot_from(
            nodes,
            self.all(POD),
            self.by_key(DEVICE),
            self.by_key(NODE_METRIC),
            self.all(RESERVATION_KIND),
            self._namespace_labels(),
            read_profiles(self.get(CONFIG_MAP, SCHEDULER_CONFIG), state.config.scheduler),
            state.config,
            now,
        )
        nominated = tuple(pod for pod in self.all(POD) if pod.nominated_node and is_pending(pod))
        return StartInputs(state, snapshot, self.by_key(POD_GROUP), self.fetch_pods, now, nominated=nominated)

    def admission_inputs(self, state: SchedulerState) -> AdmissionInputs:
        profiles, classes = self.all(COLOCATION_PROFILE), self.by_key(PRIORITY_CLASS)
        return AdmissionInputs(state, profiles, classes, self._namespace_labels(), self.all(QUOTA_PROFILE))

    def _namespace_labels(self) -> dict[str, dict[str, str]]:
        return {namespace.name: namespace.labels for namespace in self.all(NAMESPACE)}
