"""Certificates, and the proxies that can stand between koordui and an API server. Each reaches one loopback port."""

import base64
import contextlib
import http.client
import select
import socket
import socketserver
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

LOGIN = "me", "p@ss:w/rd"
LOGIN_IN_URL = "me:p%40ss%3Aw%2Frd"


class Issued:
    """A certificate without key identifiers. With no `host`, it is an authority or a client's."""

    def __init__(self, name, issuer=None, authority=False, host=None):
        self.private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        self.subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        issuer = issuer or self
        builder = x509.CertificateBuilder(
            issuer.subject,
            self.subject,
            self.private.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + timedelta(days=1),
        ).add_extension(x509.BasicConstraints(ca=authority, path_length=None), critical=False)
        if host:
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        pem = serialization.Encoding.PEM
        self.pem = builder.sign(issuer.private, hashes.SHA256()).public_bytes(pem).decode()
        self.key = self.private.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ).decode()


def encoded(text):
    return base64.b64encode(text.encode()).decode()


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Runs during a `with` block. `seen` is for the handler's notes, and `settings` become attributes."""

    daemon_threads = True

    def __init__(self, handler, certificate=None, **settings):
        super().__init__(("127.0.0.1", 0), handler)
        vars(self).update(settings, port=self.server_address[1], seen=[], tls=None)
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(*certificate)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, address):
        with contextlib.suppress(OSError), self.tls.wrap_socket(request, True) if self.tls else request as connection:
            super().finish_request(connection, address)

    def server_close(self):
        self.shutdown()
        super().server_close()


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, content=b"", headers=()):
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(content)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body


def _tunnel(client, port):
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        peers = {client: upstream, upstream: client}
        while True:
            for source in select.select(list(peers), [], [])[0]:
                if not (data := source.recv(2**16)):
                    return
                peers[source].sendall(data)


class HttpProxy(QuietHandler):
    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != f"Basic {encoded(':'.join(LOGIN))}":
            return self.answer(407)
        self.server.seen.append(self.path.rpartition(":")[0])
        self.send_response(200)
        self.end_headers()
        return _tunnel(self.connection, self.server.upstream)


class SocksProxy(socketserver.StreamRequestHandler):
    def handle(self):
        def counted():
            return self.rfile.read(self.rfile.read(1)[0])

        self.rfile.read(1), counted()
        self.wfile.write(b"\5\2")
        self.rfile.read(1)
        is_known = (counted().decode(), counted().decode()) == LOGIN
        self.wfile.write(b"\1\0" if is_known else b"\1\1")
        if is_known:
            is_name = self.rfile.read(4)[3] == 3
            self.server.seen.append(counted().decode() if is_name else socket.inet_ntoa(self.rfile.read(4)))
            self.rfile.read(2)
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            _tunnel(self.connection, self.server.upstream)


class Frontend(QuietHandler):
    """Serves the API under `prefix`, as Rancher does. With a `token`, it signs in itself, as `kubectl proxy` does."""

    def do_GET(self):
        server, body, path = self.server, self.read_body(), urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        server.seen.append(self.headers["Authorization"])
        if not path.startswith(f"{server.prefix}/"):
            return self.answer(404)
        trust = ssl.create_default_context(cafile=server.api_server.certificate)
        upstream = http.client.HTTPSConnection("127.0.0.1", server.api_server.port, context=trust)
        with contextlib.closing(upstream):
            upstream.putrequest(self.command, path.removeprefix(server.prefix))
            for name, value in self.headers.items():
                if name.startswith(("Authorization", "Impersonate", "Content-Type")):
                    upstream.putheader(name, value)
            if server.token:
                upstream.putheader("Authorization", f"Bearer {server.token}")
            upstream.putheader("Content-Length", len(body))
            upstream.endheaders(body)
            response = upstream.getresponse()
            return self.answer(response.status, response.read())

    do_POST = do_GET
