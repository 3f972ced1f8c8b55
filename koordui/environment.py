"""Reading settings from the environment and the data folder."""

import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def text(name: str, default: str = "") -> str:
    """A variable or, for secrets that are mounted, the content of the file that ``NAME_FILE`` names."""
    if file := os.environ.get(f"{name}_FILE"):
        return Path(file).read_text().strip()
    return os.environ.get(name) or default


def required(name: str) -> str:
    return text(name) or sys.exit(f"koordui: {name} must be set.")


def names(name: str) -> list[str]:
    return [item.strip() for item in text(name).split(",") if item.strip()]


def private_file(path: Path) -> None:
    """If there is no such file yet, make an empty one that only its owner can read."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def stored_secret(path: Path) -> str:
    """The secret in a file that only its owner can read. The first process to ask generates it."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(50))
            draft.flush()
            os.link(draft.name, path)
    return path.read_text()
