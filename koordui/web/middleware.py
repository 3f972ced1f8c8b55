import re
from collections.abc import Callable

from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import add_never_cache_headers

from koordui.core.problems import Problem
from koordui.web.failures import failure

Handler = Callable[[HttpRequest], HttpResponseBase]
MAX_SEARCH_WORDS = 50
MAX_SEARCH_LENGTH = 1000


def _unfit(request: HttpRequest) -> Problem | None:
    """What is wrong with an address that no database query could be made from."""
    # No name holds a NUL, and PostgreSQL refuses it.
    if "\0" in request.path or "%00" in request.META.get("QUERY_STRING", ""):
        return Problem("invalid", "", "", "The address holds a NUL character.")
    search = request.GET.get("search", "") if request.path_info.startswith("/api/") else ""
    if len(search) > MAX_SEARCH_LENGTH or len(re.findall(r"[^\s,]+", search)) > MAX_SEARCH_WORDS:
        message = f"A search is at most {MAX_SEARCH_WORDS} words and {MAX_SEARCH_LENGTH:,} characters."
        return Problem("invalid", "", "search", message)
    return None


def private(get_response: Handler) -> Handler:
    """Keep answers out of shared caches, and unfit addresses away from the views."""

    def middleware(request: HttpRequest) -> HttpResponseBase:
        if problem := _unfit(request):
            return failure(request, 400, problem)
        response = get_response(request)
        add_never_cache_headers(response)
        return response

    return middleware
