"""``koordui health``: a probe for a process that `koordui run` started on this machine. It does not load Django."""

import argparse
import time

from koordui import liveness
from koordui.cli import CommandError
from koordui.cli import run as running

MAX_HEARTBEAT_AGE = 180
"""In seconds. A heartbeat this far in the future counts as old too, since the clock was set back after it."""

add_arguments = running.add_arguments


def run(args: argparse.Namespace) -> None:
    try:
        if args.process == "web":
            if (status := args.listen.health()) != 200:
                raise CommandError(f"The web process returns {status} for /healthz. Check its database.")
        else:
            age = abs(time.time() - liveness.file_of(args.data_dir, args.process).stat().st_mtime)
            if age > MAX_HEARTBEAT_AGE:
                raise CommandError(f"{args.process} has shown no sign of life for {age:.0f} s. Restart it.")
    except OSError as error:
        raise CommandError(f"{args.process} is not running: {error}") from error
