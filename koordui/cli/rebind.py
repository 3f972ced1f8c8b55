"""``koordui rebind``: clears a cluster's stored UID, so that koordui accepts a rebuilt cluster in its place."""

import argparse

from koordui.cli import CommandError, database
from koordui.cli.data_dir import add_folder_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cluster", metavar="CLUSTER", help="its name, as in koordui's URLs")
    add_folder_argument(parser)


def run(args: argparse.Namespace) -> None:
    with database.opened(args.data_dir):
        from koordui.accounts.tokens import COMMAND_LINE
        from koordui.cluster.models import Cluster

        clusters = {cluster.name: cluster for cluster in Cluster.objects.order_by("name")}
        if not (cluster := clusters.get(args.cluster)):
            raise CommandError(f"There is no cluster named {args.cluster!r}. The clusters are: {', '.join(clusters)}.")
        # Pins, loans and control mode were meant for the old cluster, so an admin must confirm them.
        cluster.update_and_record(COMMAND_LINE, "cluster.rebind", uid="", mode=Cluster.Mode.OBSERVE.value, held=True)
    print(
        f"koordui will accept the next cluster that it reaches through this context as {cluster.name}. "
        "It is in observe mode, and pins and loans wait until an admin resumes them."
    )
