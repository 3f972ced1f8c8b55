"""Django's error views, and ``/healthz``. An error is a page or, under ``/api/``, a problem document."""

import sys
from http import HTTPStatus

import msgspec
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import RequestDataTooBig
from django.db import Error, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string

from koordui.core.problems import Problem
from koordui.web.errors import MEDIA_TYPE, TOO_LARGE, problem_document
from koordui.web.outages import is_full, outage


def error_response(request: HttpRequest, status: int, problem: Problem) -> HttpResponse:
    if request.path_info.startswith("/api/"):
        return HttpResponse(msgspec.json.encode(problem_document(status, [problem])), MEDIA_TYPE, status)
    # While a form's first request is in progress, a reload must send the form again to get the response.
    context = {"title": HTTPStatus(status).phrase, "message": problem.message, "resend": problem.code == "in_progress"}
    # The menu needs the database, which may be what failed.
    return HttpResponse(render_to_string("error.html", context, None if status >= 500 else request), status=status)


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, RequestDataTooBig):
        return error_response(request, 413, TOO_LARGE)
    message = "koordui cannot accept this request. If the URL is right, check that KOORDUI_URL has the same host name."
    return error_response(request, 400, Problem("invalid", "", "", message))


def forbidden(request: HttpRequest, exception: Exception) -> HttpResponse:
    return error_response(
        request, 403, Problem("permission_denied", "", "", str(exception) or "You do not have permission to do this.")
    )


def csrf_failure(request: HttpRequest, reason: str = "") -> HttpResponse:
    message = f"The form has expired, or came from another site. Go back, reload the page and try again. ({reason})"
    return error_response(request, 403, Problem("csrf", "", "", message))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    # A view's Http404 holds a message. The URL resolver's holds the URL patterns, which must not be shown.
    message = next((argument for argument in exception.args if isinstance(argument, str)), "")
    return error_response(request, 404, Problem("not_found", "", "", message or "There is nothing at this URL."))


def server_error(request: HttpRequest) -> HttpResponse:
    if known := outage(sys.exception()):
        response = error_response(request, *known)
        response["Retry-After"] = "10"
        return response
    return error_response(
        request, 500, Problem("internal", "", "", "koordui had an internal error. Its log has the details.")
    )


@login_not_required
def healthz(request: HttpRequest) -> JsonResponse:
    """Whether this process can serve requests. It needs no sign-in, so it says nothing about any cluster."""
    if is_full():
        return JsonResponse({"status": "the disk is full"}, status=503)
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except Error:
        return JsonResponse({"status": "the database is unreachable"}, status=503)
    return JsonResponse({"status": "ok"})
