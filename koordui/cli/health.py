"""``koordui health``: a probe for a process that `koordui run` started on this machine. It does not load Django."""

import argparse
import time

from koordui import heartbeat
from koordui.cli import CommandError
from koordui.cli import run as running

LONGEST_SILENCE = 180
"""Seconds. A heartbeat that far in the future is one from before the clock was set back."""

add_arguments = running.add_arguments


def run(args: argparse.Namespace) -> int:
    try:
        if args.process == "web":
            if (status := args.listen.health()) != 200:
                raise CommandError(f"web answers /healthz with status {status}. Check its database.")
        elif (
            silence := abs(time.time() - heartbeat.file_of(args.data_dir, args.process).stat().st_mtime)
        ) > LONGEST_SILENCE:
            raise CommandError(f"{args.process} has shown no sign of life for {silence:.0f} s. Restart it.")
    except OSError as error:
        raise CommandError(f"{args.process} is not running: {error}") from error
    return 0
