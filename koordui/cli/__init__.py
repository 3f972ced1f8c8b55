"""The ``koordui`` command. Each subcommand is a module with `add_arguments` and `run`, imported only when chosen.

`run` may return an exit status. The default is 0.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from koordui.sandbox.processes import StartError

COMMANDS = {
    "demo": "Run koordui against a generated cluster on a local control plane.",
    "up": "Run koordui against your own clusters.",
    "doctor": "Check the database, Redis and each cluster, and say how to fix each problem.",
    "migrate": "Bring the database up to date, register the clusters and create the first admin.",
    "run": "Run one of koordui's processes, as a container does.",
    "health": "Exit with 0 if a process that `koordui run` started on this machine is healthy.",
    "backup": "Save the database to a file. koordui can keep running.",
    "restore": "Restore the database from a backup.",
    "token": "Print a new API token for a user.",
    "password": "Give a user a new random password, and print it.",
    "rebind": "Accept a rebuilt cluster in place of the one that had the same context.",
    "evaluate": "Compute quota runtimes and node resources from manifests, without a cluster.",
}


class CommandError(Exception):
    """Ends a command with status 1. The message names the cause and the remedy."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="koordui", description="The console for clusters that run Koordinator.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    args = parser.parse_args(argv or ["--help"])
    try:
        return module.run(args) or 0
    except (CommandError, StartError) as error:
        print(f"koordui: {error}", file=sys.stderr)
        return 1
