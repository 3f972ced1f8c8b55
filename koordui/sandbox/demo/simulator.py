"""Plays the kubelets, koordlets and Node webhook of a generated cluster.

Run it as ``python -m koordui.sandbox.demo.simulator KUBECONFIG SIZE``, where SIZE is the cluster's `Size` in JSON.
"""

import contextlib
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from koordui.cluster.connection import ApiError
from koordui.core.resources import format_resources, mask, parse_resources
from koordui.sandbox.client import Client, concurrently
from koordui.sandbox.demo.layout import Layout, Machine
from koordui.sandbox.demo.nodes import amplified, compact, metric_status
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


def _amplify(client: Client, node: Manifest) -> None:
    if patch := amplification_patch(node):
        try:
            client.patch("Node", f"{node['metadata']['name']}/status", patch)
        except ApiError as error:
            # After a conflict the watch brings the newer Node.
            if error.status not in (404, 409, 422):
                raise


def _follow_nodes(client: Client) -> None:
    """Returns when the watch can no longer be resumed."""
    for page in client.pages("Node"):
        for node in page["items"]:
            _amplify(client, node)
    version = page["metadata"]["resourceVersion"]
    while True:
        for event in client.watch("Node", version):
            if event["type"] == "ERROR":
                return
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] in ("ADDED", "MODIFIED"):
                _amplify(client, event["object"])


def run_kubelets(client: Client) -> NoReturn:
    while True:
        with contextlib.suppress(ApiError):
            _follow_nodes(client)
        time.sleep(1)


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


if __name__ == "__main__":
    kubeconfig, generated = Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Size)
    threading.Thread(target=run_koordlets, args=(Client(kubeconfig, "koordlet"), generated), daemon=True).start()
    run_kubelets(Client(kubeconfig, "kubelet"))
