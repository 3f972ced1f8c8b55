"""What koordui costs: its start, its memory and its work in the background."""

import time
from collections import Counter

from benchmarks import report
from benchmarks.run import MIRRORED, BenchmarkRun
from koordui.sandbox.resources import RESOURCES


def start(run: BenchmarkRun) -> None:
    """Start, with an empty database"""
    paths = [RESOURCES[kind].path() for kind in MIRRORED]
    download = min(report.timed(lambda: [len(run.cluster.client.read(path, 120)) for path in paths]) for _ in range(2))
    report.duration("API server, download of every list that koordui mirrors", download)
    report.duration("From `koordui up` to synced", run.console.start(), 3 + 1.5 * download)


def _load(run: BenchmarkRun, seconds: float) -> float:
    before = run.console.cpu()
    time.sleep(seconds)
    return (run.console.cpu() - before) / seconds * 100


def background(run: BenchmarkRun) -> None:
    """Background CPU, as a share of one core, over a minute"""
    report.line("When nothing changes", _load(run, 60), "%", run.target(L=5))
    with run.cluster.reporting():
        report.line("When every NodeMetric reports once a minute", _load(run, 60), "%", run.target(L=30))


def memory(run: BenchmarkRun) -> None:
    """Memory, after the parts above"""
    sizes = Counter[str]()
    for process in run.console.processes():
        sizes[process.name().removeprefix("koordui ")] += process.memory_full_info().pss
    largest = ", ".join(f"{name} {size / 1e6:.0f}" for name, size in sizes.most_common() if size > 10e6)
    target = run.target(S=300, M=400, L=700)
    report.line("PSS of all koordui's processes, Redis among them", sizes.total() / 1e6, "MB", target, largest)
