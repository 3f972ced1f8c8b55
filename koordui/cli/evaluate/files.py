"""Reads the manifests in the files and folders that the command line names."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from koordui.core.manifests import MAX_FILE_BYTES, Manifest, read_manifests, too_large
from koordui.core.problems import Invalid, Problem

_SUFFIXES = (".yaml", ".yml", ".json")


def read_paths(paths: Iterable[str], *, typed: bool = False) -> list[Manifest]:
    """With `typed`, unquoted values have the types that kubectl gives them. Raises Invalid with every file's errors."""
    manifests: list[Manifest] = []
    problems: list[Problem] = []
    for path in paths:
        is_folder = path != "-" and Path(path).is_dir()
        for file in map(str, _manifest_files(Path(path))) if is_folder else [path]:
            # Bytes of a name that are not UTF-8 cannot go into JSON as they are.
            source = "standard input" if file == "-" else file.encode(errors="replace").decode()
            try:
                data = _read(file, source)
                manifests += read_manifests(data, source, MAX_FILE_BYTES, skip_others=is_folder, typed=typed)
            except Invalid as error:
                problems += error.problems
            except OSError as error:
                problems.append(Problem("unreadable", source, "", f"{source}: {error.strerror}."))
    if problems:
        raise Invalid(problems)
    return manifests


def _manifest_files(folder: Path) -> Iterator[Path]:
    """Skips hidden entries, such as .git and .github."""
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _SUFFIXES and not hidden and not path.is_dir():
            yield path


def _read(file: str, source: str) -> bytes:
    if file != "-" and Path(file).stat().st_size > MAX_FILE_BYTES:
        raise too_large(source, MAX_FILE_BYTES)
    with nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)
