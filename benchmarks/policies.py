"""Previewing a node policy, and rolling it out in control mode."""

from functools import partial

from benchmarks import report
from benchmarks.console import API, until
from benchmarks.run import BenchmarkRun

POLICY = f"{API}/node-policies/colocation/"


def previews(run: BenchmarkRun) -> None:
    """Node policy previews"""
    stored = run.console.json("GET", POLICY)
    times = [
        report.timed(
            partial(run.console.request, "PUT", POLICY + "?dry_run=true", stored | {"midUnallocatedPercent": percent})
        )
        for percent in range(31, 42)
    ]
    report.duration("A policy that moves every node, REST dry run", sorted(times)[len(times) // 2], run.target(L=0.5))


def _agreed(run: BenchmarkRun) -> bool:
    colocation = run.console.json("GET", f"{API}/node-policies/")["results"][0]
    return bool(colocation["agreeing"] == colocation["nodes"])


def _roll_out(run: BenchmarkRun) -> float:
    """From the request until koordui has seen every Node come back from the API server with its new values."""
    stored = run.console.json("GET", POLICY)
    changed = stored | {"midUnallocatedPercent": 100 - stored["midUnallocatedPercent"]}

    def roll_out() -> None:
        run.console.request("PUT", POLICY + "?confirm=true", changed)
        until(partial(_agreed, run), 0.25)

    run.cluster.refresh_metrics()
    until(partial(_agreed, run), 1)
    run.console.wait_until_idle()
    return report.timed(roll_out)


def control(run: BenchmarkRun) -> None:
    """Rolling a policy out to every Node, in control mode"""
    run.console.request("PATCH", f"{API}/?confirm=true", {"mode": "control"})
    report.duration("At the default rate limit", _roll_out(run), run.target(M=7))
    run.console.stop()
    run.console.start(KOORDUI_NODE_WRITES_PER_SECOND="0")
    report.duration("With the rate limit lifted", _roll_out(run), run.target(L=33))
