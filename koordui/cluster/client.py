"""The client for a cluster's API server. It returns bytes, so that msgspec decodes only what koordui keeps."""

import random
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

from koordui.cluster import kubeconfig, transport
from koordui.cluster.clientcmd import AuthInfo, KubeconfigError
from koordui.cluster.connection import ApiError, ApiStatus, Connection
from koordui.cluster.credentials import Credential, source_for
from koordui.cluster.models import Cluster
from koordui.core.kinds import ApiStruct, Kind, Metadata

R = TypeVar("R", bound=Struct)

FIELD_MANAGER = "koordui"
PAGE_SIZE = 1000
PAGE_ATTEMPTS = 10
WATCH_SECONDS = (45, 60)
"""Each watch asks to end after a random time in this range, so that they do not all reopen together."""
WRITE_SECONDS = 65
"""Longer than the API server works on a request, which includes up to 30 s for a webhook that does not answer."""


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
        try:
            self._config = kubeconfig.load(context)
            proxy = transport.proxy_for(self._config.cluster)
        except KubeconfigError as error:
            raise ApiError(0, str(error)) from error
        super().__init__(self._config.cluster.url, FIELD_MANAGER, transport.without_login(proxy) if proxy else "")
        self._credentials = source_for(self._config)
        self._pools: dict[bytes, urllib3.PoolManager] = {}

    @contextmanager
    def authenticated(self) -> Iterator[tuple[urllib3.PoolManager, Mapping[str, str]]]:
        cluster, user = self._config.cluster, self._config.user
        try:
            # Like kubectl, koordui never sends a credential in the clear.
            credential = self._credentials.current() if cluster.uses_tls else Credential()
            headers = transport.identity_headers(user, credential.authorization)
            # A connection keeps the certificate that it was opened with, so a new one needs a new pool.
            if not (pool := self._pools.get(credential.certificate)):
                pool = transport.connection_pool(cluster, credential.certificate)
                self._pools = {credential.certificate: pool}
        except KubeconfigError as error:
            raise ApiError(401, str(error)) from error
        if not cluster.disable_compression:
            # The API server then compresses large responses, which makes a list of pods about ten times smaller.
            headers["Accept-Encoding"] = "gzip"
        try:
            yield pool, headers
        except ApiError as error:
            if error.status == 401:
                self._credentials.refused(credential)
            if not cluster.uses_tls and user != AuthInfo() and error.status in (400, 401, 403):
                reason = f"koordui sent no credential, since the server {self.host} does not start with https://."
                raise ApiError(error.status, f"{error} {reason}") from error
            raise

    def cluster_uid(self) -> str:
        return metadata(self.read("/api/v1/namespaces/kube-system")).uid


class ApiClient:
    """Get it with `api_for`. It is safe to share between threads."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._server_epoch: float | None = None
        self.cluster_uid = ""
        """Of the cluster that the latest connection reached. It changes after `koordui rebind`."""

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
            if error.status != 403 or "cannot impersonate" in str(error):
                raise ApiError(0, f"koordui cannot use {connection.host}. Check the kubeconfig: {error}") from error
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
        self.cluster_uid = uid
        return connection

    def ping(self) -> None:
        with self._open("GET", "/version", timeout=5) as response:
            response.read()

    def read(self, path: str, query: Mapping[str, object] | None = None, timeout: float = 15) -> bytes:
        with self._open("GET", f"{path}?{urlencode(query or {})}", timeout=timeout) as response:
            return response.data

    def write(
        self, method: str, path: str, body: object, content_type: str = "application/json", dry_run: bool = False
    ) -> bytes:
        """Never retries, since only the caller knows whether that is safe."""
        path = f"{path}?fieldManager={FIELD_MANAGER}" + ("&dryRun=All" if dry_run else "")
        with self._open(method, path, msgspec.json.encode(body), content_type, WRITE_SECONDS) as response:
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

        def fetch(token: str, attempts: int = PAGE_ATTEMPTS) -> ListPage:
            try:
                document = self.read(path, {**(query or {}), "limit": PAGE_SIZE, "continue": token}, timeout=65)
            except ApiError as error:
                # Giving up on a later page would mean asking a busy server for all the earlier ones again.
                if not (token and attempts > 1 and error.transient and 0 < error.retry_after <= 60):
                    raise
                time.sleep(error.retry_after)
                return fetch(token, attempts - 1)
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
        seconds = random.randint(*WATCH_SECONDS)
        options = {"watch": 1, "allowWatchBookmarks": 1, "resourceVersion": version, "timeoutSeconds": seconds}
        decoder = msgspec.json.Decoder(WatchEvent)
        with self._open("GET", f"{path}?{urlencode({**query, **options})}", timeout=seconds + 10) as response:
            yield None
            for line in filter(bytes.strip, response):
                try:
                    event = decoder.decode(line)
                except ValueError as error:
                    raise ApiError(0, f"The watch of {path} was cut off in the middle of an event.") from error
                if event.type == "ERROR":
                    status = msgspec.json.decode(event.object, type=ApiStatus)
                    raise ApiError(status.code or 500, status.message, status.retry_after)
                yield event


_apis: dict[tuple[int, str], ApiClient] = {}


def api_for(cluster: Cluster) -> ApiClient:
    return _apis.setdefault((cluster.pk, cluster.context), ApiClient(cluster))
