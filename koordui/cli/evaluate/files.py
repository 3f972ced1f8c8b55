"""The manifests in the files and folders of a command line."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from koordui.core.manifests import MAX_FILE_BYTES, Manifest, read_manifests, too_large
from koordui.core.problems import Invalid, Problem

_SUFFIXES = (".yaml", ".yml", ".json")


def read_paths(paths: Iterable[str], check: Callable[[list[Manifest]], None] | None = None) -> list[Manifest]:
    """Raises Invalid with the faults of every file. `check` gets the manifests of each file as kubectl reads them."""
    manifests: list[Manifest] = []
    problems: list[Problem] = []
    for path in paths:
        is_folder = path != "-" and Path(path).is_dir()
        for file in map(str, _walk(Path(path))) if is_folder else [path]:
            # Bytes of a name that are not UTF-8 cannot go into JSON as they are.
            source = "standard input" if file == "-" else file.encode(errors="replace").decode()
            try:
                read = partial(read_manifests, _read(file, source), source, MAX_FILE_BYTES, skip_others=is_folder)
                manifests += read()
                if check:
                    check(read(typed=True))
            except Invalid as error:
                problems += error.problems
            except OSError as error:
                problems.append(Problem("unreadable", source, "", f"{source}: {error.strerror}."))
    if problems:
        raise Invalid(problems)
    return manifests


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden entries, such as .git and .github, hold no manifests."""
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _SUFFIXES and not hidden and not path.is_dir():
            yield path


def _read(file: str, source: str) -> bytes:
    if file != "-" and Path(file).stat().st_size > MAX_FILE_BYTES:
        raise too_large(source, MAX_FILE_BYTES)
    with nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)
