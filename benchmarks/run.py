"""The cluster and the koordui that every benchmark of a run uses."""

import random
from dataclasses import dataclass
from functools import cached_property

from benchmarks import report
from benchmarks.cluster import BenchmarkCluster
from benchmarks.console import RunningKoordui
from koordui.sandbox.demo.teams import FIXED_TEAMS, Team
from koordui.sandbox.resources import CUSTOM_RESOURCES, RESOURCES

MIRRORED = ("Node", "Pod", "PriorityClass", *CUSTOM_RESOURCES)


@dataclass
class BenchmarkRun:
    size: str
    cluster: BenchmarkCluster
    console: RunningKoordui

    def target(self, **targets: float) -> float | None:
        """The target for this run's size, if it has one."""
        return targets.get(self.size)

    def baseline(self, kind: str, count: int = 5) -> float:
        """Seconds for the API server to send the whole list, as uncompressed JSON that nobody decodes."""
        return report.median(lambda: self.cluster.client.read(RESOURCES[kind].path(), 120), count)

    @cached_property
    def leaves(self) -> list[Team]:
        """Quotas to edit and read, in a seeded order. The demo's fixed teams are used only if there are no others."""
        teams = self.cluster.layout.teams
        leaves = [team for team in teams[len(FIXED_TEAMS) :] or teams if not team.is_parent]
        return random.Random(self.cluster.size.seed).sample(leaves, len(leaves))
