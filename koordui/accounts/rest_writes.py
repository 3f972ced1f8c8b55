"""Decorators for the REST methods that write. They check, document and honour the options that every write takes."""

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
from koordui.web import idempotency
from koordui.web.errors import RequestRefused
from koordui.web.rest import JSONRenderer
from koordui.web.schema import result_or_dry_run
from koordui.web.write_options import CommonWriteOptions, RequestSpec, fingerprint, options_of

Method = Callable[..., Response]

SECRETS = ("password", "token")
_HEADERS = {
    "Idempotency-Key": "If a request is repeated with the same key, the write is made only once.",
    "If-Match": "The `ETag` of the object as you read it. The write returns 412 if the object has changed since.",
}
_DRY_RUN = OpenApiResponse(OpenApiTypes.OBJECT, "For a dry run: what the write would return, without any secret.")


def write(
    body: Any,
    responses: dict[int, Any],
    options: type[CommonWriteOptions] = CommonWriteOptions,
    *,
    if_match: bool = False,
    **schema: Any,
) -> Callable[[Method], Method]:
    """For a method that handles `dry_run` and ``Idempotency-Key`` itself. Its audit entries get the `reason`."""
    headers = list(_HEADERS) if if_match else ["Idempotency-Key"]
    parameters = [options, *(OpenApiParameter(name, str, "header", description=_HEADERS[name]) for name in headers)]
    parameters += schema.pop("parameters", ())

    def decorate(method: Method) -> Method:
        @wraps(method)
        def with_reason(view: Any, request: Request, *args: Any, **kwargs: Any) -> Response:
            access = access_of(request)
            access.actor = replace(access.actor, reason=options_of(request)["reason"])
            return method(view, request, *args, **kwargs)

        vars(with_reason)["request_spec"] = RequestSpec(options, body, headers)
        return extend_schema(request=body, responses=responses, parameters=parameters, **schema)(with_reason)  # type: ignore[arg-type]

    return decorate


def database_write(
    body: Any, responses: dict[int, Any], options: type[CommonWriteOptions] = CommonWriteOptions
) -> Callable[[Method], Method]:
    """For a method that only writes to the database. This handles `dry_run` and ``Idempotency-Key`` for it."""
    responses = responses | {200: result_or_dry_run(responses[200]) if 200 in responses else _DRY_RUN}
    return lambda method: write(body, responses, options)(idempotent(_roll_back_dry_run(method)))


def _roll_back_dry_run(method: Method) -> Method:
    @wraps(method)
    def wrapper(view: Any, request: Request, *args: Any, **kwargs: Any) -> Response:
        if not options_of(request)["dry_run"]:
            return method(view, request, *args, **kwargs)
        with transaction.atomic():
            response = method(view, request, *args, **kwargs)
            transaction.set_rollback(True)
        never_stored = (*SECRETS, "id") if response.status_code == 201 else SECRETS
        data = {name: value for name, value in (response.data or {}).items() if name not in never_stored}
        return Response(data | {"dry_run": True})

    return wrapper


def idempotent(method: Method) -> Method:
    """A request that repeats an ``Idempotency-Key`` gets the first response. An error or a dry run uses up no key."""

    @wraps(method)
    def wrapper(view: Any, request: Request, *args: Any, **kwargs: Any) -> Response:
        if not (key := request.headers.get("Idempotency-Key")) or options_of(request)["dry_run"]:
            return method(view, request, *args, **kwargs)
        access = access_of(request)
        # The token is part of it, so that one token cannot fetch a secret that was returned to another.
        identity = f"{access.token and access.token.pk} {idempotency.digest('request', fingerprint(request))}"
        with idempotency.lock_request(access.user, f"Idempotency-Key {key}", identity) as lock:
            if earlier := lock.response:
                status, data = msgspec.json.decode(earlier)
                if status == HTTPStatus.GONE:
                    message = "This was already done, and was not done again. Its token or password is no longer kept."
                    raise RequestRefused.because(status, "secret_gone", message)
                return Response(data, status)
            response = method(view, request, *args, **kwargs)
            has_secret = any((response.data or {}).get(name) for name in SECRETS)
            redacted = msgspec.json.encode([HTTPStatus.GONE, None]) if has_secret else b""
            lock.save_response(JSONRenderer().render([response.status_code, response.data]), redacted)
            return response

    return wrapper
