"""Raw requests to a cluster's API server. Responses stay bytes, for msgspec to decode only what koordui keeps."""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec
import urllib3
from django.utils.http import parse_http_date_safe
from msgspec import Raw, Struct

from koordui.cluster import kubeconfig
from koordui.cluster.models import Cluster
from koordui.core.kinds import ApiStruct, Kind, Metadata

R = TypeVar("R", bound=Struct)

FIELD_MANAGER = "koordui"
JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
PAGE_SIZE = 1000
WATCH_SECONDS = 60
CONNECTIONS = 32


class ApiError(Exception):
    """A request that failed. Status 0 means that no answer came, so a write may or may not have been made."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later. A 401 counts, since credentials are read again after one."""
        return self.status in (0, 401, 408, 429) or self.status >= 500

    @property
    def explained(self) -> str:
        """The message, with the remedy if it is RBAC that refused. A webhook's refusal can have the same status."""
        if self.status != 403 or not (denied := re.search(r'cannot (\w+) resource "([^"]+)"', str(self))):
            return str(self)
        return (
            f"{self}. Grant koordui's account {denied[1]} on {denied[2]}, or raise `access` in the Helm chart. "
            "`koordui doctor` lists every missing permission."
        )


class UnreadableObject(ApiError, ValueError):
    """An object that the API server stores, with a value that koordui cannot read."""

    def __init__(self, kind: str, document: bytes | Raw, cause: ValueError) -> None:
        self.metadata = Metadata(**msgspec.structs.asdict(msgspec.json.decode(document, type=_Named).metadata))
        super().__init__(422, f"{kind} {self.metadata.key} cannot be read: {str(cause)[:300]}")


class Status(ApiStruct):
    code: int = 0
    message: str = ""


class _ListMetadata(ApiStruct):
    resource_version: str = ""
    next: str = msgspec.field(default="", name="continue")
    remaining_item_count: int = 0


class ListPage(ApiStruct):
    metadata: _ListMetadata
    items: list[Raw] = []


class WatchEvent(ApiStruct):
    type: str
    object: Raw


class _Name(ApiStruct):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Named(ApiStruct):
    metadata: _Name


class _Object(ApiStruct):
    metadata: Metadata


def metadata(document: bytes | Raw) -> Metadata:
    return msgspec.json.decode(document, type=_Object).metadata


class LiveObject(Struct, Generic[R]):
    """An object as the API server has it now."""

    metadata: Metadata
    record: R


def decode(kind: Kind[R], document: bytes | Raw) -> LiveObject[R]:
    try:
        wire: Any = msgspec.json.decode(document, type=kind.api_type)
        return LiveObject(wire.metadata, kind.to_record(wire))
    except ValueError as error:
        raise UnreadableObject(kind.name, document, error) from error


