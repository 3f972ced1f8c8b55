"""TLS, proxies and request headers for a kubeconfig's cluster and user, as in client-go's transport."""

import base64
import contextlib
import os
import re
import ssl
import tempfile
import warnings
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit

import urllib3
from urllib3.contrib.socks import SOCKSProxyManager

from koordui.cluster.clientcmd import AuthInfo, ClusterInfo, KubeconfigError, is_url

CONNECTIONS = 32
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def identity_headers(user: AuthInfo, authorization: str) -> urllib3.HTTPHeaderDict:
    pairs = [("Authorization", authorization), ("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    pairs = [(name, value) for name, value in pairs if value]
    pairs += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        pairs += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    headers = urllib3.HTTPHeaderDict()
    for name, value in pairs:
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise KubeconfigError(f"The kubeconfig's value for {name} has a line break or another control character.")
        # Python sends headers in Latin-1, and the API server reads them as UTF-8.
        headers.add(name, value.encode().decode("latin-1"))
    return headers


def connection_pool(cluster: ClusterInfo, client_certificate: bytes) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": CONNECTIONS}
    tls = None
    if cluster.uses_tls:
        tls = _tls_context(cluster, client_certificate)
        options |= {"ssl_context": tls, "server_hostname": cluster.tls_server_name or None}
    if not (proxy := proxy_for(cluster)):
        return urllib3.PoolManager(**options)
    if proxy.scheme.startswith("socks5"):
        # With socks5h, the proxy resolves the server's name, as it does for kubectl.
        return SOCKSProxyManager(proxy._replace(scheme="socks5h").geturl(), **options)
    return _ProxyManager(without_login(proxy), proxy_headers=proxy_headers(proxy), proxy_ssl_context=tls, **options)


def proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    login = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}


class _ProxyManager(urllib3.ProxyManager):
    def _set_proxy_headers(self, url: str, headers: Any = None) -> Any:
        """urllib3 would join repeated headers with commas, and so make one group out of several."""
        return urllib3.HTTPHeaderDict(headers, Host=urlsplit(url).netloc)


def _tls_context(cluster: ClusterInfo, client_certificate: bytes) -> ssl.SSLContext:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.minimum_version, tls.hostname_checks_common_name = ssl.TLSVersion.TLSv1_2, False
    # Go trusts any certificate that it is given, root or not, and does not require key identifiers.
    tls.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        warnings.filterwarnings("ignore", category=urllib3.exceptions.InsecureRequestWarning)
    elif authorities := cluster.authorities():
        try:
            tls.load_verify_locations(cadata=b"\n".join(_CERTIFICATE.findall(authorities)).decode() or "none")
        except ssl.SSLError:
            raise KubeconfigError("The kubeconfig's certificate authority is not a certificate in PEM.") from None
    else:
        tls.load_default_certs()
    if client_certificate:
        # Python reads a key only from a file. Only this user can open it, and it is deleted at once.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(client_certificate)
            try:
                tls.load_cert_chain(file.name, password="")
            except ssl.SSLError as error:
                needs = "They must be in PEM and belong together, and the key must not be encrypted."
                reason = f" ({error.reason})" if error.reason else ""
                raise KubeconfigError(f"The client certificate and key cannot be used{reason}. {needs}") from None
    return tls


def without_login(url: SplitResult) -> str:
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"


def proxy_for(cluster: ClusterInfo) -> SplitResult | None:
    return urlsplit(cluster.proxy_url) if cluster.proxy_url else environment_proxy(urlsplit(cluster.url))


def environment_proxy(server: SplitResult) -> SplitResult | None:
    """The proxy that the environment names for a server, by Go's rules, which differ from Python's."""
    variable = f"{server.scheme.upper()}_PROXY"
    host, port = server.hostname or "", server.port or (443 if server.scheme == "https" else 80)
    if not (proxy := _environment(variable)) or _is_direct(host, port):
        return None
    if not is_url(proxy := proxy if "://" in proxy else f"http://{proxy}", ("http", "https", "socks5", "socks5h")):
        raise KubeconfigError(f"{variable} is not a valid URL. It must start with http://, https:// or socks5://.")
    return urlsplit(proxy)


def _environment(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ip_address(host)
    return None


def _is_direct(host: str, port: int) -> bool:
    address = _address(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    return any(_exempts(rule.strip(), host, port) for rule in _environment("NO_PROXY").lower().split(","))


def _exempts(rule: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers the server."""
    if rule == "*":
        return True
    address = _address(host)
    if "/" in rule:
        with contextlib.suppress(ValueError):
            return address is not None and address in ip_network(rule, strict=False)
    if with_port := re.fullmatch(r"(\[.+\]|[^:]+):(\d+)", rule):
        return int(with_port[2]) == port and _exempts(with_port[1].strip("[]"), host, port)
    if address:
        return address == _address(rule)
    if rule.startswith((".", "*.")):
        return host.endswith(rule.removeprefix("*"))
    return bool(rule) and f".{host}".endswith(f".{rule}")
