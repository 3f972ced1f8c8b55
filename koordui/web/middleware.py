"""koordui's own middleware, apart from that of `idempotent_forms`."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.models import User
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponseBase, HttpResponseNotAllowed, HttpResponseRedirect
from django.http.request import split_domain_port
from django.urls import reverse
from django.utils.cache import add_never_cache_headers
from django.utils.encoding import escape_uri_path

from koordui.core.problems import Problem
from koordui.logs import REQUEST_ID
from koordui.web.views import error_response

log = logging.getLogger("koordui.request")

Handler = Callable[[HttpRequest], HttpResponseBase]
MAX_SEARCH_WORDS = 50
MAX_SEARCH_LENGTH = 1000
REQUEST_ID_HEADER = "X-Request-ID"
_USABLE_ID = re.compile(r"[A-Za-z0-9_.-]{8,64}")
_PROBED_PATHS = ("/healthz", "/metrics")
_POD_OR_SERVICE = re.compile(r"[0-9]+(\.[0-9]+){3}|\[.+\]|.+\.svc(\.cluster\.local)?")


def admit_probes(get_response: Handler) -> Handler:
    """Load balancers and Prometheus call a pod by its own address, over plain HTTP.

    Such a request is served as if it had come to localhost through the proxy, so the host that it names is never used.
    """

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if request.path_info in _PROBED_PATHS:
            host, _ = split_domain_port(request.META.get("HTTP_HOST", ""))
            if _POD_OR_SERVICE.fullmatch(host):
                request.META.update(HTTP_HOST="localhost", HTTP_X_FORWARDED_PROTO="https")
        return get_response(request)

    return middleware


def _url_problem(request: HttpRequest) -> Problem | None:
    """Finds a URL that would make a database query fail."""
    # No name holds a NUL, and PostgreSQL refuses it.
    if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
        return Problem("invalid", "", "", "The URL contains a NUL character.")
    search = request.GET.get("search", "") if request.path_info.startswith("/api/") else ""
    if len(search) > MAX_SEARCH_LENGTH or len(re.findall(r"[^\s,]+", search)) > MAX_SEARCH_WORDS:
        message = f"A search can have at most {MAX_SEARCH_WORDS} words and {MAX_SEARCH_LENGTH:,} characters."
        return Problem("invalid", "", "search", message)
    return None


def check_url_and_never_cache(get_response: Handler) -> Handler:
    """Refuse URLs that no view can handle, and keep every response out of caches."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if problem := _url_problem(request):
            return error_response(request, 400, problem)
        response = get_response(request)
        if isinstance(response, HttpResponseNotAllowed):
            # Django's own response is empty, so a browser would show its built-in error page.
            allowed = response["Allow"]
            message = f"This URL does not accept {request.method} requests. Nothing was done."
            response = error_response(request, 405, Problem("method_not_allowed", "", "", message))
            response["Allow"] = allowed
        add_never_cache_headers(response)
        return response

    return middleware


class SignInRequiredMiddleware(LoginRequiredMiddleware):
    """A POST cannot be repeated after the sign-in, so tell the user that, and return them to the form's page."""

    def handle_no_permission(self, request: HttpRequest, view_func: Any) -> HttpResponseRedirect:
        if request.method != "POST":
            return super().handle_no_permission(request, view_func)
        if "HX-Request" not in request.headers and request.path != reverse("account_logout"):
            messages.warning(request, "Your session had ended, so nothing was done. Sign in, then try again.")
        # Use only the path, so that the redirect stays on this site.
        page = re.fullmatch(r"https?://[^/]+(/(?![/\\]).*)", request.headers.get("Referer", ""))
        return redirect_to_login(page[1] if page else reverse("home"))


def log_request(get_response: Handler) -> Handler:
    """Log each request, and give it an id that is in its response and in all of its log lines."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        given = request.headers.get(REQUEST_ID_HEADER, "")
        outer = REQUEST_ID.set(given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex)
        try:
            started = time.monotonic()
            response = get_response(request)
            response[REQUEST_ID_HEADER] = REQUEST_ID.get()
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
