"""Reading over HTTP: beside the API server's lists, while pods change, and by many at once."""

import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import report
from benchmarks.console import API, PAGES
from benchmarks.paths import TREE, WHOLE_CLUSTER, Paths
from benchmarks.run import BenchmarkRun

NODES = f"{API}/nodes/?ordering=-mid_cpu&selector=kubernetes.io/os=linux&state=active&limit=100"
READERS = 20
READ_SECONDS = 0.15
MIN_TURNS, MAX_TURNS = 4, 22
SHOWN = 8
PAUSE_SECONDS = {"S": 1.5, "M": 2, "L": 4}
"""By then, koordui has stored the pods that changed and computed their effect."""


def lists(run: BenchmarkRun) -> None:
    """The quota tree and a page of nodes, beside the API server's own lists"""
    for kind, work, path, factor in (
        ("ElasticQuota", "Whole quota tree with its values", TREE, run.target(M=12, L=12)),
        ("Node", "A sorted, filtered page of 100 nodes", NODES, run.target(L=10)),
    ):
        peer, own = run.baseline(kind), report.median(partial(run.console.get, path), 31)
        report.duration(f"API server, list of every {kind}", peer)
        report.duration(work, own, factor and peer / factor, f"{peer / own:.1f} times as fast")
        if path == TREE and (limit := run.target(M=0.008, L=0.03)):
            report.duration("The same, against a quarter of Headlamp's time with its cache", own, limit)


def _label(path: str) -> str:
    return path.replace(API, "REST ").replace(PAGES, "page ")


def _in_turns(reads: dict[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """So that each read meets every phase of the background work. The first two turns only warm the processes."""
    turns: list[list[float]] = []
    end = time.monotonic() + seconds
    while len(turns) < MIN_TURNS or (len(turns) < MAX_TURNS and time.monotonic() < end):
        turns.append([report.timed(read) for read in reads.values()])
    return dict(zip(reads, map(list, zip(*turns[2:], strict=True)), strict=True))


def _report(title: str, times: dict[str, list[float]]) -> None:
    """A line for all the reads together, and one for each read that is among the slowest or misses the target."""
    slowest_first = sorted(times, key=lambda label: -report.p95(times[label]))
    missed = sum(report.p95(own) > READ_SECONDS for own in times.values())
    every = [seconds for own in times.values() for seconds in own]
    report.spread(f"{title}: {len(times)} reads, {len(every) // len(times)} times each", every, READ_SECONDS)
    report.line("  Reads whose own p95 misses the target", missed, "", 0)
    for label in slowest_first[: max(missed, SHOWN)]:
        report.spread(f"  {label}", times[label], READ_SECONDS)


def after_a_pod(run: BenchmarkRun) -> None:
    """Reads that depend on pods, each time just after some have changed"""
    paths = Paths(run)
    chosen = [
        *(f"{API}/quotas/{paths.team}/derivation/", f"{PAGES}/quotas/{paths.team}/runtime/", f"{API}/findings/"),
        *(f"{API}/pods/?search=worker-7", f"{API}/pods/?search=nothing", f"{PAGES}/quotas/{paths.top}/pods/"),
    ]
    times: dict[str, list[float]] = {path: [] for path in chosen}
    for _ in range(7):
        with run.cluster.churning(20):
            time.sleep(0.2)
        time.sleep(PAUSE_SECONDS[run.size])
        for path in chosen:
            times[path].append(report.timed(partial(run.console.get, path)))
    for path in chosen:
        report.duration(_label(path), statistics.median(times[path][2:]), 0.05)


def churn(run: BenchmarkRun) -> None:
    """Every page and REST read, while 100 pods a second change"""
    paths = Paths(run)
    with paths.subtree_editor() as lead, paths.of_a_schedule() as scheduled, run.cluster.churning(100) as load:
        groups = {
            "An admin": (run.console, [*paths.in_cluster(), *scheduled, *paths.of_the_last_change()], 75),
            "The editor of a subtree": (lead, paths.in_subtree(), 25),
            "Whole-cluster downloads and previews": (run.console, WHOLE_CLUSTER, 0),
        }
        for title, (console, own, seconds) in groups.items():
            _report(title, _in_turns({_label(path): partial(console.get, path) for path in own}, seconds))
    report.line("Pods changed a second", load.achieved, "")


def readers(run: BenchmarkRun) -> None:
    """Twenty readers at once, who never pause, over every page and REST read"""
    paths, end = Paths(run).in_cluster(), time.monotonic() + 15

    def read(reader: int) -> list[float]:
        turns = itertools.islice(itertools.cycle(paths), reader * len(paths) // READERS, None)
        due = itertools.takewhile(lambda _: time.monotonic() < end, turns)
        return [report.timed(partial(run.console.get, path)) for path in due]

    with ThreadPoolExecutor(READERS) as pool:
        times = [seconds for own in pool.map(read, range(READERS)) for seconds in own]
    report.spread(f"{len(times):,} requests, no error", times, run.target(M=0.5))
