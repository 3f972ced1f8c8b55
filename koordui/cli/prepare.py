"""The supervisor's first child: sets the database up and checks the clusters. It fails if none can be worked on."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import django
from django.conf import settings
from django.db import OperationalError, transaction

from koordui.cli.folder import UNSHOWN_PASSWORD
from koordui.core.problems import Invalid
from koordui.sandbox.processes import write_secret


def prepare(control: bool, resume: bool) -> None:
    django.setup()
    # Models load only once Django has started.
    from koordui import bootstrap
    from koordui.audit.actors import KOORDUI
    from koordui.cluster import preflight
    from koordui.cluster.models import Cluster

    if password := bootstrap.prepare():
        write_secret(settings.DATA_DIR / UNSHOWN_PASSWORD, password.encode())
    clusters = list(Cluster.objects.filter(configured=True))
    with ThreadPoolExecutor() as pool:
        findings = list(pool.map(preflight.check, clusters))
    for cluster, problems in zip(clusters, findings, strict=True):
        for problem in problems:
            print(f"koordui: cluster {cluster.name}: {problem.message}", file=sys.stderr)
    # One cluster that is down must not keep the console from the others.
    if all(findings):
        sys.exit(1)
    if resume:
        # Without a time of last contact, the watcher finds no long absence to hold the cluster for.
        Cluster.objects.update(held=False, seen=None)
    for cluster in clusters if control else ():
        with transaction.atomic():
            modes = {"before": {"mode": cluster.mode}, "after": {"mode": Cluster.Mode.CONTROL.value}}
            cluster.update(mode=Cluster.Mode.CONTROL)
            reason = "The demo starts in control mode."
            KOORDUI.record("cluster.update", cluster=cluster.name, object=cluster.name, reason=reason, **modes)


if __name__ == "__main__":
    try:
        prepare(control="--control" in sys.argv, resume="--resume" in sys.argv)
    except Invalid as error:
        sys.exit(f"koordui: {error}")
    except OperationalError as error:
        remedy = "DATABASE_URL and that its server is running" if "DATABASE_URL" in os.environ else "the data folder"
        sys.exit(f"koordui: Cannot use the database: {error}\nCheck {remedy}.")
