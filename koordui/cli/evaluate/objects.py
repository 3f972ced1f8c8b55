"""The objects that a set of manifests describes, as the engines' records."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from msgspec.structs import replace

from koordui.core.capabilities import Release
from koordui.core.components import DEPLOYMENT, MANAGER, KoordinatorDeployment
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG, SLO_CONFIG, ConfigMap, ObjectName
from koordui.core.grouping import grouped
from koordui.core.installation import (
    MUTATING_CONFIGURATION,
    MUTATING_WEBHOOKS,
    VALIDATING_CONFIGURATION,
    VALIDATING_WEBHOOKS,
    Components,
    Locations,
    webhook_options,
)
from koordui.core.kinds import Kind, R
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.manifests import Manifest, misspelt_kinds
from koordui.core.namespaces import NAMESPACE
from koordui.core.nodes import NODE, Node
from koordui.core.pods import POD, Pod
from koordui.core.problems import MAX_PROBLEMS, Invalid
from koordui.core.scheduler_profiles import (
    SCHEDULER,
    SchedulerProfile,
    read_profiles,
    scheduler_arguments,
    upgraded_profiles,
)
from noderesources.engine.inputs import NodeInputs, build_inputs
from noderesources.engine.records import DEVICE, NODE_METRIC, TOPOLOGY
from noderesources.engine.scheduling.reservations import RESERVATION_KIND
from noderesources.engine.scheduling.snapshot import snapshot_from
from quotas.engine.admission_inputs import COLOCATION_PROFILE, PRIORITY_CLASS, AdmissionInputs
from quotas.engine.decorators import Decorators
from quotas.engine.demand import DemandKey, PodSelection, demand_key, is_pending
from quotas.engine.enforcement import POLICY_NAME, Enforcement
from quotas.engine.gangs import POD_GROUP
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import SchedulerState
from quotas.engine.workload_manifests import served_versions

KINDS: dict[str, Kind[Any]] = {
    kind.name: kind
    for kind in (
        *(POD, ELASTIC_QUOTA, QUOTA_PROFILE, NODE, NODE_METRIC, DEVICE, TOPOLOGY, CONFIG_MAP, DEPLOYMENT),
        *(NAMESPACE, POD_GROUP, RESERVATION_KIND, PRIORITY_CLASS, COLOCATION_PROFILE),
        *(MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS),
    )
}
_NAMESPACED = {POD.name, ELASTIC_QUOTA.name, QUOTA_PROFILE.name, POD_GROUP.name, CONFIG_MAP.name}
_USUAL_CONFIG_MAPS = (SLO_CONFIG, SCHEDULER_CONFIG)
_WEBHOOK_CONFIGURATIONS = {
    MUTATING_WEBHOOKS.name: MUTATING_CONFIGURATION,
    VALIDATING_WEBHOOKS.name: VALIDATING_CONFIGURATION,
}


def kind_of(manifest: Manifest, config_maps: Collection[str] = _USUAL_CONFIG_MAPS) -> Kind[Any] | None:
    """None for an object that the engines do not read. `config_maps` are the names of the ConfigMaps that they read."""
    if not ((kind := KINDS.get(manifest.kind)) and manifest.is_a(kind)):
        return None
    if kind is CONFIG_MAP:
        return kind if manifest.name in config_maps else None
    if kind is DEPLOYMENT:
        return kind if manifest.name in (MANAGER, SCHEDULER) or _component(manifest) else None
    return kind if _WEBHOOK_CONFIGURATIONS.get(kind.name, manifest.name) == manifest.name else None


def _component(manifest: Manifest) -> KoordinatorDeployment | None:
    with suppress(Invalid):
        if manifest.is_a(DEPLOYMENT) and (deployment := manifest.read(DEPLOYMENT)).app:
            return deployment
    return None


def config_map_names(manifests: Iterable[Manifest]) -> set[str]:
    """The chart's two names, and those that Koordinator's Deployments among the manifests give."""
    components = filter(None, (_component(manifest) for manifest in manifests if manifest.kind == DEPLOYMENT.name))
    return {*_USUAL_CONFIG_MAPS, *(component.config_map.name for component in components if component.config_map)}


def is_workload(manifest: Manifest) -> bool:
    """Whether it is a Job, a Deployment or the like, which creates pods when it is applied."""
    served = served_versions(manifest.api_version, manifest.kind) if manifest.kind != POD.name else ()
    return bool(served) and manifest.api_version in ("", *served) and not kind_of(manifest)


def is_budget_policy(manifest: Manifest) -> bool:
    """Whether it is the policy with which koordui enforces budgets, or its binding."""
    return (
        manifest.kind in ("MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding") and manifest.name == POLICY_NAME
    )


def is_used(manifest: Manifest, config_maps: Collection[str] = _USUAL_CONFIG_MAPS) -> bool:
    return kind_of(manifest, config_maps) is not None or is_workload(manifest)


class ObjectStore:
    """Records by kind and name. A later manifest replaces an earlier one, or a record of `base`."""

    def __init__(
        self, manifests: list[Manifest], base: "ObjectStore | None" = None, later: Iterable[Manifest] = ()
    ) -> None:
        """It also keeps the ConfigMaps that the Deployments among the `later` manifests name. Raises Invalid."""
        self.config_maps: set[str] = base.config_maps if base else config_map_names((*manifests, *later))
        self._records: dict[str, dict[str, Any]] = {name: dict(base._records[name]) if base else {} for name in KINDS}
        self.enforced: Decorators | None = base.enforced if base else None
        """The decorators whose caps are enforced. None if budgets are only reported."""
        self._upgraded_profiles: Mapping[str, SchedulerProfile] | None = None
        problems = list(islice(misspelt_kinds(manifests, KINDS), MAX_PROBLEMS))
        for manifest in manifests:
            if len(problems) < MAX_PROBLEMS and (kind := kind_of(manifest, self.config_maps)):
                try:
                    record = manifest.read(kind)
                except Invalid as error:
                    problems += error.problems
                    continue
                key = f"{record.namespace}/{record.name}" if kind.name in _NAMESPACED else manifest.name
                if kind is CONFIG_MAP:
                    # They are kept in the order in which they were last written.
                    self._records[kind.name].pop(key, None)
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

    def with_records(self, kind: Kind[R], edits: Mapping[str, R | None]) -> "ObjectStore":
        """A copy with other records under these keys. None deletes one."""
        store = ObjectStore([], self)
        edited = {**self._records[kind.name], **edits}
        store._records[kind.name] = {key: record for key, record in edited.items() if record is not None}
        return store

    @cached_property
    def components(self) -> Components:
        return Components.among(self.all(DEPLOYMENT))

    @cached_property
    def locations(self) -> Locations:
        """A ConfigMap that no Deployment names has no namespace here, and so counts in any."""
        return self.components.locations("")

    def config_map_at(self, where: ObjectName) -> ConfigMap | None:
        """The last one of that name. A manifest without a namespace counts as being in the right one."""
        named = (config_map for config_map in reversed(self.all(CONFIG_MAP)) if config_map.name == where.name)
        return next((one for one in named if not where.namespace or one.namespace in ("", where.namespace)), None)

    def policy_config_map(self) -> ConfigMap | None:
        return self.config_map_at(self.locations.policies)

    def policy_data(self) -> dict[str, str]:
        config_map = self.policy_config_map()
        return config_map.data if config_map else {}

    def _scheduler_text(self) -> str | None:
        return self.components.scheduler_text(self.config_map_at(self.locations.scheduler_config))

    def config(self, options: Mapping[str, object]) -> KoordinatorConfig:
        """The configuration in Koordinator's own objects, overridden by `options`. Raises Invalid."""
        mutating = self.get(MUTATING_WEBHOOKS, MUTATING_CONFIGURATION)
        validating = self.get(VALIDATING_WEBHOOKS, VALIDATING_CONFIGURATION)
        found = self.components.options() | scheduler_arguments(self._scheduler_text())
        found |= webhook_options(mutating, validating, self.policy_config_map())
        return KoordinatorConfig().with_options({**found, **options})

    def upgraded(self, old: Release, new: Release) -> "ObjectStore":
        """The same objects, with the scheduler's profiles as an upgrade of the chart leaves them."""
        store = ObjectStore([], self)
        store._upgraded_profiles = upgraded_profiles(self.scheduler_profiles(old), old, new)
        return store

    def scheduler_profiles(self, release: Release) -> Mapping[str, SchedulerProfile]:
        return self._upgraded_profiles or read_profiles(self._scheduler_text(), release)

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
            self.scheduler_profiles(state.config.scheduler),
            state.config,
            now,
        )
        nominated = tuple(pod for pod in self.all(POD) if pod.nominated_node and is_pending(pod))
        inputs = StartInputs(state, snapshot, self.by_key(POD_GROUP), self.fetch_pods, now, nominated=nominated)
        if not self.enforced:
            return inputs
        demand = self.enforced.compute([], self.all(POD), nodes, state.config, now).demand
        return replace(inputs, enforcement=Enforcement(self.enforced, demand))

    def admission_inputs(self, state: SchedulerState) -> AdmissionInputs:
        profiles, classes = self.all(COLOCATION_PROFILE), self.by_key(PRIORITY_CLASS)
        return AdmissionInputs(state, profiles, classes, self._namespace_labels(), self.all(QUOTA_PROFILE))

    def _namespace_labels(self) -> dict[str, dict[str, str]]:
        return {namespace.name: namespace.labels for namespace in self.all(NAMESPACE)}
