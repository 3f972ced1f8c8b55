"""A loopback proxy between koordui and a sandbox's API server. It notes every write, and can meddle."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_FORWARDED = ("Authorization", "Accept", "Content-Type", "User-Agent")


@dataclass
class Write:
    method: str
    path: str
    body: str
    status: int = 0
    """The API server's. It stays 0 if the server gave no answer."""
    stored: dict | None = None


class Gateway(ThreadingHTTPServer):
    """`meddle(exchange)` handles each request in place of `exchange.relay()`. While `silent`, nothing is answered."""

    request_queue_size = 128

    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.plane, self.url = plane, f"https://127.0.0.1:{self.server_port}"
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(plane.api_server.certificate, plane.api_server.key)
        self.trust = ssl.create_default_context(cafile=plane.api_server.certificate)
        self.writes, self.statuses, self.watches = [], [], set()
        self.meddle, self.silent, self.closed = Exchange.relay, False, threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.await_voice()
        with contextlib.suppress(OSError, http.client.HTTPException), self.tls.wrap_socket(request, True) as secure:
            super().finish_request(secure, address)

    def await_voice(self):
        if self.silent:
            self.closed.wait()
            raise ConnectionAbortedError

    def handle_error(self, request, address):
        if not self.closed.is_set():
            super().handle_error(request, address)

    def cut_watches(self):
        for upstream in list(self.watches):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(upstream, socket.SHUT_RDWR)

    def server_close(self):
        self.closed.set()
        self.shutdown()
        self.cut_watches()
        super().server_close()


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        port = self.server.plane.api_server.port
        self.upstream = http.client.HTTPSConnection("127.0.0.1", port, context=self.server.trust, timeout=120)

    def finish(self):
        self.upstream.close()
        super().finish()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.await_voice()
        self.server.meddle(self)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    @property
    def writes(self):
        """An access review is posted, but it only asks what koordui may do."""
        return self.command != "GET" and "/selfsubjectaccessreviews" not in self.path

    def relay(self):
        if "watch=1" in self.path:
            self._stream()
        else:
            self.answer(*self.forward())

    def forward(self):
        """Send the request on, and give the status and body of the answer."""
        write = Write(self.command, self.path.partition("?")[0], self.body)
        if self.writes:
            self.server.writes.append(write)
        response = self._ask()
        write.status, content = response.status, response.read()
        if self.writes:
            write.stored = json.loads(content)
        return response.status, content

    def answer(self, status, content, **headers):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def refuse(self, status, message):
        content = json.dumps({"kind": "Status", "status": "Failure", "code": status, "message": message}).encode()
        self.answer(status, content, **({"Retry-After": 1} if status == 429 else {}))

    def hang_up(self):
        self.close_connection = True
        socket.socket.shutdown(self.connection, socket.SHUT_RDWR)

    def _ask(self):
        headers = {name: self.headers[name] for name in _FORWARDED if name in self.headers}
        self.upstream.request(self.command, self.path, self.body.encode() or None, headers)
        response = self.upstream.getresponse()
        self.server.statuses.append(response.status)
        return response

    def _stream(self):
        response = self._ask()
        if response.status != 200:
            return self.answer(response.status, response.read())
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.server.watches.add(upstream := self.upstream.sock)
        try:
            while chunk := response.read1():
                self.server.await_voice()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            return self.wfile.write(b"0\r\n\r\n")
        finally:
            self.server.watches.discard(upstream)


class Ambush:
    """Holds up the second write to a department's teams, before or after the cluster has it, until it is released."""

    def __init__(self, department, landed):
        self.path, self.landed, self.count = f"/elasticquotas/{department}-", landed, 0
        self.sprung, self.released = threading.Event(), threading.Event()

    def __call__(self, exchange):
        ours = exchange.writes and self.path in exchange.path
        self.count += ours
        if not ours or self.count != 2:
            return exchange.relay()
        answer = exchange.forward() if self.landed else None
        self.sprung.set()
        self.released.wait()
        # A request that was held up meets the fault, and reaches the cluster even if its sender has died.
        return exchange.answer(*answer) if answer else exchange.server.meddle(exchange)
