"""Helpers for the commands that use koordui's database."""

import argparse
import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import django
from django.contrib.auth import get_user_model
from django.db import DatabaseError, transaction

from koordui import environment, heap
from koordui.cli import CommandError, data_dir
from koordui.core.problems import Invalid


def exists_in(data: Path) -> bool:
    return any(data.glob("*.sqlite3"))


def require(data: Path) -> None:
    if not environment.text("DATABASE_URL") and not exists_in(data):
        raise CommandError(
            f"There is no koordui database in {data}. Give the --data-dir that koordui runs with. "
            f"The demo's is {shlex.quote(str(data_dir.DEMO_FOLDER))}."
        )


@contextlib.contextmanager
def started(data: Path) -> Iterator[None]:
    """Start Django on the data folder. Models can be imported only inside the block."""
    if (data / data_dir.DEMO_SIZE).exists():
        data_dir.unset("DATABASE_URL")
    data_dir.use(data)
    with heap.permanent():
        django.setup()
    try:
        yield
    except Invalid as error:
        raise CommandError(error) from error
    except DatabaseError as error:
        remedy = "DATABASE_URL, and that its server is running" if environment.text("DATABASE_URL") else data
        raise CommandError(f"Cannot use the database: {error}\nCheck {remedy}.") from error


@contextlib.contextmanager
def opened(data: Path) -> Iterator[None]:
    """Run the block as one transaction, on a database that exists."""
    require(data)
    with started(data), transaction.atomic():
        yield


def add_user_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("user", metavar="USER", help="a user's name, such as admin")
    installed = (
        data_dir.DEFAULT_FOLDER.exists() or environment.text("KOORDUI_DATA_DIR") or environment.text("DATABASE_URL")
    )
    # Someone who has run nothing but the demo means the demo.
    data_dir.add_folder_argument(
        parser, data_dir.DEMO_FOLDER if not installed and data_dir.DEMO_FOLDER.exists() else None
    )


def find_user(name: str) -> Any:
    if user := get_user_model().objects.filter(username=name, is_active=True).first():
        return user
    raise CommandError(f"There is no active user named {name!r}. The first one is named admin.")
