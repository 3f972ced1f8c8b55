"""The first process that the supervisor runs. It prepares the database, and fails if no cluster is usable."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

from django.conf import settings
from django.db import transaction

from koordui.cli import CommandError, database
from koordui.cli.data_dir import UNSHOWN_PASSWORD
from koordui.sandbox.processes import write_secret


def prepare(control: bool, resume: bool) -> None:
    # Models load only once Django has started.
    from koordui import bootstrap
    from koordui.audit.actors import KOORDUI
    from koordui.cluster import preflight
    from koordui.cluster.models import Cluster
    from koordui.sandbox.demo.prices import price_list_fields
    from koordui.usage.models import PriceList

    with ThreadPoolExecutor() as pool:
        collecting = pool.submit(bootstrap.collect_static)
        if password := bootstrap.prepare_database():
            write_secret(settings.DATA_DIR / UNSHOWN_PASSWORD, password.encode())
        clusters = list(Cluster.objects.filter(configured=True))
        findings = list(pool.map(preflight.check, clusters))
        collecting.result()
    for cluster, problems in zip(clusters, findings, strict=True):
        for problem in problems:
            print(f"koordui: cluster {cluster.name}: {problem.message}", file=sys.stderr)
    # One cluster that is down must not stop koordui from serving the others.
    if all(findings):
        sys.exit(1)
    if resume:
        # With `seen` cleared, the watcher does not put the cluster on hold for having been out of contact.
        Cluster.objects.update(held=False, seen=None)
    for cluster in clusters if control else ():
        with transaction.atomic():
            reason = "The demo starts in control mode and enforces budgets, and its nodes offer shares of GPU cards."
            overrides = cluster.overrides | {"EnableSyncGPUSharedResource": True}
            mode = Cluster.Mode.CONTROL.value
            cluster.update_and_record(
                KOORDUI, "cluster.update", reason, mode=mode, overrides=overrides, enforce_budgets=True
            )
            PriceList.objects.get_or_create(cluster=cluster, defaults=price_list_fields(date.today()))


if __name__ == "__main__":
    try:
        with database.started(Path(os.environ["KOORDUI_DATA_DIR"])):
            prepare(control="--control" in sys.argv, resume="--resume" in sys.argv)
    except CommandError as error:
        sys.exit(f"koordui: {error}")
