"""A client for the sandbox's own API server. Objects are plain dicts, and a kind is given by its name."""

import base64
import ssl
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3

from koordui.cluster.connection import MERGE_PATCH, ApiError, Connection
from koordui.sandbox.resources import RESOURCES, Manifest

T = TypeVar("T")
_CONNECTIONS = 16
_TIMEOUT = 120


def concurrently(action: Callable[[T], object], items: Iterable[T]) -> None:
    """Do `action` to every item on several threads, taking items only as they are needed. Raises the first error."""
    started: deque[Future[object]] = deque()
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        for item in items:
            started.append(pool.submit(action, item))
            if len(started) > 4 * _CONNECTIONS:
                started.popleft().result()
        for future in started:
            future.result()


class Client(Connection):
    """Plays kubectl, a kubelet or a koordlet. Its writes are recorded under the field manager `manager`."""

    def __init__(self, kubeconfig: Path, manager: str = "kubectl") -> None:
        """`kubeconfig` must be one that a ControlPlane wrote."""
        config = msgspec.json.decode(kubeconfig.read_bytes())
        cluster, self._token = config["clusters"][0]["cluster"], config["users"][0]["user"]["token"]
        trust = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
        self._pool = urllib3.PoolManager(ssl_context=trust, maxsize=_CONNECTIONS)
        super().__init__(cluster["server"], manager)

    def authenticated(self) -> AbstractContextManager[tuple[urllib3.PoolManager, dict[str, str]]]:
        return nullcontext((self._pool, {"Authorization": f"Bearer {self._token}"}))

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Returns the decoded response. A PATCH is a JSON merge patch."""
        content_type = MERGE_PATCH if method == "PATCH" else "application/json"
        encoded = None if body is None else msgspec.json.encode(body)
        with self.open(method, path, encoded, content_type, _TIMEOUT) as response:
            content = response.data
        return msgspec.json.decode(content) if content.startswith(b"{") else content.decode()

    def create(self, manifest: Manifest) -> Manifest:
        """Create the object, with its status if it has one."""
        kind, namespace = manifest["kind"], manifest["metadata"].get("namespace", "")
        created: Manifest = self.request("POST", RESOURCES[kind].path(namespace), manifest)
        # Only a Node keeps the status that it is created with.
        if "status" in manifest and RESOURCES[kind].status and kind != "Node":
            return self.patch_status(kind, created["metadata"]["name"], manifest["status"], namespace)
        return created

    def ensure(self, manifest: Manifest) -> None:
        """Create the object unless one of that name exists."""
        try:
            self.create(manifest)
        except ApiError as error:
            if error.status != 409:
                raise

    def get(self, kind: str, name: str, namespace: str = "") -> Manifest:
        found: Manifest = self.request("GET", RESOURCES[kind].path(namespace, name))
        return found

    def patch(self, kind: str, name: str, patch: Manifest, namespace: str = "") -> Manifest:
        patched: Manifest = self.request("PATCH", RESOURCES[kind].path(namespace, name), patch)
        return patched

    def patch_status(self, kind: str, name: str, status: Manifest, namespace: str = "") -> Manifest:
        return self.patch(kind, f"{name}/status" if RESOURCES[kind].status else name, {"status": status}, namespace)

    def delete(self, kind: str, name: str = "", namespace: str = "") -> None:
        """Delete at once, since no kubelet would confirm a pod's end. With no name, delete all of the kind."""
        self.request("DELETE", RESOURCES[kind].path(namespace, name) + "?gracePeriodSeconds=0")

    def pages(self, kind: str, namespace: str = "", **query: str) -> Iterator[Manifest]:
        """The pages of a list. `query` takes parameters such as ``labelSelector``."""
        resume = ""
        while True:
            parameters = urlencode(query | {"limit": "500", "continue": resume})
            page = self.request("GET", f"{RESOURCES[kind].path(namespace)}?{parameters}")
            yield page
            if not (resume := page["metadata"].get("continue")):
                return

    def watch(self, kind: str, version: str) -> Iterator[Manifest]:
        """The events after that resource version, for at most a minute."""
        path = f"{RESOURCES[kind].path()}?watch=1&allowWatchBookmarks=1&timeoutSeconds=60&resourceVersion={version}"
        with self.open("GET", path, timeout=_TIMEOUT) as response:
            yield from map(msgspec.json.decode, response)

    def list(self, kind: str, namespace: str = "", **query: str) -> list[Manifest]:
        identity = {"apiVersion": RESOURCES[kind].api_version, "kind": kind}
        return [identity | item for page in self.pages(kind, namespace, **query) for item in page["items"]]
