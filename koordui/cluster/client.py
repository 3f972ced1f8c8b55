"""The client for a cluster's API server. It returns bytes, so that msgspec decodes only what koordui keeps."""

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
from koordui.cluster.connection import ApiError, ApiStatus, Connection
from koordui.cluster.models import Cluster
from koordui.core.kinds import ApiStruct, Kind, Metadata

R = TypeVar("R", bound=Struct)

FIELD_MANAGER = "koordui"
PAGE_SIZE = 1000
WATCH_SECONDS = 60
CONNECTIONS = 32


class UnreadableObject(ApiError, ValueError):
    """An object that the API server stores, with a value that koordui cannot read."""

    def __init__(self, kind: str, document: bytes | Raw, cause: ValueError) -> None:
        self.metadata = Metadata(**msgspec.structs.asdict(msgspec.json.decode(document, type=_NamedObject).metadata))
        super().__init__(422, f"{kind} {self.metadata.key} cannot be read: {str(cause)[:300]}")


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


class _ObjectName(ApiStruct):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _NamedObject(ApiStruct):
    metadata: _ObjectName


class _PartialObjectMetadata(ApiStruct):
    metadata: Metadata


def metadata(document: bytes | Raw) -> Metadata:
    return msgspec.json.decode(document, type=_PartialObjectMetadata).metadata


class LiveObject(Struct, Generic[R]):
    """An object as the API server has it now."""

    metadata: Metadata
    record: R


def decode(kind: Kind[R], document: bytes | Raw) -> LiveObject[R]:
    try:
        decoded: Any = msgspec.json.decode(document, type=kind.api_type)
        return LiveObject(decoded.metadata, kind.to_record(decoded))
    except ValueError as error:
        raise UnreadableObject(kind.name, document, error) from error


class KubeconfigConnection(Connection):
    """Uses the credentials of a kubeconfig context or, if that is empty, of the pod's service account."""

    def __init__(self, context: str) -> None:
        from kubernetes.client.rest import RESTClientObject

        try:
            self.configuration = kubeconfig.load(context)
            self.configuration.connection_pool_maxsize = CONNECTIONS
            pool = RESTClientObject(self.configuration).pool_manager
        except Exception as error:
            message = f"The credentials cannot be loaded ({type(error).__name__}). Check the kubeconfig with kubectl."
            raise ApiError(0, message) from error
        super().__init__(self.configuration.host, pool, FIELD_MANAGER)

    def auth_headers(self) -> dict[str, str]:
        return {auth["key"]: auth["value"] for auth in self.configuration.auth_settings().values() if auth["value"]}

    def cluster_uid(self) -> str:
        return metadata(self.read("/api/v1/namespaces/kube-system")).uid


class ApiClient:
    """Get it with `api_for`. It is safe to share between threads."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._server_epoch: float | None = None

    def server_time(self) -> float | None:
        """The API server's time now, estimated from the Date header of its latest response."""
        return self._server_epoch and self._server_epoch + time.monotonic()

    @contextmanager
    def _open(self, *request: Any, **options: Any) -> Iterator[urllib3.BaseHTTPResponse]:
        with self._connecting:
            if self._connection is None:
                self._connection = self._verify_identity(KubeconfigConnection(self._cluster.context))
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

    def _verify_identity(self, connection: KubeconfigConnection) -> Connection:
        """Store the UID of the first cluster that the context reaches, and refuse any other cluster from then on."""
        try:
            uid = connection.cluster_uid()
        except ApiError as error:
            if error.transient:
                raise
            advice = "koordui identifies a cluster by that namespace, so grant it `get` on namespaces/kube-system."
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
        """Never retries, since only the caller knows whether that is safe."""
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
        """Yields None once the stream is open, then events until the server ends it. Raises an error event."""
        options = {"watch": 1, "allowWatchBookmarks": 1, "resourceVersion": version, "timeoutSeconds": WATCH_SECONDS}
        decoder = msgspec.json.Decoder(WatchEvent)
        with self._open("GET", f"{path}?{urlencode({**query, **options})}", timeout=WATCH_SECONDS + 10) as response:
            yield None
            for line in response:
                event = decoder.decode(line)
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=ApiStatus)
                    raise ApiError(status.code, status.message)
                yield event


_apis: dict[tuple[int, str], ApiClient] = {}


def api_for(cluster: Cluster) -> ApiClient:
    return _apis.setdefault((cluster.pk, cluster.context), ApiClient(cluster))
