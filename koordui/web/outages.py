"""Recognises errors that mean that the database is full or unavailable, as opposed to a bug in koordui."""

import errno
import shutil
import sqlite3
import time
from contextvars import ContextVar
from pathlib import Path

from django.core.signals import request_started
from django.db import Error, InterfaceError, OperationalError, connection, transaction
from django.db.models.signals import post_save
from django.dispatch import receiver

from koordui.audit.models import AuditEntry
from koordui.core.problems import Problem

FULL, UNAVAILABLE = "disk_full", "database_unavailable"
LEAST_FREE_BYTES = 2**18
REMEMBERED_SECONDS = 10

_SQLITE_OUTAGES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY)
# The connection failed, the server lacks resources or is shutting down, or it is a read-only standby.
_POSTGRES_OUTAGES = ("08", "53", "57P", "25006")
_POSTGRES_FULL = "53100"

_saved: ContextVar[bool] = ContextVar("saved", default=False)
_last_full = float("-inf")


@receiver(request_started)
def _nothing_saved_yet(**_: object) -> None:
    _saved.set(False)


@receiver(post_save)
def _note_saving(sender: type, **_: object) -> None:
    """A request can fail after it has written. Every write saves an audit entry or a change, so note those."""
    if sender is AuditEntry or sender.__name__ == "Change":
        transaction.on_commit(lambda: _saved.set(True))


def is_full() -> bool:
    """koordui cannot see PostgreSQL's disk, so there it goes only by requests that have just failed."""
    if time.monotonic() - _last_full < REMEMBERED_SECONDS:
        return True
    folder = Path(connection.settings_dict["NAME"]).parent
    return connection.vendor == "sqlite" and shutil.disk_usage(folder).free < LEAST_FREE_BYTES


def _code(error: BaseException | None) -> str:
    if isinstance(error, OSError):
        return FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    if not isinstance(error, Error):
        return ""
    if isinstance(cause := error.__cause__, sqlite3.Error):
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if code in _SQLITE_OUTAGES:
            # A write-ahead log that cannot be set up is reported as an I/O error.
            return FULL if code != sqlite3.SQLITE_BUSY and is_full() else UNAVAILABLE
        return FULL if code == sqlite3.SQLITE_FULL else ""
    if state := getattr(cause, "sqlstate", None):
        return FULL if state == _POSTGRES_FULL else UNAVAILABLE if state.startswith(_POSTGRES_OUTAGES) else ""
    return UNAVAILABLE if isinstance(error, OperationalError | InterfaceError) else ""


def outage(error: BaseException | None) -> tuple[int, Problem] | None:
    """The HTTP status and the problem to return, if an outage caused the error."""
    global _last_full
    if not (code := _code(error)):
        return None
    if _saved.get():
        outcome = "Your request was saved first, and will be carried out. Check the history before you send it again."
    elif code == UNAVAILABLE and connection.vendor != "sqlite":
        outcome = "Nothing was written, unless the connection broke during the commit. Check the history."
    else:
        outcome = "Nothing was written."
    if code == UNAVAILABLE:
        cause = "koordui's database is unreachable, busy or read-only."
        return 503, Problem(code, "", "", f"{cause} {outcome} Try again shortly.")
    _last_full = time.monotonic()
    remedy = "Whoever runs koordui must free some space. koordui then continues by itself."
    return 507, Problem(code, "", "", f"The disk that holds koordui's data is full. {outcome} {remedy}")
