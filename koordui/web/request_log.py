"""Logs each request, and gives it an id that is in its response and in all of its log lines."""

import logging
import re
import time
import uuid

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponseBase
from django.utils.encoding import escape_uri_path

from koordui.logs import REQUEST_ID
from koordui.web.middleware import Handler

log = logging.getLogger("koordui.request")

HEADER = "X-Request-ID"
_USABLE_ID = re.compile(r"[A-Za-z0-9_.-]{8,64}")


def log_request(get_response: Handler) -> Handler:
    def middleware(request: HttpRequest) -> HttpResponseBase:
        given = request.headers.get(HEADER, "")
        outer = REQUEST_ID.set(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)
        try:
            started = time.monotonic()
            response = get_response(request)
            response[HEADER] = REQUEST_ID.get()
            _log(request, response.status_code, time.monotonic() - started)
            return response
        finally:
            REQUEST_ID.reset(outer)

    return middleware


def _log(request: HttpRequest, status: int, seconds: float) -> None:
    """The query is left out, since it holds the authorization code of an OIDC sign-in."""
    # Name the user only if they are already loaded, so that logging never needs the database.
    users = (vars(request).get("user"), vars(request).get("_cached_user"))
    fields = {
        "method": request.method,
        "path": escape_uri_path(request.path),
        "status": status,
        "ms": round(seconds * 1000, 1),
        "user": next((user.username for user in users if type(user) is User), ""),
    }
    routine = request.path_info == "/healthz" and status == 200
    log.log(logging.DEBUG if routine else logging.INFO, "request", extra={"fields": fields})
