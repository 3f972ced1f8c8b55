"""Webhooks, signed as the Standard Webhooks specification says.

This uses `http.client` because it follows no redirect, logs nothing, and takes a socket that is already connected.
"""

import hmac
import socket
import ssl
import time
from base64 import b64decode, b64encode
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import SplitResult

import msgspec

from koordui.cluster.clientcmd import KubeconfigError
from koordui.cluster.transport import environment_proxy, proxy_headers
from koordui.notifications.channels import TIMEOUT, DeliveryError, Notice, explained, hosts, invalid
from koordui.notifications.credentials import Credentials

_ADVICE = "Give an http or https URL with no user name or password, such as https://example.com/hook."


def parse(credentials: Credentials) -> tuple[SplitResult, bytes]:
    """The URL and the signing key."""
    parts = hosts.split(credentials.url, ("http", "https"), _ADVICE)
    if "@" in parts.netloc:
        raise invalid("url", _ADVICE)
    key = b""
    with suppress(ValueError):
        key = b64decode(credentials.secret.removeprefix("whsec_"), validate=True)
    if not 24 <= len(key) <= 64:
        raise invalid("secret", "Give 24 to 64 random bytes in base64, such as the output of: openssl rand -base64 32")
    return parts, key


def signature(key: bytes, message_id: str, timestamp: int, body: bytes) -> str:
    return "v1," + b64encode(hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")).decode()


def send(credentials: Credentials, notice: Notice) -> None:
    parts, key = parse(credentials)
    data = {"cluster": notice.cluster, "subject": notice.subject, "title": notice.title, "url": notice.url}
    payload = {"type": notice.event, "timestamp": notice.time, "data": data | {"text": "\n".join(notice.lines)}}
    body, now = msgspec.json.encode(payload), int(time.time())
    headers = {
        "Host": parts.netloc,
        "Content-Type": "application/json",
        "User-Agent": "koordui",
        "webhook-id": notice.id,
        "webhook-timestamp": str(now),
        "webhook-signature": signature(key, notice.id, now, body),
    }
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    target = (parts.path or "/") + (parts.query and f"?{parts.query}")
    with explained(), closing(HTTPConnection(host, port)) as connection:
        connection.sock = _open(parts, host, port)
        if parts.scheme == "https":
            connection.sock = ssl.create_default_context().wrap_socket(connection.sock, server_hostname=host)
        try:
            connection.request("POST", target, body, headers)
            with connection.getresponse() as response:
                status = response.status
        except HTTPException:
            raise DeliveryError("The server gave no HTTP response.") from None
    if 300 <= status < 400:
        raise DeliveryError(f"The server returned {status}. koordui follows no redirects, so give the final URL.")
    if not 200 <= status < 300:
        raise DeliveryError(f"The server returned {status}.")


def _open(url: SplitResult, host: str, port: int) -> socket.socket:
    """Only https goes through a proxy, which could read the URL and the message of any other request."""
    try:
        proxy = environment_proxy(url) if url.scheme == "https" else None
    except KubeconfigError as error:
        raise DeliveryError(str(error)) from None
    if not proxy:
        return _connect(host, port)
    if proxy.scheme != "http":
        raise DeliveryError("For a webhook, HTTPS_PROXY must begin with http://, or NO_PROXY must name its host.")
    hosts.check(host, port)
    tunnel = HTTPConnection(proxy.hostname or "", proxy.port or 80, timeout=TIMEOUT)
    tunnel.set_tunnel(host, port, proxy_headers(proxy))
    try:
        tunnel.connect()
    except (OSError, HTTPException):
        tunnel.close()
        raise DeliveryError("The proxy in HTTPS_PROXY cannot be reached, or did not connect to the server.") from None
    return tunnel.sock


def _connect(host: str, port: int) -> socket.socket:
    """It connects to an address that was checked, since a second look-up could give another."""
    *others, last = hosts.resolve(host, port)
    for address in others:
        with suppress(OSError):
            return socket.create_connection((address, port), TIMEOUT)
    return socket.create_connection((last, port), TIMEOUT)
