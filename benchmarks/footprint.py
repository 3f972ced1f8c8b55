"""What koordui costs: its start, its memory and its work in the background."""

import time

from benchmarks import report
from benchmarks.run import MIRRORED, BenchmarkRun
from koordui.sandbox.resources import RESOURCES


def start(run: BenchmarkRun) -> None:
    """Start, with an empty database"""
    paths = [RESOURCES[kind].path() for kind in MIRRORED]
    download = min(report.timed(lambda: [len(run.cluster.client.read(path, 120)) for path in paths]) for _ in range(2))
    report.duration("API server, download of every list that koordui mirrors", download)
    report.duration("From `koordui up` to synced", run.console.start(), run.target(L=2 * download))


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
    sizes = [process.memory_full_info().pss / 1e6 for process in run.console.processes()]
    largest = ", ".join(f"{size:.0f}" for size in sorted(sizes, reverse=True) if size > 10)
    report.line("PSS of all koordui's processes, Redis among them", sum(sizes), "MB", run.target(L=1100), largest)
