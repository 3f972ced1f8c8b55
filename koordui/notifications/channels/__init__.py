"""The ways to send. Each module checks a destination's URL without the network, and sends to it."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from koordui.core.problems import Invalid, Problem

TIMEOUT = 10
"""The seconds that a connection, and then each reply, may take."""


class DeliveryError(Exception):
    """Its message is shown and logged, so it quotes neither the URL nor anything that the other side said."""


@dataclass(frozen=True)
class Notice:
    """A message as one recipient may read it. The title and each line are plain text, with no control characters."""

    id: str
    event: str
    time: datetime
    cluster: str
    subject: str
    title: str
    lines: list[str]
    url: str


def invalid(field: str, message: str) -> Invalid:
    return Invalid([Problem("invalid", "", field, message)])


def headline(notices: list[Notice]) -> str:
    more = f" (and {len(notices) - 1} more)" if len(notices) > 1 else ""
    return f"koordui: {notices[0].title}{more}"


@contextmanager
def explained() -> Iterator[None]:
    """Turns the network's errors into a DeliveryError."""
    try:
        yield
    except OSError as error:
        causes = {
            socket.gaierror: "The host name is not known.",
            ssl.SSLCertVerificationError: "The server's certificate is not trusted, or is for another host.",
            ssl.SSLError: "The TLS handshake failed. Check the URL's scheme and port.",
            TimeoutError: f"The server did not answer within {TIMEOUT} s.",
            ConnectionRefusedError: "The server refused the connection.",
            OSError: "The connection failed.",
        }
        raise DeliveryError(next(text for kind, text in causes.items() if isinstance(error, kind))) from None
