"""How a process that serves no requests shows that its main loop still turns: it keeps touching a file."""

import os
from pathlib import Path

VARIABLE = "KOORDUI_HEARTBEAT"
"""Names the file. `koordui run` sets it, and `koordui health` reads the file's age."""


def file_of(data: Path, process: str) -> Path:
    return data / f"{process}.heartbeat"


def touch(**_: object) -> None:
    """Also a receiver for Celery's signals."""
    if file := os.environ.get(VARIABLE):
        Path(file).touch()
