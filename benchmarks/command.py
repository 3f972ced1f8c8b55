"""``koordui evaluate``, on a dump of the cluster."""

import subprocess
from functools import partial

import msgspec

from benchmarks import report
from benchmarks.console import KOORDUI
from benchmarks.run import MIRRORED, BenchmarkRun
from koordui.core.manifests import MAX_FILE_BYTES


def evaluate(run: BenchmarkRun) -> None:
    """`koordui evaluate -o json`"""
    dump = run.console.folder / "dump.json"
    for work, kinds, target in (
        ("The quotas alone", ["ElasticQuota"], run.target(S=0.3)),
        ("The whole cluster", [*MIRRORED, "ConfigMap"], run.target(M=3)),
    ):
        # As `kubectl get -o json` prints it, which leaves managedFields out.
        items = (item for kind in kinds for page in run.cluster.client.pages(kind) for item in _typed(page))
        listing = {
            "apiVersion": "v1",
            "kind": "List",
            "items": [msgspec.Raw(msgspec.json.encode(item)) for item in items],
        }
        size = dump.write_bytes(msgspec.json.format(msgspec.json.encode(listing), indent=4))
        if size > MAX_FILE_BYTES:
            print(f"  {work}, {size / 1e6:,.1f} MB, is past the limit for one file")
            continue
        command = partial(subprocess.run, [*KOORDUI, "evaluate", dump, "-o", "json"], check=True, capture_output=True)
        report.duration(f"{work}, {size / 1e6:,.1f} MB", min(report.timed(command) for _ in range(3)), target)
    dump.unlink()


def _typed(page: dict) -> list[dict]:
    identity = {"apiVersion": page["apiVersion"], "kind": page["kind"].removesuffix("List")}
    for item in page["items"]:
        item["metadata"].pop("managedFields", None)
    return [identity | item for item in page["items"]]
