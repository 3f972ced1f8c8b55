"""``koordui up``: runs all of koordui against the user's own clusters."""

import argparse
import os
from pathlib import Path

from koordui.cli import CommandError
from koordui.cli.address import add_listen_argument
from koordui.cli.data_dir import add_folder_argument
from koordui.cli.supervisor import supervising


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kubeconfig",
        type=lambda text: Path(text).expanduser().absolute(),
        metavar="FILE",
        help="default: $KUBECONFIG, ~/.kube/config, or the service account of the pod",
    )
    parser.add_argument(
        "--context",
        action="append",
        metavar="NAME",
        help="a context to use; can be repeated (default: the current context)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    add_listen_argument(parser)
    add_folder_argument(parser)


def choose_clusters(args: argparse.Namespace) -> None:
    if args.kubeconfig:
        if not args.kubeconfig.is_file():
            raise CommandError(
                f"There is no kubeconfig file at {args.kubeconfig}. Check the path given to --kubeconfig."
            )
        os.environ["KOORDUI_KUBECONFIG"] = str(args.kubeconfig)
    if args.context:
        os.environ["KOORDUI_CONTEXTS"] = ",".join(args.context)


def run(args: argparse.Namespace) -> None:
    choose_clusters(args)
    with supervising(args.data_dir, args.listen) as supervisor:
        supervisor.prepare()
        supervisor.serve()
