"""The data folder that ``--data-dir`` names."""

import argparse
import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from koordui import heap
from koordui.cli import CommandError
from koordui.sandbox.processes import private_folder

DEFAULT_FOLDER = platformdirs.user_data_path("koordui")
DEMO_FOLDER = platformdirs.user_data_path("koordui-demo")
DEMO_CLUSTER = "demo-cluster"
IGNORED_BY_DEMO = ("DATABASE_URL", "REDIS_URL", "KUBECONFIG", "KOORDUI_KUBECONFIG", "KOORDUI_CONTEXTS")
"""The demo unsets these, since they would point it at a real database, broker or cluster."""
DEMO_SIZE = "demo-size.json"
"""Marks the folder of a demo whose cluster is complete."""
UNSHOWN_PASSWORD = "unshown-password"
"""Holds the generated password from its creation until it is printed, so that a failed start does not lose it."""


def add_folder_argument(parser: argparse.ArgumentParser, default: Path | None = None) -> None:
    parser.add_argument(
        "--data-dir",
        type=lambda text: Path(text).expanduser().absolute(),
        default=str(default or os.environ.get("KOORDUI_DATA_DIR") or DEFAULT_FOLDER),
        metavar="DIR",
        help="where koordui keeps its data (default: %(default)s)",
    )


def use(folder: Path) -> None:
    """Point this process, and those it starts, at the folder."""
    os.environ.update(KOORDUI_DATA_DIR=str(folder), DJANGO_SETTINGS_MODULE="koordui.settings")
    heap.configure()


def unset(*settings: str) -> None:
    """Unset each NAME and NAME_FILE, for this process and those it starts."""
    for name in settings:
        os.environ.pop(name, None)
        os.environ.pop(f"{name}_FILE", None)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder during the block. The kernel releases the lock however this process ends."""
    try:
        lock = (private_folder(folder) / "lock").open("a+")
    except OSError as error:
        raise CommandError(f"Cannot keep data in {folder}: {error.strerror}. Name another with --data-dir.") from error
    with lock:
        lock.seek(0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(
                f"Another koordui (process {lock.read()}) is running on {folder}. "
                "Stop it, or name another folder with --data-dir."
            ) from None
        lock.truncate(0)
        print(os.getpid(), end="", file=lock, flush=True)
        yield
