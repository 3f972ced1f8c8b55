"""Previewing and changing quotas."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks import report
from benchmarks.console import API, until
from benchmarks.run import BenchmarkRun
from koordui.core.quantity import UNIT, parse_quantity
from koordui.sandbox.demo.teams import Team

EDITS = 30
RELISTS = 3


def quota_path(team: Team) -> str:
    return f"{API}/quotas/{team.name}/"


@contextmanager
def restored(run: BenchmarkRun, teams: list[Team]) -> Iterator[None]:
    client = run.cluster.client
    specs = {team: client.get("ElasticQuota", team.name, team.namespace)["spec"] for team in teams}
    try:
        yield
    finally:
        for team, spec in specs.items():
            client.patch("ElasticQuota", team.name, {"spec": spec}, team.namespace)
        run.console.wait_until_idle()


def squeeze(run: BenchmarkRun, team: Team) -> dict[str, dict[str, str]]:
    """Halves the quota's cpu runtime, which also changes its ancestors' and leaves it using more than its runtime."""
    quota = run.console.json("GET", quota_path(team))
    half = parse_quantity(quota["runtime"]["cpu"]) // 2
    # The min must not rise, since the parent may have none to spare.
    amounts = {"min": min(half, parse_quantity(quota["min"]["cpu"])), "max": half}
    return {side: {"cpu": f"{amount * 1000 // UNIT}m"} for side, amount in amounts.items()}


def _time_edits(run: BenchmarkRun, teams: list[Team], action: Callable[[Team, object], object]) -> list[float]:
    return [report.timed(partial(action, team, squeeze(run, team))) for team in teams]


def previews(run: BenchmarkRun) -> None:
    """Previews"""
    times = _time_edits(
        run,
        run.leaves[:EDITS],
        lambda team, patch: run.console.json("PATCH", quota_path(team) + "?dry_run=true", patch),
    )
    report.duration("A quota change, REST dry run", sorted(times)[len(times) // 2], run.target(M=0.1, L=0.4))


def outside_edits(run: BenchmarkRun) -> None:
    """Quotas edited on the API server"""

    def edit(team: Team, spec: object) -> None:
        before = run.console.json("GET", quota_path(team))["runtime"]
        run.cluster.client.patch("ElasticQuota", team.name, {"spec": spec}, team.namespace)
        until(lambda: run.console.json("GET", quota_path(team))["runtime"] != before, 0.01, timeout=60)

    teams = [team for team in run.leaves[: 3 * EDITS] if run.console.json("GET", quota_path(team))["pods"]][:EDITS]
    with restored(run, teams):
        report.spread("Until REST shows the new runtime", _time_edits(run, teams, edit), run.target(M=0.5))


def writes(run: BenchmarkRun) -> None:
    """Quotas changed through REST, until the response says that the cluster has it"""

    def write(team: Team, patch: object) -> None:
        run.console.request("PATCH", quota_path(team) + "?confirm=true", patch)

    teams = run.leaves[:EDITS]
    with restored(run, teams):
        report.spread("A write", _time_edits(run, teams, write), run.target(M=0.3))
    times: list[float] = []
    for _ in range(RELISTS):
        with restored(run, teams):
            patches, listing = {team: squeeze(run, team) for team in teams}, _relisting(run)
            times += [report.timed(partial(write, team, patches[team])) for team in teams if listing()]
    if times:
        report.spread(f"A write during a relist ({len(times)} of them)", times, run.target(M=0.3))


def _relisting(run: BenchmarkRun) -> Callable[[], bool]:
    """Restart the API server, so that koordui lists again. Returns a test for whether it still lists."""
    state = partial(run.console.json, "GET", f"{API}/")
    run.cluster.plane.api_server.stop()
    until(lambda: state()["error"], 0.1)
    seen = state()["seen"]
    run.cluster.plane.api_server.start()
    until(lambda: not state()["error"], 0.02)
    return lambda: bool(state()["seen"] == seen)
