"""Reading over HTTP: beside the API server's lists, while pods change, and by many at once."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import report
from benchmarks.console import API, PAGES
from benchmarks.run import BenchmarkRun

TREE = f"{API}/quota-tree/"
NODES = f"{API}/nodes/?ordering=-mid_cpu&selector=kubernetes.io/os=linux&state=active&limit=100"
READERS = 20


def lists(run: BenchmarkRun) -> None:
    """The quota tree and a page of nodes, beside the API server's own lists"""
    for kind, work, path, factor in (
        ("ElasticQuota", "Whole quota tree with its values", TREE, run.target(M=12, L=12)),
        ("Node", "A sorted, filtered page of 100 nodes", NODES, run.target(L=10)),
    ):
        peer, own = run.baseline(kind), report.median(partial(run.console.get, path), 31)
        report.duration(f"API server, list of every {kind}", peer)
        report.duration(work, own, factor and peer / factor, f"{peer / own:.1f} times as fast")


def _paths(run: BenchmarkRun) -> list[str]:
    team, node = run.leaves[0], run.cluster.machines[len(run.cluster.machines) // 2].name
    top = next(team.name for team in reversed(run.cluster.layout.teams) if team.parent == "koordinator-root-quota")
    waiting = run.console.json("GET", f"{API}/pending/")["results"][0]["id"]
    shared = [
        *("/", "/quotas/", f"/quotas/{team.name}/", f"/quotas/{top}/", f"/quotas/{team.name}/usage/"),
        *("/pods/", "/pods/?search=worker-7", f"/pods/?node={node}", "/pods/?pending=true"),
        *("/pending/", f"/pending/{waiting}/", "/nodes/", "/nodes/?ordering=-batch_cpu", f"/nodes/{node}/"),
        *("/pending/?cause=devices", "/gpus/", "/changes/", "/usage/", "/evictions/"),
    ]
    rest = [
        *("/findings/", "/quota-defects/", f"/quotas/{team.name}/derivation/", f"/pods/?quota={team.name}"),
        *("/capacity/?group=kubernetes.io/hostname", "/capacity/usage/", "/gpu-models/", "/pins/"),
        *("/node-policies/", "/node-policies/colocation/", "/gpu-account/", "/gpu-account/totals/", "/owed/"),
        *("/statement/", "/prices/", "/right-sizing/", "/schedules/", "/calendar/"),
    ]
    pages = [
        *("/quotas/?search=billing", f"/quotas/{team.name}/runtime/", f"/quotas/{team.name}/pods/"),
        *(f"/quotas/{top}/pods/", f"/quotas/{team.name}/history/", f"/quotas/{team.name}/edit/", "/quotas/-/new/"),
        *("/policies/", "/policies/colocation/", "/search/?q=billing-api", "/search/?q=nothing", "/settings/"),
        *("/status/", "/gpus/teams/", "/usage/statement/", "/usage/prices/"),
        *("/planning/", "/planning/right-sizing/", "/planning/schedules/"),
    ]
    outside = ["/audit/", "/api/v1/audit/", "/api/v1/clusters/", "/access/"]
    return [TREE, *(API + path for path in shared + rest), *(PAGES + path for path in shared + pages), *outside]


def churn(run: BenchmarkRun) -> None:
    """Every page and REST read, while 100 pods a second change"""
    paths = _paths(run)
    times: dict[str, list[float]] = {path: [] for path in paths}
    with run.cluster.churning(100) as load:
        # In turns, so that each path meets every phase of the background work. Two turns warm the processes.
        for path in paths * 22:
            times[path].append(report.timed(partial(run.console.get, path)))
    for path in sorted(paths, key=lambda path: -report.p95(times[path][2:])):
        limit = 1 if path.partition("?")[0] == f"{PAGES}/quotas/" else 0.15
        report.spread(path.replace(API, "REST ").replace(PAGES, "page "), times[path][2:], run.target(L=limit))
    report.spread("All of them", [seconds for path in paths for seconds in times[path][2:]], run.target(L=0.15))
    report.line("Pods changed a second", load.achieved, "")


def readers(run: BenchmarkRun) -> None:
    """Twenty readers at once, who never pause, over every page and REST read"""
    paths, end = _paths(run), time.monotonic() + 15

    def read(reader: int) -> list[float]:
        turns = itertools.islice(itertools.cycle(paths), reader * len(paths) // READERS, None)
        due = itertools.takewhile(lambda _: time.monotonic() < end, turns)
        return [report.timed(partial(run.console.get, path)) for path in due]

    with ThreadPoolExecutor(READERS) as pool:
        times = [seconds for own in pool.map(read, range(READERS)) for seconds in own]
    report.spread(f"{len(times):,} requests, no error", times, run.target(M=0.5))
