"""The process that gives a new demo its past. It runs beside koordui, because it needs the mirror, and then ends."""

import logging
import os
import sys
import time
from pathlib import Path

from django.utils import timezone

from koordui.cli import CommandError, database

_NODE_WRITES_SECONDS = 120
"""How long to wait for control mode to give the nodes their batch resources."""


def add_past(uid: str, created: int, seed: int) -> None:
    # Models load only once Django has started.
    from koordui.cluster.models import Cluster
    from koordui.sandbox.demo.past.generate import generate, lacks_past
    from koordui.usage.running_totals import current_minute
    from noderesources.models import Node

    # Nobody made these changes, so they do not belong in the log.
    logging.getLogger("koordui.change").setLevel(logging.WARNING)
    deadline, written = None, None
    while (cluster := Cluster.objects.get(configured=True)).uid == "" or lacks_past(cluster, uid, created):
        if cluster.synced and cluster.fresh and cluster.as_of:
            deadline = deadline or time.monotonic() + _NODE_WRITES_SECONDS
            unwritten = Node.objects.filter(cluster=cluster, colocation_agrees=False)
            if not written and (time.monotonic() > deadline or not unwritten.exists()):
                written = timezone.now()
            # The quotas' runtimes must have caught up with the nodes.
            if written and cluster.as_of >= written:
                generate(cluster, seed, current_minute())
                return
        time.sleep(0.25)


if __name__ == "__main__":
    try:
        with database.started(Path(os.environ["KOORDUI_DATA_DIR"])):
            add_past(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
        Path(sys.argv[4]).unlink()
    except CommandError as error:
        sys.exit(f"koordui: The demo has no past yet, and will try again at its next start. {error}")
