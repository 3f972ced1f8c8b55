"""``koordui restore``: restores the database from a backup, in one transaction."""

import argparse
import sys
from pathlib import Path

from koordui.cli import CommandError, data_dir, database


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file from `koordui backup`, or - for standard input")
    parser.add_argument("--replace", action="store_true", help="discard what the database holds now")
    parser.add_argument(
        "--keep-access", action="store_true", help="restore every token, role and user, even those revoked later"
    )
    data_dir.add_folder_argument(parser)


def run(args: argparse.Namespace) -> None:
    try:
        source = sys.stdin.buffer if args.file == "-" else Path(args.file).expanduser().open("rb")
    except OSError as error:
        raise CommandError(f"Cannot read {args.file}: {error.strerror}.") from error
    with source, data_dir.locked(args.data_dir), database.started(args.data_dir):
        from koordui.operating import backup, restore

        try:
            taken, notes = restore.restore(source, args.replace, args.keep_access)
        except backup.BackupError as error:
            raise CommandError(f"{error} Nothing was changed.") from error
    print(
        f"Restored the backup of {taken:%Y-%m-%d %H:%M} UTC. Changes that were in progress will not run. "
        "Pins, loans and control mode wait until an admin resumes each cluster in its settings."
    )
    print(*notes, sep="\n")
