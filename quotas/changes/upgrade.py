"""The upgrade preview of a cluster in the mirror. It shows every node and quota, so it needs a cluster-wide role."""

from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from koordui.cluster.models import Cluster
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.scheduler_profiles import upgraded_profiles
from koordui.web.errors import RequestRefused
from noderesources import snapshot as node_snapshot
from noderesources.changes import preview as policy_preview
from quotas import snapshot
from quotas.changes.preview import MirroredCluster, QuotaChangePreview, summarize
from quotas.engine.demand import Demand, demand_of, is_counted, merge_demand
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import SchedulerState, compute
from quotas.engine.upgrade import ReleaseDifferences, assess_upgrade
from quotas.engine.workloads import Workload, group_pods


class UpgradePreview(Struct):
    """REST returns this as it is."""

    release: ReleaseDifferences
    harms: list[Problem]
    warnings: list[Problem]
    nodes: policy_preview.PolicyChangePreview
    quotas: QuotaChangePreview


def preview_upgrade(cluster: Cluster, version: str) -> UpgradePreview:
    """Raises Invalid for a version that the cluster cannot be upgraded to."""
    config = cluster.config.upgraded(version)
    if not snapshot.knows_starts(cluster):
        message = f"koordui has not yet read all of {cluster.name}, so it cannot preview an upgrade. Try again shortly."
        raise RequestRefused(409, [Problem("not_synced", cluster.name, "", message)])
    impact = assess_upgrade(MirroredCluster(cluster), _UpgradedCluster(cluster, config))
    validation, nodes = impact.assessment.validation, policy_preview.summarize(impact.nodes)
    quotas = summarize(impact.plan, impact.quotas, None)
    return UpgradePreview(impact.differences, validation.harms, validation.warnings, nodes, quotas)


class _UpgradedCluster(MirroredCluster):
    """The stored sums of pods are for the present release, so this corrects them for the pods that differ."""

    def __init__(self, cluster: Cluster, config: KoordinatorConfig) -> None:
        super().__init__(cluster)
        self.present, self.config = self.config, config

    @cached_property
    def _differing_pods(self) -> list[Pod]:
        return list(snapshot.release_dependent_pods(self.cluster))

    def demand(self) -> Iterable[Demand]:
        corrections = [
            demand_of(pod, count, config)
            for pod in self._differing_pods
            for count, config in ((-1, self.present), (1, self.config))
            if is_counted(pod, config, self.now)
        ]
        return merge_demand([*self.snapshot.demand, *corrections]) if corrections else self.snapshot.demand

    def scheduler_state(self) -> SchedulerState:
        return compute(self.quotas, self.demand(), self.snapshot.state.total, self.config)

    def start_inputs(self, state: SchedulerState) -> StartInputs:
        inputs = self.snapshot.start_inputs
        profiles = upgraded_profiles(inputs.nodes.profiles, self.present.scheduler, self.config.scheduler)
        hosts = {pod.node for pod in self._differing_pods}
        nodes = node_snapshot.snapshot_under(self.cluster, inputs.nodes, self.config, profiles, hosts)
        return replace(inputs, quotas=state, nodes=nodes)

    def starting_workloads(self) -> Iterable[Workload]:
        """All the pending ones, because a release can matter to any of them."""
        return group_pods(self.pods([sums.key for sums in self.snapshot.demand if sums.pending], "pending"))
