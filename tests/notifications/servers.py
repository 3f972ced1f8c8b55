"""SMTP and HTTP servers on loopback, which keep what they receive."""

import base64
import contextlib
import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class _HttpHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.received.append(Received(self.path, self.headers, body))
        server.may_answer.wait()
        with contextlib.suppress(OSError):
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", str(len(server.reply)))
            self.flush_headers()
            self.wfile.write(server.extra_header + b"\r\n" + server.reply)

    def log_message(self, *_):
        pass


class HttpServer(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _HttpHandler)
        self.received, self.status, self.reply, self.extra_header = [], 200, b"ok", b""
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def take(self):
        """The payloads of webhooks since the last call."""
        taken, self.received = self.received, []
        return [request.json for request in taken]


class _SmtpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            self.converse(self.server)

    def say(self, text):
        self.connection.sendall(text.encode() + b"\r\n")

    def converse(self, server):
        self.say("220 ready")
        recipients = []
        while line := self.rfile.readline().decode().strip():
            match line[:4].upper():
                case "EHLO":
                    self.say("250-hello\r\n250-STARTTLS\r\n250 AUTH PLAIN" if server.tls else "250 hello")
                case "STAR":
                    self.say("220 go on")
                    self.connection = server.tls.wrap_socket(self.connection, server_side=True)
                    self.rfile = self.connection.makefile("rb")
                case "AUTH":
                    _, *login = base64.b64decode(line.split()[2]).decode().split("\0")
                    self.say("235 welcome" if tuple(login) == server.login else f"535 {login} is wrong")
                case "RCPT":
                    recipients.append(line.partition("<")[2].rstrip(">"))
                    self.say("550 unknown" if recipients[-1] in server.unknown else "250 ok")
                case "DATA":
                    self.say("354 go on")
                    data = b"".join(iter(self.rfile.readline, b".\r\n"))
                    server.received.append((recipients, email.message_from_bytes(data, policy=email.policy.default)))
                    self.say("250 ok")
                case _:
                    self.say("250 ok")


class SmtpServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _SmtpHandler)
        self.received, self.unknown, self.tls, self.login = [], set(), None, None
        self.port = self.server_address[1]

    def take(self):
        """The text of the e-mail since the last call, by the name in the recipient's address."""
        taken, self.received = self.received, []
        texts = {to.partition("@")[0]: message.get_content() for [to], message in taken}
        assert len(texts) == len(taken)
        return texts


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
