"""A generated cluster on a real API server, filled once and kept for later runs, and the traffic that it can have."""

import contextlib
import itertools
import math
import random
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import platformdirs

from koordui.sandbox.client import concurrently
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.fill import fill
from koordui.sandbox.demo.layout import Layout, Machine
from koordui.sandbox.demo.nodes import metric_status
from koordui.sandbox.demo.size import Size

T = TypeVar("T")
NAME = "bench"
SIZES = {"S": (40, 600, 32), "M": (500, 15_000, 1000), "L": (5000, 150_000, 5000)}
"""Nodes, pods and quotas."""
FOLDER = platformdirs.user_cache_path("koordui") / "benchmarks"
"""Where filled clusters are kept by default."""
CHURN_CYCLE_SECONDS = 20
"""A pod that is churned changes about this often."""
GENERATOR_VERSION = 2
"""Raise it when the generated cluster changes, so that the clusters which earlier runs kept are filled again."""


class BenchmarkCluster:
    def __init__(self, plane: ControlPlane, size: Size) -> None:
        self.plane, self.client, self.size = plane, plane.client, size
        self.layout = Layout(size)
        self.machines = [machine for machine in self.layout.machines if not machine.stale]

    def report(self, machine: Machine) -> None:
        self.client.patch_status("NodeMetric", machine.name, metric_status(machine, time.time()))

    def refresh_metrics(self) -> None:
        concurrently(self.report, self.machines)

    @contextlib.contextmanager
    def reporting(self) -> Iterator["BackgroundLoad"]:
        """Every koordlet reports once a minute."""
        with BackgroundLoad(self.report, self.machines, len(self.machines) / 60) as load:
            yield load

    @contextlib.contextmanager
    def churning(self, rate: float) -> Iterator["BackgroundLoad"]:
        """Pods all over the cluster finish and run again, which changes the usage of their quotas and nodes."""
        pods, chosen = list(self.layout.running()), math.ceil(CHURN_CYCLE_SECONDS * rate)
        pods, finished = random.Random(self.size.seed).sample(pods, min(chosen, len(pods))), set[int]()

        def toggle(index: int) -> None:
            planned, phase = pods[index], "Running" if index in finished else "Succeeded"
            self.client.patch_status("Pod", planned.name, {"phase": phase}, planned.team.namespace)
            finished.symmetric_difference_update({index})

        try:
            with BackgroundLoad(toggle, range(len(pods)), rate) as load:
                yield load
        finally:
            concurrently(toggle, list(finished))


class BackgroundLoad:
    """During the block, calls `action` on the items in turn, `rate` times a second. `achieved` is the real rate."""

    def __init__(self, action: Callable[[T], object], items: Sequence[T], rate: float) -> None:
        self._stop, self._rate, self.achieved = threading.Event(), rate, 0.0
        self._thread = threading.Thread(target=concurrently, args=(action, self._paced(items)))

    def _paced(self, items: Sequence[T]) -> Iterator[T]:
        start = time.monotonic()
        for count, item in enumerate(itertools.cycle(items), 1):
            if self._stop.wait(start + count / self._rate - time.monotonic()):
                return
            self.achieved = count / (time.monotonic() - start)
            yield item

    def __enter__(self) -> "BackgroundLoad":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()


def fill_once(folder: Path, size: Size) -> None:
    filled = folder / f"filled-{GENERATOR_VERSION}"
    if not filled.exists():
        shutil.rmtree(folder, ignore_errors=True)
        print(f"Filling {folder} with {size.nodes:,} nodes, {size.pods:,} pods and {size.quotas:,} quotas...")
        with ControlPlane(folder, context=NAME) as plane:
            fill(plane.client, size)
        filled.touch()


@contextlib.contextmanager
def running(folder: Path, size: Size) -> Iterator[BenchmarkCluster]:
    # Filling leaves the API server bloated and slow, so the one that is measured is a new process.
    fill_once(folder, size)
    with ControlPlane(folder, context=NAME) as plane:
        yield BenchmarkCluster(plane, size)
