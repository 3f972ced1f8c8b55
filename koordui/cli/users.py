"""What the commands that act on one user share."""

import argparse
import shlex
from typing import Any

import django
from django.contrib.auth import get_user_model
from django.db import DatabaseError

from koordui import environment
from koordui.cli import CommandError, folder


def add_user_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("user", metavar="USER", help="a user's name, such as admin")
    folder.add_folder_argument(parser)


def find_user(args: argparse.Namespace) -> Any:
    """Start Django on the data folder, and return the active user of that name."""
    remedy = f"Give the --data-dir that koordui runs with; the demo's is {shlex.quote(str(folder.DEMO_FOLDER))}."
    if (args.data_dir / folder.DEMO_SIZE).exists():
        folder.forget("DATABASE_URL")
    if not environment.text("DATABASE_URL") and not any(args.data_dir.glob("*.sqlite3")):
        raise CommandError(f"There is no koordui database in {args.data_dir}. {remedy}")
    folder.use(args.data_dir)
    django.setup()
    try:
        user = get_user_model().objects.filter(username=args.user, is_active=True).first()
    except DatabaseError as error:
        raise CommandError(f"Cannot read the database: {error}. Start koordui once, so that it is set up.") from error
    if user is None:
        raise CommandError(f"There is no active user named {args.user!r}. The first one is named admin.")
    return user
