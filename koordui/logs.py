"""Log lines, as text or JSON. Pass a line's own fields as ``extra={"fields": {...}}``."""

import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import msgspec

REQUEST_ID: ContextVar[str] = ContextVar("request_id", default="")

# Libraries quote URLs in their errors, so a URL's password and query are taken out of every line, as API tokens are.
_SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=\S\?)[\w.%-]+=[^\s\"']*|kui_[\w-]{20,}")


def _redacted(text: str) -> str:
    return _SECRETS.sub("[hidden]", text)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {"request_id": REQUEST_ID.get(), **getattr(record, "fields", {})}
    return {name: value for name, value in fields.items() if value != ""}


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={value!r}" for name, value in _fields(record).items())
        return " ".join([super().formatMessage(record), *fields])

    def format(self, record: logging.LogRecord) -> str:
        return _redacted(super().format(record))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        shown = {name: _redacted(value) if isinstance(value, str) else value for name, value in line.items()}
        return msgspec.json.encode(shown).decode()


def configuration(style: str, level: str) -> dict[str, Any]:
    """`level` applies to koordui's own lines. Libraries stay at warnings, since their debug lines hold credentials."""
    formatters = {"text": TextFormatter, "json": JsonFormatter}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"()": formatters[style]}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            **{package: {"level": level.upper()} for package in ("koordui", "quotas", "noderesources")},
            "django": {"level": "WARNING"},
            "django.request": {"level": "ERROR"},
            "gunicorn.error": {"propagate": True},
        },
    }
