"""What-ifs: a drain of 50 nodes, and the search for the fewest nodes that start what waits."""

from functools import partial

from benchmarks import report
from benchmarks.console import API, PAGES
from benchmarks.run import BenchmarkRun

DRAINED = 50


def scenarios(run: BenchmarkRun) -> None:
    """What-ifs, with the nodes taken evenly from all the pools"""
    names = [machine.name for machine in run.cluster.machines]
    count = min(DRAINED, len(names) // 10)
    drained = names[:: len(names) // count][:count]
    for work, body, target in (
        (f"Drain {count} nodes, REST", {"drain": drained}, run.target(L=1)),
        (f"Drain and delete {count} nodes, REST", {"drain": drained, "delete": True}, run.target(L=1)),
        ("The fewest nodes that make up for that", {"drain": drained, "delete": True, "fewest_like": drained[0]}, None),
    ):
        ask = partial(run.console.json, "POST", f"{API}/what-if/", body)
        answer = ask()
        note = ", ".join(f"{sum(answer[fate].values()):,} {fate}" for fate in ("stopped", "moved", "started"))
        report.duration(work, report.median(ask, 7 if target else 1), target, note)
    page = partial(run.console.request, "GET", f"{PAGES}/planning/?drain={','.join(drained)}")
    report.duration(f"Drain {count} nodes, the page", report.median(page, 7), run.target(L=1))
