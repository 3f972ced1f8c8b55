"""How a process that serves no requests shows that its main loop still turns: it keeps touching a file."""

import os
from contextlib import suppress
from pathlib import Path

VARIABLE = "KOORDUI_HEARTBEAT"
"""Names the file. `koordui run` sets it, and `koordui health` reads the file's age."""


def file_of(data: Path, process: str) -> Path:
    return data / f"{process}.heartbeat"


def touch() -> None:
    if file := os.environ.get(VARIABLE):
        # On a full disk the file may not be made, and the process must outlast that.
        with suppress(OSError):
            Path(file).touch()
