"""The address that the web server listens on."""

import argparse
import contextlib
import errno
import http.client
import re
import socket
from typing import NamedTuple

from koordui.cli import CommandError

_EVERYWHERE = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class Address(NamedTuple):
    host: str
    """An IPv6 address is in brackets. A * stands for every address, both IPv4 and IPv6."""
    port: int

    def __str__(self) -> str:
        host = self.host
        if host == "*":
            host = "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"
        return f"{host}:{self.port}"

    @property
    def local(self) -> str:
        """The address that a client on this machine connects to."""
        return f"{_EVERYWHERE.get(self.host, self.host)}:{self.port}"

    @property
    def allowed_hosts(self) -> str:
        """A server that listens on every interface can be reached by names that it cannot know."""
        return "*" if self.host in _EVERYWHERE else self.host

    def health(self) -> int:
        """The HTTP status that ``/healthz`` returns at this address. Raises OSError."""
        with contextlib.closing(http.client.HTTPConnection(self.local, timeout=5)) as connection:
            connection.request("GET", "/healthz", headers={"Host": "localhost"})
            return connection.getresponse().status

    def checked(self) -> "Address":
        """This address if it is free, with port 0 replaced by a free port."""
        family = socket.AF_INET6 if self.host.startswith("[") else socket.AF_INET
        try:
            with socket.create_server((self.host.strip("[]*"), self.port), family=family) as probe:
                return self._replace(port=probe.getsockname()[1])
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise CommandError(
                    f"Port {self.port} on {self.host} is already in use. Stop the program that uses it, "
                    f"or choose another port with --listen {self.host}:{self.port + 1}."
                ) from error
            raise CommandError(
                f"Cannot listen on {self}: {error.strerror}. Give --listen an address of this machine "
                "and a port above 1023."
            ) from error


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[A-Za-z0-9.-]+|\*):([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000")
    return Address(match[1], int(match[2]))


def add_listen_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        type=parse_address,
        default="127.0.0.1:8000",
        metavar="HOST:PORT",
        help="the address to serve on; *:PORT means every IPv4 and IPv6 address (default: %(default)s)",
    )
