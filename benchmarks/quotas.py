"""Previewing and changing quotas."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks import report
from benchmarks.console import API, until
from benchmarks.run import BenchmarkRun
from koordui.core.quantity import UNIT, parse_quantity
from koordui.core.resources import Quantities
from koordui.core.yaml_documents import dump_yaml
from koordui.sandbox import programs
from koordui.sandbox.client import concurrently
from koordui.sandbox.demo.teams import Team
from quotas.engine.manifests import quota_manifest
from quotas.engine.records import IS_PARENT, PARENT, ROOT, Spec

EDITS = 30
RELISTS = 3
IMPORTED = 300
SHAPES: dict[str, Callable[[int], int | None]] = {
    "departments of 49 teams": lambda number: number - number % 50 if number % 50 else None,
    "a binary tree": lambda number: (number - 1) // 2 if number else None,
    "chains that are 30 deep": lambda number: number - 1 if number % 30 else None,
}
"""The number of each quota's parent. It is lower than the quota's own, since kubectl needs parents to come first."""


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


def new_quotas(prefix: str, count: int, parent_of: Callable[[int], int | None]) -> dict[str, Spec]:
    """A tree in which each leaf has a min of one cpu, and each parent the sum of its children's."""
    mins = [0] * count
    for number in reversed(range(count)):
        if (parent := parent_of(number)) is not None:
            mins[parent] += mins[number] or 1
    specs = {}
    for number, assigned in enumerate(mins):
        parent = parent_of(number)
        labels = {PARENT: ROOT if parent is None else f"{prefix}-{parent}", IS_PARENT: str(assigned > 0).lower()}
        limits: list[Quantities] = [{"cpu": str(assigned or 1)}, {"cpu": str(count), "memory": "512Gi"}]
        specs[f"{prefix}-{number}"] = Spec("default", limits[0], limits[1], labels)
    return specs


@contextmanager
def _removed_afterwards(run: BenchmarkRun, specs: dict[str, Spec]) -> Iterator[bytes]:
    """Yields the quotas' manifests."""
    client = run.cluster.client

    def count() -> int:
        return int(run.console.json("GET", f"{API}/quotas/?limit=1")["count"])

    before = count()
    try:
        yield dump_yaml([quota_manifest(name, spec) for name, spec in specs.items()]).encode()
        until(lambda: count() == before + len(specs), 0.25)
    finally:
        present = {quota["metadata"]["name"] for quota in client.list("ElasticQuota", "default")}
        concurrently(lambda name: client.delete("ElasticQuota", name, "default"), present & specs.keys())
    until(lambda: count() == before, 0.25)
    run.console.wait_until_idle()


def _time_kubectl(run: BenchmarkRun, manifests: bytes) -> float:
    """koordui is suspended meanwhile, or it would take CPU from kubectl to record each write."""
    kubectl = [programs.find("kubectl"), "--kubeconfig", run.cluster.plane.kubeconfig]
    kubectl += ["--cache-dir", run.console.folder / "kubectl"]
    subprocess.run([*kubectl, "explain", "elasticquotas"], check=True, stdout=subprocess.DEVNULL)
    with ExitStack() as resuming:
        for process in run.console.processes():
            process.suspend()
            resuming.callback(process.resume)
        apply = [*kubectl, "apply", "-f", "-"]
        return report.timed(lambda: subprocess.run(apply, input=manifests, check=True, stdout=subprocess.DEVNULL))


def imports(run: BenchmarkRun) -> None:
    """New quotas from one YAML file, until the cluster has them all"""
    for number, (shape, parent_of) in enumerate(SHAPES.items()):
        with _removed_afterwards(run, new_quotas(f"applied-{number}", IMPORTED, parent_of)) as manifests:
            baseline = _time_kubectl(run, manifests)
        with _removed_afterwards(run, new_quotas(f"imported-{number}", IMPORTED, parent_of)) as manifests:
            seconds = report.timed(partial(run.console.post_yaml, f"{API}/import/?confirm=true", manifests))
        report.duration(f"kubectl apply: {IMPORTED} in {shape}", baseline)
        report.duration("The same through REST", seconds, baseline / 1.5)
