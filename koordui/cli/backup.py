"""``koordui backup``: saves the whole database to one file, while koordui runs."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from koordui.cli import CommandError, data_dir, database


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a file that does not exist yet, or - for standard output")
    data_dir.add_folder_argument(parser)


def run(args: argparse.Namespace) -> None:
    target = Path(args.file).expanduser()
    if args.file == "-" and sys.stdout.isatty():
        raise CommandError(
            "A backup is compressed, so it cannot be shown in a terminal. Redirect the output, or name a file."
        )
    if args.file != "-" and target.exists():
        raise CommandError(f"{target} exists already. Name another file, or remove that one first.")
    database.require(args.data_dir)
    with database.started(args.data_dir):
        from koordui.operating import backup

        try:
            if args.file == "-":
                backup.write(sys.stdout.buffer)
                return
            # The file gets its name only when it is complete.
            with tempfile.NamedTemporaryFile(dir=target.parent, prefix=f".{target.name}.") as draft:
                rows = backup.write(draft)
                os.fsync(draft.fileno())
                os.link(draft.name, target)
        except backup.BackupError as error:
            raise CommandError(error) from error
        except OSError as error:
            raise CommandError(f"Cannot write {args.file}: {error.strerror}.") from error
    print(f"Saved {rows:,} rows to {target}.")
