"""Plays the scheduler, Job controller, kubelets, koordlets and Node webhook of a generated cluster.

Run it as ``python -m koordui.sandbox.demo.simulator KUBECONFIG SIZE``, where SIZE is the cluster's `Size` in JSON.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec

from koordui.cluster.connection import ApiError
from koordui.core.resources import format_resources, mask, parse_resources
from koordui.sandbox.client import Client, concurrently
from koordui.sandbox.demo.cache import CACHED_KINDS, ClusterCache
from koordui.sandbox.demo.controller import ControlLoop
from koordui.sandbox.demo.informer import Informer, ignoring_stale_objects
from koordui.sandbox.demo.layout import Layout, Machine
from koordui.sandbox.demo.nodes import amplified, compact, metric_status
from koordui.sandbox.demo.pods import running_status
from koordui.sandbox.demo.size import Size
from koordui.sandbox.resources import Manifest
from noderesources.engine.names import AMPLIFICATION_RATIO, RAW_ALLOCATABLE


def amplification_patch(node: Manifest) -> Manifest | None:
    """The status patch that makes allocatable match the ratio annotation, or None if it already does."""
    annotations = node["metadata"].get("annotations", {})
    stored = mask(parse_resources(node["status"].get("allocatable", {})), ("cpu", "memory"))
    saved, ratios = annotations.get(RAW_ALLOCATABLE), annotations.get(AMPLIFICATION_RATIO)
    try:
        raw = parse_resources(msgspec.json.decode(saved, type=dict[str, str])) if saved else stored
        wanted = amplified(raw, msgspec.json.decode(ratios or "{}", type=dict[str, float]))
    except (ValueError, OverflowError):
        # The real webhook refuses the kubelet's write, which also leaves the Node as it is.
        return None
    if wanted == stored and bool(saved) == bool(ratios):
        return None
    metadata = {
        "resourceVersion": node["metadata"]["resourceVersion"],
        "annotations": {RAW_ALLOCATABLE: compact(format_resources(raw)) if ratios else None},
    }
    return {"metadata": metadata, "status": {"allocatable": format_resources(wanted)}}


def _sync_node(kubelet: Client, node: Manifest) -> None:
    if patch := amplification_patch(node):
        kubelet.patch("Node", f"{node['metadata']['name']}/status", patch)


def _sync_pod(kubelet: Client, pod: Manifest) -> None:
    """A pod runs as soon as it has a node, and ends as soon as it is deleted."""
    metadata = pod["metadata"]
    if metadata.get("deletionGracePeriodSeconds"):
        kubelet.delete("Pod", metadata["name"], metadata["namespace"])
    elif pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
        kubelet.patch_status("Pod", metadata["name"], running_status(pod, time.time()), metadata["namespace"])


def run_koordlets(client: Client, size: Size) -> NoReturn:
    machines = [machine for machine in Layout(size).machines if not machine.stale]

    def report(machine: Machine) -> None:
        # The API server may be restarting, or the NodeMetric deleted. A koordlet just tries again next time.
        with contextlib.suppress(ApiError):
            client.patch_status("NodeMetric", machine.name, metric_status(machine, time.time()))

    # Report for all nodes at the start. After a long stop, stale metrics would zero their mid and batch resources.
    concurrently(report, machines)
    pause = min(60, max(20, len(machines) / 2)) / len(machines)
    while True:
        start = time.monotonic()
        for position, machine in enumerate(machines, 1):
            time.sleep(max(0, start + position * pause - time.monotonic()))
            report(machine)


def _exit_on_error(failure: threading.ExceptHookArgs) -> None:
    """The demo restarts a simulator that has ended, but would not notice that one of its threads has."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def simulate(kubeconfig: Path, size: Size) -> NoReturn:
    cache, kubelet = ClusterCache(), Client(kubeconfig, "kubelet")

    def changed(kind: str, key: str, manifest: Manifest | None) -> None:
        cache.store(kind, key, manifest)
        if manifest and (sync := {"Node": _sync_node, "Pod": _sync_pod}.get(kind)):
            with ignoring_stale_objects():
                sync(kubelet, manifest)

    informers = [Informer(Client(kubeconfig), kind, partial(changed, kind)) for kind in CACHED_KINDS]
    threading.excepthook = _exit_on_error
    threading.Thread(target=run_koordlets, args=(Client(kubeconfig, "koordlet"), size), daemon=True).start()
    for informer in informers:
        threading.Thread(target=informer.run, daemon=True).start()
    loop = ControlLoop(Client(kubeconfig, "koord-scheduler"), cache)
    loop.run(lambda: all(informer.current for informer in informers))


if __name__ == "__main__":
    simulate(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Size))
