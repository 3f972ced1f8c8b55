"""A `koordui up` with default settings and an empty database, reached as a user reaches it."""

import compileall
import contextlib
import copy
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from http.cookies import SimpleCookie
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
import psutil
import urllib3

from benchmarks.cluster import NAME, BenchmarkCluster
from koordui.sandbox.postgres import Postgres
from koordui.sandbox.processes import Child, free_ports, stop

API, PAGES = f"/api/v1/clusters/{NAME}", f"/clusters/{NAME}"
KOORDUI = (sys.executable, "-m", "koordui")
_READ_AGAIN = urllib3.Retry(total=1, redirect=False, allowed_methods=["GET"], respect_retry_after_header=False)
"""The server can close an idle connection just as a request is sent on it."""


def until(check: Callable[[], object], pause: float, timeout: float = 600) -> None:
    deadline = time.monotonic() + timeout
    while not check():
        if time.monotonic() > deadline:
            raise TimeoutError(check)
        time.sleep(pause)


class RunningKoordui:
    def __init__(self, cluster: BenchmarkCluster, folder: Path, environment: dict[str, str]) -> None:
        self.folder, self.password = folder, secrets.token_urlsafe()
        self.url = f"http://127.0.0.1:{free_ports()[0]}"
        self._pool = urllib3.connection_from_url(self.url, maxsize=32, retries=False, timeout=120)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KOORDUI_", "REDIS_"))}
        self.environment = inherited | environment | {"KOORDUI_ADMIN_PASSWORD": self.password}
        options = ["--kubeconfig", cluster.plane.kubeconfig, "--listen", self.url.removeprefix("http://")]
        self._command = [*KOORDUI, "up", *options, "--data-dir", folder]
        self.child: Any = None
        self._headers: dict[str, str] = {}

    def start(self, **environment: str) -> float:
        """Returns the seconds from starting the command until the cluster is synced."""
        started = time.time()
        self.child = Child(self._command, self.folder / "up.log", env=self.environment | environment)
        self.child.wait_until(self._serves)
        self._headers = self._headers or self._sign_in("admin", self.password)
        until(lambda: (cluster := self.json("GET", f"{API}/"))["synced"] and cluster["fresh"], 0.1)
        return time.time() - started

    def stop(self) -> None:
        stop(filter(None, [self.child]), grace=30)

    def _serves(self) -> bool:
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return self._pool.request("GET", "/healthz").status == 200
        return False

    def signed_in_as(self, login: str, password: str) -> "RunningKoordui":
        """The same koordui, for making requests as another user."""
        other = copy.copy(self)
        other._headers = other._sign_in(login, password)
        return other

    def _sign_in(self, login: str, password: str) -> dict[str, str]:
        form = self._pool.request("GET", "/sign-in/")
        [csrf] = re.findall(r'name="csrfmiddlewaretoken" value="(\w+)"', form.data.decode())
        fields = {"login": login, "password": password, "csrfmiddlewaretoken": csrf}
        headers = {"Cookie": form.headers["Set-Cookie"].partition(";")[0]}
        response = self._pool.request("POST", "/sign-in/", fields=fields, headers=headers, redirect=False)
        self.cookies = {
            name: cookie.value
            for header in response.headers.getlist("Set-Cookie")
            for name, cookie in SimpleCookie(header).items()
        }
        return {
            "Cookie": "; ".join(map("=".join, self.cookies.items())),
            "X-CSRFToken": self.cookies["koordui_csrf"],
        }

    def request(self, method: str, path: str, body: object = None) -> bytes:
        """The response's body. Raises an error unless the status is 200, 201 or 204."""
        content = None if body is None else msgspec.json.encode(body)
        return self._send(method, path, content, "application/json")

    def post_yaml(self, path: str, content: bytes) -> bytes:
        return self._send("POST", path, content, "application/yaml")

    def post_form(self, path: str, **fields: str) -> bytes:
        return self._send("POST", path, urlencode(fields).encode(), "application/x-www-form-urlencoded")

    def _send(self, method: str, path: str, content: bytes | None, content_type: str) -> bytes:
        headers = self._headers | {"Content-Type": content_type}
        response = self._pool.urlopen(method, path, content, headers, retries=_READ_AGAIN)
        if response.status not in (200, 201, 204):
            raise RuntimeError(f"{method} {path}: {response.status} {response.data[:500]!r}")
        return response.data

    def get(self, path: str) -> bytes:
        return self.request("GET", path)

    def json(self, method: str, path: str, body: object = None) -> Any:
        return msgspec.json.decode(self.request(method, path, body))

    def processes(self) -> list[psutil.Process]:
        """All of koordui's processes, including Redis but not PostgreSQL."""
        main = psutil.Process(self.child.process.pid)
        return [main, *main.children(recursive=True)]

    def cpu(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())

    def wait_until_idle(self) -> None:
        def idle() -> bool:
            before = self.cpu()
            time.sleep(2)
            return self.cpu() - before < 0.4

        until(idle, 0)


@contextlib.contextmanager
def prepared(cluster: BenchmarkCluster, database: str) -> Iterator[RunningKoordui]:
    # pip does this when it installs koordui.
    for package in "koordui", "quotas", "noderesources":
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=2)
    with contextlib.ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="koordui-bench-")))
        url = exits.enter_context(Postgres()).url if database == "postgresql" else ""
        console = RunningKoordui(cluster, folder, {"DATABASE_URL": url})
        exits.callback(console.stop)
        yield console
