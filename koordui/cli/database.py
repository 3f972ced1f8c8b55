"""For the commands that act on the database of a koordui that has run before."""

import argparse
import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import django
from django.contrib.auth import get_user_model
from django.db import DatabaseError, transaction

from koordui import environment
from koordui.cli import CommandError, folder


@contextlib.contextmanager
def opened(data: Path) -> Iterator[None]:
    """Start Django on the data folder, and run the block as one transaction. Models can be imported only inside."""
    if (data / folder.DEMO_SIZE).exists():
        folder.forget("DATABASE_URL")
    if not environment.text("DATABASE_URL") and not any(data.glob("*.sqlite3")):
        raise CommandError(
            f"There is no koordui database in {data}. Give the --data-dir that koordui runs with; "
            f"the demo's is {shlex.quote(str(folder.DEMO_FOLDER))}."
        )
    folder.use(data)
    django.setup()
    try:
        with transaction.atomic():
            yield
    except DatabaseError as error:
        raise CommandError(f"Cannot use the database: {error}. Check that koordui starts with it.") from error


def add_user_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("user", metavar="USER", help="a user's name, such as admin")
    installed = folder.USUAL_FOLDER.exists() or environment.text("KOORDUI_DATA_DIR") or environment.text("DATABASE_URL")
    # Someone who has run nothing but the demo means the demo.
    folder.add_folder_argument(parser, folder.DEMO_FOLDER if not installed and folder.DEMO_FOLDER.exists() else None)


def find_user(name: str) -> Any:
    if user := get_user_model().objects.filter(username=name, is_active=True).first():
        return user
    raise CommandError(f"There is no active user named {name!r}. The first one is named admin.")
