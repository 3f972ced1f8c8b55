import socket
import ssl

import pytest

from koordui.sandbox.certificates import self_signed
from tests.notifications.servers import HttpServer, SmtpServer, serving


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, settings):
    """If the code under test looks for any other host, the test fails, and nothing is contacted."""
    real, others = socket.getaddrinfo, []

    def getaddrinfo(host, *args, **options):
        if host not in ("127.0.0.1", "localhost"):
            others.append(host)
            raise socket.gaierror
        return real(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("django.core.mail.utils.DNS_NAME._fqdn", "localhost", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    settings.LINK_URL = "https://console.example.com/koordui"
    yield
    assert not others


@pytest.fixture
def http():
    with serving(HttpServer()) as server:
        yield server
        server.may_answer.set()


@pytest.fixture
def smtp():
    with serving(SmtpServer()) as server:
        yield server


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, with a certificate that this process trusts."""
    certificate, key = self_signed(tmp_path, "server")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(name, str(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context
