"""Turns every REST error into an RFC 9457 problem document."""

from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from rest_framework.exceptions import ErrorDetail
from rest_framework.response import Response
from rest_framework.views import exception_handler

from koordui.core.problems import Invalid, Problem
from koordui.web.rest import JSONRenderer

MEDIA_TYPE = "application/problem+json"
TOO_LARGE = Problem(
    "too_large", "", "", f"A request can be at most {settings.DATA_UPLOAD_MAX_MEMORY_SIZE // 2**20} MiB."
)


class RequestRefused(Invalid):
    """Refuses a request with this HTTP status. `members` are added to the problem document."""

    def __init__(
        self, status: int, problems: list[Problem], headers: Mapping[str, str] | None = None, **members: object
    ) -> None:
        super().__init__(problems)
        self.status, self.headers, self.members = status, headers, members

    @classmethod
    def because(cls, status: int, code: str, message: str, *, object: str = "", field: str = "") -> "RequestRefused":
        return cls(status, [Problem(code, object, field, message)])


def problem_document(status: int, problems: list[Problem]) -> dict[str, object]:
    detail = problems[0].message + (f" (And {len(problems) - 1} more.)" if len(problems) > 1 else "")
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "detail": detail, "errors": problems}


def _problems(detail: Any, path: tuple[str, ...] = ()) -> Iterator[Problem]:
    if isinstance(detail, dict):
        for key, inner in detail.items():
            yield from _problems(inner, path if key in ("detail", "non_field_errors") else (*path, str(key)))
    elif isinstance(detail, list):
        for index, inner in enumerate(detail):
            yield from _problems(inner, path if isinstance(inner, str) else (*path, str(index)))
    else:
        code = detail.code if isinstance(detail, ErrorDetail) else None
        yield Problem(code or "invalid", "", ".".join(path), str(detail))


def problem_response(error: Exception, context: dict[str, Any]) -> Response | None:
    # An error is JSON even if the response would have been YAML or HTML.
    context["request"].accepted_renderer, context["request"].accepted_media_type = JSONRenderer(), MEDIA_TYPE
    if isinstance(error, RequestDataTooBig):
        error = RequestRefused(413, [TOO_LARGE])
    if isinstance(error, Invalid):
        refused = error if isinstance(error, RequestRefused) else RequestRefused(400, error.problems)
        document = problem_document(refused.status, refused.problems) | refused.members
        return Response(document, refused.status, headers=refused.headers, content_type=MEDIA_TYPE)
    if response := exception_handler(error, context):
        response.data = problem_document(response.status_code, list(_problems(response.data)))
        response.content_type = MEDIA_TYPE
    return response
