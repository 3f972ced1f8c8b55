"""``koordui demo``: runs all of koordui against a generated cluster on a local control plane."""

import argparse
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import msgspec

from koordui.cli import CommandError
from koordui.cli.address import add_listen_argument
from koordui.cli.data_dir import DEMO_CLUSTER, DEMO_FOLDER, DEMO_SIZE, IGNORED_BY_DEMO, add_folder_argument, unset
from koordui.cli.supervisor import Supervisor, say, supervising
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.fill import fill
from koordui.sandbox.demo.size import Size
from koordui.sandbox.forks import ForkedChild
from koordui.sandbox.processes import Program, write_secret

_LACKS_PAST = "demo-lacks-past"
"""Marks the folder of a new demo until its past is stored."""
_SIZES = {
    "nodes": "10 to 5000 (default: 40)",
    "pods": "in total, from 8 to 100 per node (default: 15 per node)",
    "quotas": "up to 10000 (default: one for every four nodes, and at least 32)",
    "seed": "another seed gives another cluster (default: 1)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_listen_argument(parser)
    add_folder_argument(parser, DEMO_FOLDER)
    sizes = parser.add_argument_group("the cluster, which is generated on the first start")
    for name, summary in _SIZES.items():
        sizes.add_argument(f"--{name}", type=int, metavar="N", help=summary)


def run(args: argparse.Namespace) -> None:
    unset(*IGNORED_BY_DEMO)
    asked = {name: value for name in _SIZES if (value := getattr(args, name)) is not None}
    with supervising(args.data_dir, args.listen) as supervisor:
        plane, size = _start_cluster(supervisor, asked)
        # Only once, so that a later start respects an admin's choice to observe.
        controlled = args.data_dir / "demo-was-put-in-control"
        supervisor.prepare("--resume" if controlled.exists() else "--control")
        controlled.touch()
        with _adding_past(args.data_dir / _LACKS_PAST, plane, size):
            supervisor.serve()


@contextmanager
def _adding_past(marker: Path, plane: ControlPlane, size: Size) -> Iterator[None]:
    """The process is told which cluster the demo has made, and touches no other."""
    if not marker.exists():
        yield
        return
    identity = plane.client.get("Namespace", "kube-system")["metadata"]
    created = int(datetime.fromisoformat(identity["creationTimestamp"]).timestamp() // 60)
    child = ForkedChild(
        [sys.executable, "-m", "koordui.cli.demo_past", identity["uid"], str(created), str(size.seed), marker], "past"
    )
    try:
        yield
    finally:
        child.kill()


def _start_cluster(supervisor: Supervisor, asked: dict[str, int]) -> tuple[ControlPlane, Size]:
    cluster, generated = supervisor.data / DEMO_CLUSTER, supervisor.data / DEMO_SIZE
    size = _size(generated, asked)
    if not generated.exists():
        # If a cluster is there, an earlier start was interrupted while it generated that one.
        shutil.rmtree(cluster, ignore_errors=True)
    say("Starting a local Kubernetes API server...")
    plane = ControlPlane(cluster)
    supervisor.dependencies += [plane.etcd, plane.api_server]
    plane.start()
    if not generated.exists():
        say(f"Generating {size.nodes:,} nodes, {size.pods:,} pods and {size.quotas:,} quotas...")
        fill(plane.client, size)
        (supervisor.data / _LACKS_PAST).touch()
        write_secret(generated, msgspec.json.encode(size))
    module = "koordui.sandbox.demo.simulator"
    simulator = Program("simulator", [sys.executable, "-m", module, plane.kubeconfig, generated.read_text()])
    supervisor.dependencies.append(simulator)
    simulator.start()
    os.environ["KOORDUI_KUBECONFIG"] = str(plane.kubeconfig)
    say(f"For kubectl: export KUBECONFIG={plane.kubeconfig}")
    return plane, size


def _size(generated: Path, asked: dict[str, int]) -> Size:
    if not generated.exists():
        try:
            return msgspec.convert(asked | {"enforced": True}, Size)
        except ValueError as error:
            raise CommandError(error) from error
    size = msgspec.json.decode(generated.read_bytes(), type=Size)
    if differing := [f"--{name} {getattr(size, name)}" for name in asked if asked[name] != getattr(size, name)]:
        raise CommandError(
            f"{generated.parent} already holds a demo made with {' '.join(differing)}. "
            "Name another folder with --data-dir, or delete that one to start again."
        )
    return size
