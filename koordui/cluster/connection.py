"""HTTP requests to an API server, and their errors. The sandbox uses this too, so it does not import Django."""

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import msgspec
import urllib3

from koordui.core.kinds import ApiStruct

JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
LONGEST_RETRY_AFTER = 3600
_CHART_SWITCHES = {
    ("get", "pods"): "reclaim",
    ("create", "pods/eviction"): "reclaim",
    ("list", "poddisruptionbudgets"): "reclaim",
    ("patch", "pods"): "enforceBudgets",
    **{
        (verb, resource): "enforceBudgets"
        for verb in ("get", "create", "patch", "delete")
        for resource in ("mutatingadmissionpolicies", "mutatingadmissionpolicybindings")
    },
}
"""By verb and resource, the value in the Helm chart that grants a permission which no level of ``access`` has."""


class ApiError(OSError):
    """A request failed. Status 0 means that no response came, so a write may or may not have been made."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = min(retry_after, LONGEST_RETRY_AFTER)

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later. A 401 counts, since credentials are read again after one."""
        return self.status in (0, 401, 408, 429) or self.status >= 500

    @property
    def explained(self) -> str:
        """The message, with the remedy if RBAC refused the request. A webhook can also refuse with 403."""
        if self.status != 403 or not (denied := re.search(r'cannot (\w+) resource "([^"]+)"', str(self))):
            return str(self)
        switch = _CHART_SWITCHES.get((denied[1], denied[2]))
        in_chart = f"set `{switch}=true`" if switch else "raise `access`"
        return (
            f"{self}. Grant koordui's account {denied[1]} on {denied[2]}, or {in_chart} in the Helm chart. "
            "`koordui doctor` lists every missing permission."
        )


class _StatusDetails(ApiStruct):
    retry_after_seconds: int = 0


class ApiStatus(ApiStruct):
    """Kubernetes' ``Status``, the body of an error."""

    code: int = 0
    message: str = ""
    details: _StatusDetails | None = None

    @property
    def retry_after(self) -> int:
        return self.details.retry_after_seconds if self.details else 0


class Connection:
    """Requests to one API server. It is safe to share between threads."""

    def __init__(self, host: str, user_agent: str, proxy: str = "") -> None:
        """`proxy` is only named in messages."""
        self.host, self._user_agent, self._proxy = host, user_agent, proxy

    def authenticated(self) -> AbstractContextManager[tuple[urllib3.PoolManager, Mapping[str, str]]]:
        """The pool and the headers for one request, since a token or a client certificate can be renewed."""
        raise NotImplementedError

    @contextmanager
    def open(
        self, method: str, path: str, body: bytes | None = None, content_type: str = "", timeout: float = 15
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """Send the request once, and yield the response with its body unread. Every failure is an ApiError."""
        with self.authenticated() as (pool, identity):
            headers = urllib3.HTTPHeaderDict(identity)
            headers.update({"Accept": "application/json", "User-Agent": self._user_agent})
            if body is not None:
                headers["Content-Type"] = content_type
            try:
                with pool.request(
                    method,
                    self.host + path,
                    body=body,
                    headers=headers,
                    timeout=urllib3.Timeout(connect=5, read=timeout),
                    retries=False,
                    preload_content=False,
                ) as response:
                    if response.status >= 300:
                        raise self._error(response)
                    yield response
            except ApiError:
                raise
            except (urllib3.exceptions.HTTPError, OSError) as error:
                where = f"{self.host} through the proxy {self._proxy}" if self._proxy else self.host
                advice = "Check that it is running, and that this machine can reach it and trusts its certificate."
                message = f"Cannot reach the API server at {where}: {error.__cause__ or error}. {advice}"
                raise ApiError(0, message) from error

    def read(self, path: str, timeout: float = 15) -> bytes:
        with self.open("GET", path, timeout=timeout) as response:
            return response.data

    def _error(self, response: urllib3.BaseHTTPResponse) -> ApiError:
        if response.status == 401:
            return ApiError(401, f"The API server at {self.host} refused the credential. Renew it in the kubeconfig.")
        try:
            status = msgspec.json.decode(response.data, type=ApiStatus)
        except ValueError:
            status = ApiStatus()
        wait = response.headers.get("Retry-After", "")
        message = status.message or f"The API server returned {response.status} {response.reason}."
        return ApiError(response.status, message, int(wait) if wait.isdecimal() else status.retry_after)
