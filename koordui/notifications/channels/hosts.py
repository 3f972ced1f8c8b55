"""Which hosts koordui sends to. Private networks are allowed, but not the addresses that hold a cloud's credentials."""

import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from urllib.parse import SplitResult, urlsplit

from koordui.notifications.channels import DeliveryError, invalid

# The metadata services that are not link-local: Alibaba's, and those of AWS and Google over IPv6.
_METADATA = frozenset(map(ip_address, ["100.100.100.200", "fd00:ec2::254", "fd00:ec2::23", "fd20:ce::254"]))
REFUSED = "koordui does not send to link-local, multicast or cloud metadata addresses."


def is_refused(host: str) -> bool:
    """False for a name, which can be judged only by the addresses that it has when a message is sent."""
    try:
        address = ip_address(host.partition("%")[0])
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return address.is_link_local or address.is_multicast or address.is_unspecified or address in _METADATA


def split(url: str, schemes: tuple[str, ...], advice: str) -> SplitResult:
    """Raises Invalid with the `advice`, which must not quote the URL."""
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = url.isascii() and url.isprintable() and " " not in url
        if plain and parts.scheme in schemes and parts.hostname and parts.hostname.encode("idna") and parts.port != 0:
            if is_refused(parts.hostname):
                raise invalid("url", REFUSED)
            return parts
    raise invalid("url", advice)


def check(host: str, port: int) -> None:
    """For a request that may go through a proxy. There, only the proxy may be able to look the name up."""
    with suppress(socket.gaierror):
        resolve(host, port)


def resolve(host: str, port: int) -> list[str]:
    addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if any(map(is_refused, addresses)):
        raise DeliveryError(REFUSED)
    return addresses
