"""``koordui rebind``: clears a cluster's stored UID, so that koordui accepts a rebuilt cluster in its place."""

import argparse

from koordui.cli import CommandError, database
from koordui.cli.data_dir import add_folder_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cluster", metavar="CLUSTER", help="its name, as in koordui's URLs")
    add_folder_argument(parser)


def run(args: argparse.Namespace) -> int:
    with database.opened(args.data_dir):
        from koordui.accounts.tokens import COMMAND_LINE
        from koordui.cluster.models import Cluster

        clusters = {cluster.name: cluster for cluster in Cluster.objects.order_by("name")}
        if not (cluster := clusters.get(args.cluster)):
            raise CommandError(f"There is no cluster named {args.cluster!r}. The clusters are: {', '.join(clusters)}.")
        # Pins, loans and control mode were meant for the old cluster, so an admin must confirm them.
        after = {"uid": "", "mode": Cluster.Mode.OBSERVE.value, "held": True}
        before = {name: getattr(cluster, name) for name in after}
        cluster.update(**after)
        COMMAND_LINE.record("cluster.rebind", cluster=cluster.name, object=cluster.name, before=before, after=after)
    print(
        f"koordui will accept the next cluster that it reaches through this context as {cluster.name}. "
        "It is in observe mode, and pins and loans wait until an admin resumes them."
    )
    return 0
