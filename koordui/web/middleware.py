from collections.abc import Callable

from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import add_never_cache_headers

from koordui.core.problems import Problem
from koordui.web.failures import failure

Handler = Callable[[HttpRequest], HttpResponseBase]


def private(get_response: Handler) -> Handler:
    """Keep answers out of shared caches, and NUL, which no name holds and PostgreSQL refuses, out of queries."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
            return failure(request, 400, Problem("invalid", "", "", "The address holds a NUL character."))
        response = get_response(request)
        add_never_cache_headers(response)
        return response

    return middleware
