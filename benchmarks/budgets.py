"""How long new pods wait behind the gate while budgets are enforced."""

import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from benchmarks import report
from benchmarks.console import API, until
from benchmarks.run import BenchmarkRun
from koordui.core.pods import QUOTA_LABEL
from koordui.sandbox.client import concurrently
from koordui.sandbox.demo.layout import CARDS
from koordui.sandbox.resources import RESOURCES, Manifest, manifest
from noderesources.engine.records import GPU_MODEL
from quotas.engine.records import BUDGETS

NAME = "budget-benchmark"
"""Of the team, and of the GPU model of the nodes that are added for it."""
SINGLE_PODS, BURST, CARDS_PER_NODE = 10, 200, 10
_PODS = RESOURCES["Pod"].path("default")


def _pod(name: str) -> Manifest:
    container = {"name": "main", "image": "job", "resources": {"limits": {CARDS: "1"}}}
    spec = {"schedulerName": "koord-scheduler", "containers": [container]}
    return manifest("Pod", f"{NAME}-{name}", "default", labels={QUOTA_LABEL: NAME}, spec=spec)


def _switch(run: BenchmarkRun, on: bool) -> None:
    run.console.request("PATCH", f"{API}/?confirm=true", {"enforce_budgets": on})
    until(lambda: run.console.json("GET", f"{API}/")["enforcement"] == ("on" if on else "off"), 0.5)


@contextmanager
def _enforcing(run: BenchmarkRun) -> Iterator[None]:
    """Adds a team with room and budget for every pod. Later runs reuse the cluster, so it removes all that again."""
    client, cards = run.cluster.client, SINGLE_PODS + BURST
    offers = {"allocatable": {"cpu": "8", "memory": "64Gi", "pods": "110", CARDS: str(CARDS_PER_NODE)}}
    with ExitStack() as undo:
        for index in range(cards // CARDS_PER_NODE):
            client.ensure(manifest("Node", f"{NAME}-{index}", labels={GPU_MODEL: NAME}, status=offers))
            undo.callback(client.delete, "Node", f"{NAME}-{index}")
        annotations = {BUDGETS: f'{{"{NAME}": "{cards}"}}'}
        client.ensure(manifest("ElasticQuota", NAME, "default", annotations=annotations, spec={"max": {"cpu": "1"}}))
        undo.callback(client.delete, "ElasticQuota", NAME, "default")
        run.console.wait_until_idle()
        undo.callback(_switch, run, False)
        _switch(run, True)
        undo.callback(client.request, "DELETE", f"{_PODS}?labelSelector={QUOTA_LABEL}%3D{NAME}")
        until(lambda: "schedulingGates" in client.request("POST", f"{_PODS}?dryRun=All", _pod("probe"))["spec"], 0.2)
        yield


def _time_until_released(run: BenchmarkRun, pods: list[Manifest]) -> float:
    """Seconds from the start of the first pod's creation until none of them has a gate."""
    client, gated = run.cluster.client, {pod["metadata"]["name"] for pod in pods}
    run.console.wait_until_idle()
    # Otherwise each pod would come at the same moment between two ticks of the watcher.
    time.sleep(random.uniform(0, 3))
    events = client.watch("Pod", next(client.pages("Pod", "default"))["metadata"]["resourceVersion"])
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        creating = pool.submit(concurrently, client.create, pods)
        for pod in (event["object"] for event in events if event["type"] == "MODIFIED"):
            if not pod["spec"].get("schedulingGates"):
                gated.discard(pod["metadata"]["name"])
            if not gated:
                return time.perf_counter() - start
        creating.result()
    raise TimeoutError(f"{len(gated)} pods still have their gate")


def releases(run: BenchmarkRun) -> None:
    """Enforced budgets, from a pod's creation until its gate is lifted, while every NodeMetric reports once a minute"""
    with _enforcing(run), run.cluster.reporting():
        times = [_time_until_released(run, [_pod(f"single-{index}")]) for index in range(SINGLE_PODS)]
        report.duration("One pod", statistics.median(times), note=f"the slowest took {max(times):.1f} s")
        burst = [_pod(f"burst-{index}") for index in range(BURST)]
        report.duration(f"A burst of {BURST} pods, until the last", _time_until_released(run, burst))
