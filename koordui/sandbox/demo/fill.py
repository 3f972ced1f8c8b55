"""A whole generated cluster: as manifests, or written to an API server."""

import itertools
import time
from collections.abc import Iterator

from koordui.sandbox.client import Client, concurrently
from koordui.sandbox.demo.installation import COLOCATION_LABEL, installation
from koordui.sandbox.demo.layout import Layout
from koordui.sandbox.demo.nodes import machine_manifests
from koordui.sandbox.demo.pods import pending_pod, running_pod
from koordui.sandbox.demo.quotas import QuotaPlan
from koordui.sandbox.demo.size import Size
from koordui.sandbox.demo.teams import BATCH_TEAM, BORROWER_STAGING
from koordui.sandbox.demo.writeback import written_back
from koordui.sandbox.resources import Manifest, manifest


def manifests(size: Size, now: float) -> Iterator[Manifest]:
    """Yields every object, namespaces first. `now` is in seconds since the epoch."""
    layout = Layout(size)
    quotas = QuotaPlan(layout)
    for namespace in sorted({BORROWER_STAGING, *(team.namespace for team in layout.teams)}):
        yield manifest("Namespace", namespace, labels=COLOCATION_LABEL if namespace == BATCH_TEAM else None)
    yield from installation()
    yield from written_back(list(quotas.manifests()), layout, now) if size.written_back else quotas.manifests()
    for machine in layout.machines:
        yield from machine_manifests(machine, now)
        yield from (running_pod(planned, machine, now) for planned in machine.pods)
    yield from (pending_pod(planned, size.enforced) for planned in layout.pending)


def fill(client: Client, size: Size) -> None:
    """Create the cluster on an empty control plane."""
    for _, batch in itertools.groupby(manifests(size, time.time()), lambda item: item["kind"] == "Namespace"):
        concurrently(client.create, batch)