class Connection:
    def __init__(self, context: str) -> None:
        from kubernetes.client.rest import RESTClientObject

        try:
            self.configuration = kubeconfig.load(context)
            self.configuration.connection_pool_maxsize = CONNECTIONS
            self.pool: urllib3.PoolManager = RESTClientObject(self.configuration).pool_manager
        except Exception as error:
            message = f"The credentials cannot be loaded ({type(error).__name__}). Check the kubeconfig with kubectl."
            raise ApiError(0, message) from error
        self.host: str = self.configuration.host

    @contextmanager
    def open(
        self, method: str, path: str, body: bytes | None = None, content_type: str = "", timeout: float = 15
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        headers = {"Accept": "application/json", "User-Agent": FIELD_MANAGER}
        headers |= {auth["key"]: auth["value"] for auth in self.configuration.auth_settings().values() if auth["value"]}
        if body is not None:
            headers["Content-Type"] = content_type
        try:
            with self.pool.request(
                method,
                self.host + path,
                body=body,
                headers=headers,
                timeout=urllib3.Timeout(connect=5, read=timeout),
                retries=False,
                preload_content=False,
            ) as response:
                if response.status >= 300:
                    raise self._refusal(response)
                yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
            advice = "Check that it is running, and that this machine can reach and trust it."
            raise ApiError(
                0, f"Cannot reach the API server at {self.host}: {error.__cause__ or error}. {advice}"
            ) from error

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> ApiError:
        if response.status == 401:
            return ApiError(401, f"The API server at {self.host} refused the credential. Renew it in the kubeconfig.")
        try:
            message = msgspec.json.decode(response.data, type=Status).message
        except ValueError:
            message = ""
        wait = response.headers.get("Retry-After", "")
        message = message or f"The API server answered {response.status} {response.reason}."
        return ApiError(response.status, message, int(wait) if wait.isdigit() else 0)


class ApiClient:
    """One cluster's API server. Safe to share between threads; get it with `api_for`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._server_epoch: float | None = None

    def server_time(self) -> float | None:
        """The time by the API server's clock, counted on from its latest answer."""
        return self._server_epoch and self._server_epoch + time.monotonic()

    @contextmanager
    def _open(self, *request: Any, **options: Any) -> Iterator[urllib3.BaseHTTPResponse]:
        with self._connecting:
            if self._connection is None:
                self._connection = self._identified(Connection(self._cluster.context))
            connection = self._connection
        try:
            with connection.open(*request, **options) as response:
                if sent := parse_http_date_safe(response.headers.get("Date", "")):
                    self._server_epoch = sent - time.monotonic()
                yield response
        except ApiError as error:
            if error.status in (0, 401):
                self._connection = None
            raise

    def _identified(self, connection: Connection) -> Connection:
        """Bind the cluster's name to the first cluster that it reaches, and refuse any other from then on."""
        try:
            with connection.open("GET", "/api/v1/namespaces/kube-system") as response:
                uid = metadata(response.data).uid
        except ApiError as error:
            if error.transient:
                raise
            advice = "koordui tells clusters apart by that namespace: grant it `get` on namespaces/kube-system."
            raise ApiError(0, f"Missing permission: {error}. {advice}") from error
        row = Cluster.objects.filter(pk=self._cluster.pk)
        if not row.filter(uid=uid).exists() and not row.filter(uid="").update(uid=uid):
            name = self._cluster.name
            raise ApiError(
                0,
                f"{connection.host} is not the cluster that koordui knows as {name}: its kube-system namespace has "
                f"another UID. Correct the kubeconfig or, if the cluster was rebuilt, run `koordui rebind {name}`.",
            )
        return connection

    def ping(self) -> None:
        with self._open("GET", "/version", timeout=5) as response:
            response.read()

    def read(self, path: str, query: Mapping[str, object] | None = None, timeout: float = 15) -> bytes:
        with self._open("GET", f"{path}?{urlencode(query or {})}", timeout=timeout) as response:
            return response.data

    def write(self, method: str, path: str, body: object, content_type: str = "application/json") -> bytes:
        """Sent once: only the caller knows whether it is safe to try again."""
        path = f"{path}?fieldManager={FIELD_MANAGER}"
        with self._open(method, path, msgspec.json.encode(body), content_type) as response:
            return response.data

    def get(self, kind: Kind[R], namespace: str, name: str) -> LiveObject[R] | None:
        try:
            return decode(kind, self.read(kind.path(namespace, name)))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def pages(self, path: str, query: Mapping[str, object] | None = None) -> Iterator[ListPage]:
        """A consistent list. The next page is fetched while the caller works on this one."""

        def fetch(token: str) -> ListPage:
            document = self.read(path, {**(query or {}), "limit": PAGE_SIZE, "continue": token}, timeout=65)
            return msgspec.json.decode(document, type=ListPage)

        page = fetch("")
        with ThreadPoolExecutor(1) as ahead:
            while page.metadata.next:
                following = ahead.submit(fetch, page.metadata.next)
                yield page
                page = following.result()
        yield page

    def watch(self, path: str, query: Mapping[str, object], version: str) -> Iterator[WatchEvent | None]:
        """None once the stream is open, then its events until the server ends it. An error event is raised."""
        options = {"watch": 1, "allowWatchBookmarks": 1, "resourceVersion": version, "timeoutSeconds": WATCH_SECONDS}
        decoder = msgspec.json.Decoder(WatchEvent)
        with self._open("GET", f"{path}?{urlencode({**query, **options})}", timeout=WATCH_SECONDS + 10) as response:
            yield None
            for line in response:
                event = decoder.decode(line)
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=Status)
                    raise ApiError(status.code, status.message)
                yield event


_apis: dict[tuple[int, str], ApiClient] = {}


def api_for(cluster: Cluster) -> ApiClient:
    return _apis.setdefault((cluster.pk, cluster.context), ApiClient(cluster))
