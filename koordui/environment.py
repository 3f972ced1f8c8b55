"""Reading settings from the environment and the data folder."""

import math
import os
import secrets
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

_Number = TypeVar("_Number", int, float)


def refuse(message: str) -> NoReturn:
    """End the process, with no traceback. The message must not quote a value, which may be a misplaced secret."""
    sys.exit(f"koordui: {message}")


def text(name: str, default: str = "") -> str:
    """A variable or, for secrets that are mounted, the content of the file that ``NAME_FILE`` names."""
    if file := os.environ.get(f"{name}_FILE"):
        try:
            return Path(file).read_text().strip()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "It is not text"
            refuse(f"Cannot read the file that {name}_FILE names: {cause}.")
    return os.environ.get(name) or default


def required(name: str) -> str:
    return text(name) or refuse(f"{name} must be set.")


def number(name: str, default: _Number) -> _Number:
    """It must be whole if the default is an int."""
    with suppress(ValueError, OverflowError):
        if math.isfinite(value := type(default)(text(name) or default)):
            return value
    refuse(f"{name} must be a {'whole ' if isinstance(default, int) else ''}number, such as {default:g}.")


def choice(name: str, default: str, *others: str) -> str:
    """One of these words, which may be given in either case."""
    words = {word.lower(): word for word in (default, *others)}
    given = text(name, default).strip().lower()
    return words.get(given) or refuse(f"{name} must be one of these: {', '.join(words.values())}.")


def web_address(name: str) -> str:
    given = text(name).strip()
    with suppress(ValueError):
        parts = urlsplit(given)
        if not given or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in given):
            return given
    refuse(f"{name} must be an http or https address with no user name or password, such as https://example.com/path.")


def names(name: str) -> list[str]:
    return [item.strip() for item in text(name).split(",") if item.strip()]


def folder(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        refuse(f"Cannot keep data in {path}: {error.strerror}. Name another with --data-dir or KOORDUI_DATA_DIR.")
    return path


def private_file(path: Path) -> None:
    """If there is no such file yet, make an empty one that only its owner can read."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)


def stored_secret(path: Path) -> str:
    """The secret in a file that only its owner can read. The first process to ask generates it."""
    try:
        if not path.exists():
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(secrets.token_urlsafe(50))
                draft.flush()
                os.link(draft.name, path)
        return path.read_text()
    except OSError as error:
        refuse(f"Cannot use {path}: {error.strerror}. Check the data folder's permissions, or set KOORDUI_SECRET_KEY.")
