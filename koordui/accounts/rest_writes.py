"""Declaring a REST write, so that its options are checked, documented and honoured."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from http import HTTPStatus
from typing import Any

import msgspec
from django.db import transaction
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.access import access_of
from koordui.web import submissions
from koordui.web.errors import Refused
from koordui.web.options import Contract, Options, fingerprint, options_of
from koordui.web.rest import JSONRenderer

Method = Callable[..., Response]

SECRETS = ("password", "token")
_HEADERS = {
    "Idempotency-Key": "A write that is repeated with its key is made once.",
    "If-Match": "The `ETag` that the write is based on.",
}
_REHEARSED = OpenApiResponse(OpenApiTypes.OBJECT, "For a dry run: what the write would answer, without any secret.")


def write(
    body: Any, responses: dict[int, Any], options: type[Options] = Options, *, if_match: bool = False, **schema: Any
) -> Callable[[Method], Method]:
    """For a method that honours `dry_run` and ``Idempotency-Key`` itself. The `reason` goes to the request's actor."""
    headers = list(_HEADERS) if if_match else ["Idempotency-Key"]
    parameters = [options, *(OpenApiParameter(name, str, "header", description=_HEADERS[name]) for name in headers)]
    parameters += schema.pop("parameters", ())

    def decorate(method: Method) -> Method:
        @wraps(method)
        def with_reason(view: Any, request: Request, *args: Any, **kwargs: Any) -> Response:
            access = access_of(request)
            access.actor = replace(access.actor, reason=options_of(request)["reason"])
            return method(view, request, *args, **kwargs)

        vars(with_reason)["contract"] = Contract(options, body, headers)
        return extend_schema(request=body, responses=responses, parameters=parameters, **schema)(with_reason)  # type: ignore[arg-type]

    return decorate


def database_write(
    body: Any, responses: dict[int, Any], options: type[Options] = Options
) -> Callable[[Method], Method]:
    """For a method that only writes to the database, and waits for nothing. It need not look at any of `Options`."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def honouring(view: Any, request: Request, *args: Any, **kwargs: Any) -> Response:
            def make() -> Response:
                return method(view, request, *args, **kwargs)

            return _rolled_back(make) if options_of(request)["dry_run"] else once(request, make)

        return write(body, {200: _REHEARSED} | responses, options)(honouring)

    return decorate


def _rolled_back(make: Callable[[], Response]) -> Response:
    with transaction.atomic():
        response = make()
        transaction.set_rollback(True)
    unreal = (*SECRETS, "id") if response.status_code == 201 else SECRETS
    return Response(
        {name: value for name, value in (response.data or {}).items() if name not in unreal} | {"dry_run": True}
    )


def once(request: Request, make: Callable[[], Response]) -> Response:
    """Honour ``Idempotency-Key``. If `make` raises an error, the key stays unused."""
    if not (key := request.headers.get("Idempotency-Key")):
        return make()
    access = access_of(request)
    # With the token, so that one token cannot fetch a secret that was answered to another.
    asked = f"{access.token and access.token.pk} {submissions.digest('request', fingerprint(request))}"
    with submissions.claim(access.user, f"Idempotency-Key {key}", asked) as claim:
        if earlier := claim.answer:
            status, data = msgspec.json.decode(earlier)
            if status == HTTPStatus.GONE:
                message = "This was already done, and was not done again. Its token or password is no longer kept."
                raise Refused.because(status, "secret_gone", message)
            return Response(data, status)
        response = make()
        has_secret = any((response.data or {}).get(name) for name in SECRETS)
        later = msgspec.json.encode([HTTPStatus.GONE, None]) if has_secret else b""
        claim.keep(JSONRenderer().render([response.status_code, response.data]), later)
        return response
