"""Whether workloads start: the answer for a large job, and keeping the answers for pending pods current."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from benchmarks import report
from benchmarks.console import API, PAGES, until
from benchmarks.quotas import quota_path, restored, squeeze
from benchmarks.run import BenchmarkRun
from koordui.core.pods import QUOTA_LABEL
from koordui.sandbox.demo.layout import CARDS
from koordui.sandbox.demo.teams import Team
from koordui.sandbox.resources import Manifest, manifest

JOB_PODS = 1000
CHANGES = 10
_ARCHITECTURE = "kubernetes.io/arch"


def _job(requests: dict[str, str], team: Team | None = None) -> Manifest:
    spec = {
        "schedulerName": "koord-scheduler",
        "restartPolicy": "Never",
        "tolerations": [{"key": CARDS, "operator": "Exists"}],
        "containers": [{"name": "main", "image": "job", "resources": {"limits": requests}}],
    }
    template = {"metadata": {"labels": {QUOTA_LABEL: team.name} if team else {}}, "spec": spec}
    namespace = team.namespace if team else "default"
    return manifest("Job", "benchmark", namespace, spec={"parallelism": JOB_PODS, "template": template})


def answers(run: BenchmarkRun) -> None:
    """The answer for a Job of 1,000 pods, while every NodeMetric reports once a minute"""
    small = {"cpu": "500m", "memory": "1Gi"}
    jobs = {
        "Small pods": _job(small),
        "Small pods in a team's quota": _job(small, run.leaves[0]),
        "Pods of 2 GPU cards": _job(small | {CARDS: "2"}),
    }
    with run.cluster.reporting():
        for name, job in jobs.items():
            ask = partial(run.console.json, "POST", f"{API}/admission/", {"pod": job})
            start = ask()["start"]
            note = ", ".join([f"{start['pods']:,} start", *(blocker["code"] for blocker in start["blockers"])])
            report.duration(f"{name}, REST", report.median(ask, 15), run.target(L=0.3), note)
            paste = partial(
                run.console.post_form, f"{PAGES}/pending/check/", manifest=msgspec.json.encode(job).decode()
            )
            report.duration(f"{name}, pasted into the page", report.median(paste, 15), run.target(L=0.3))


def _pending(run: BenchmarkRun, query: str) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = run.console.json("GET", f"{API}/pending/?{query}")["results"]
    return results


def _time_until_shown(run: BenchmarkRun, query: str, change: Callable[[], object]) -> float:
    """Seconds from the start of a change until the list has another `start` for these workloads."""

    def starts() -> list[object]:
        return [row["start"] for row in _pending(run, query)]

    run.console.wait_until_idle()
    # Otherwise each change would come at the same moment between two ticks of the watcher.
    time.sleep(random.uniform(0, 3))
    before = starts()
    return report.timed(lambda: (change(), until(lambda: starts() != before, 0.05, timeout=60)))


def _report(run: BenchmarkRun, work: str, times: list[float]) -> None:
    report.duration(work, statistics.median(times), run.target(L=2), f"the slowest took {max(times):.1f} s")


def pending(run: BenchmarkRun) -> None:
    """Pending pods kept current, from a change until the list shows what it does to them"""
    rows = _pending(run, "limit=1000")
    report.line("Pending pods", sum(row["count"] for row in rows), "", note=f"in {len(rows):,} workloads")
    blocked = {row["quota"] for row in _pending(run, "cause=quota")}
    teams = [team for team in run.leaves if team.name in blocked][:CHANGES]
    with restored(run, teams):
        times = []
        for team in teams:
            write = partial(run.console.request, "PATCH", f"{quota_path(team)}?confirm=true", squeeze(run, team))
            times.append(_time_until_shown(run, f"quota={team.name}", write))
    if times:
        _report(run, "A quota is changed through REST", times)

    if not (unmatched := _pending(run, "cause=selector&limit=1")):
        return
    client, node = run.cluster.client, run.cluster.machines[0].name
    original = client.get("Node", node)["metadata"]["labels"].get(_ARCHITECTURE)

    def relabel(architecture: str | None) -> None:
        client.patch("Node", node, {"metadata": {"labels": {_ARCHITECTURE: architecture}}})

    query, values = f"quota={unmatched[0]['quota']}", ["arm64", original] * (CHANGES // 2)
    try:
        times = [_time_until_shown(run, query, partial(relabel, value)) for value in values]
    finally:
        relabel(original)
    _report(run, "A node is relabelled, which also waits for the watcher's tick", times)
