"""A process that serves no requests shows that it is alive by touching a file from its main loop."""

import os
from contextlib import suppress
from pathlib import Path

VARIABLE = "KOORDUI_HEARTBEAT"
"""Names the file. `koordui run` sets it, and `koordui health` reads the file's age."""


def file_of(data: Path, process: str) -> Path:
    return data / f"{process}.heartbeat"


def touch() -> None:
    if file := os.environ.get(VARIABLE):
        # On a full disk this can fail, and the process must keep running.
        with suppress(OSError):
            Path(file).touch()
