"""Whether workloads start: the answer for a large job, and keeping the answers for pending pods current."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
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
CHANGES = 6
EXPLAINING_SECONDS = 15
_ARCHITECTURE = "kubernetes.io/arch"


def _template(requests: dict[str, str], team: Team | None = None, **more: str) -> Manifest:
    spec = {
        "schedulerName": "koord-scheduler",
        "tolerations": [{"key": CARDS, "operator": "Exists"}],
        "containers": [{"name": "main", "image": "job", "resources": {"limits": requests}}],
    }
    labels = {"app": "benchmark"} | ({QUOTA_LABEL: team.name} if team else {})
    return {"metadata": {"labels": labels}, "spec": spec | more}


def _job(requests: dict[str, str], team: Team | None = None, **more: str) -> Manifest:
    spec = {"parallelism": JOB_PODS, "template": _template(requests, team, restartPolicy="Never", **more)}
    return manifest("Job", "benchmark", team.namespace if team else "default", spec=spec)


def _daemon_set(requests: dict[str, str], **more: str) -> Manifest:
    template = _template(requests, None, **more)
    spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "benchmark"}, "spec": spec}


def _time_answer(run: BenchmarkRun, name: str, workload: Manifest, count: int, limit: float | None) -> None:
    ask = partial(run.console.json, "POST", f"{API}/admission/", {"pod": workload})
    start = ask()["start"]
    victims = [f"{len(start['victims']):,} victims"] if start["victims"] else []
    note = ", ".join([f"{start['pods']:,} start", *victims, *(blocker["code"] for blocker in start["blockers"])])
    report.duration(f"{name}, REST", report.median(ask, count), limit, note)


def answers(run: BenchmarkRun) -> None:
    """The answer for a Job of 1,000 pods or a DaemonSet, while every NodeMetric reports once a minute"""
    small, limit = {"cpu": "500m", "memory": "1Gi"}, run.target(L=0.3)
    jobs = {
        "Small pods": _job(small),
        "Small pods in a team's quota": _job(small, run.leaves[0]),
        "Pods of 2 GPU cards": _job(small | {CARDS: "2"}),
    }
    critical = {"priorityClassName": "system-cluster-critical"}
    with run.cluster.reporting():
        for name, job in jobs.items():
            _time_answer(run, name, job, 9, limit)
            paste = partial(
                run.console.post_form, f"{PAGES}/pending/check/", manifest=msgspec.json.encode(job).decode()
            )
            report.duration(f"{name}, pasted into the page", report.median(paste, 9), limit)
        _time_answer(run, "Pods of 2 GPU cards that preempt", _job(small | {CARDS: "2"}, **critical), 5, limit)
        _time_answer(run, "A DaemonSet that preempts", _daemon_set(small | {"cpu": "32"}, **critical), 1, None)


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


def explanations(run: BenchmarkRun) -> None:
    """Why a pending workload waits, while 100 pods a second change. Each read is for another workload"""
    ids = [row["id"] for row in _pending(run, "limit=1000")]
    random.Random(1).shuffle(ids)
    times: dict[str, list[float]] = {API: [], PAGES: []}
    with run.cluster.churning(100):
        for _ in range(4):
            run.console.get(f"{API}/pending/{ids[0]}/")
        end = time.monotonic() + EXPLAINING_SECONDS
        for workload_id, prefix in zip(cycle(ids), cycle(times)):
            times[prefix].append(report.timed(partial(run.console.get, f"{prefix}/pending/{workload_id}/")))
            if time.monotonic() > end:
                break
    report.spread("REST", times[API], run.target(L=0.15))
    report.spread("The page", times[PAGES], run.target(L=0.15))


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
