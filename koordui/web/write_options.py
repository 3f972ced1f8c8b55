"""The options of a REST write, such as ``?dry_run=true``. An option that a request does not support is an error.

The default permission class parses the options of every write. A method with no `RequestSpec` accepts none.
"""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import msgspec
from rest_framework import exceptions, serializers
from rest_framework.request import Request

from koordui.audit.actors import MAX_REASON
from koordui.core.problems import Invalid, Problem

MAX_KEY = 200
MAX_PROBLEMS = 20
KNOWN = ("dry_run", "confirm", "reason", "propose", "starts_at", "expires_at", "recursive", "prune")
"""Every option that at least one write accepts."""
PRECONDITIONS = ("If-Match", "If-None-Match", "If-Unmodified-Since")


class LengthRequired(exceptions.APIException):
    """Django would treat a chunked body as empty."""

    status_code, default_code = 411, "length_required"
    default_detail = "Send the body with a Content-Length, and not in chunks."


class CommonWriteOptions(serializers.Serializer[Any]):
    """The options that every write accepts."""

    dry_run = serializers.BooleanField(default=False, help_text="Return the preview, and write nothing.")
    confirm = serializers.BooleanField(default=False, help_text="Make the write even if it has harmful effects.")
    reason = serializers.CharField(
        default="",
        allow_blank=True,
        max_length=MAX_REASON,
        help_text="Why you make this write. It is recorded in the history.",
    )


@dataclass(frozen=True)
class RequestSpec:
    """The options, body and headers that one method of an endpoint accepts."""

    options: type[serializers.Serializer[Any]] = serializers.Serializer
    body: Any = object
    """None if it takes no body. If this is a subclass of CommonWriteOptions, the body may hold options too."""
    headers: Collection[str] = ()


def options_of(request: Request) -> dict[str, Any]:
    """The options of a write, with their defaults. Raises an error for any that the endpoint does not support."""
    if "options" not in vars(request):
        assert request.parser_context and request.method
        view = request.parser_context["view"]
        # A view that never writes is safe to repeat.
        undeclared = RequestSpec(headers=["Idempotency-Key"] if only_reads(view) else [])
        method = getattr(view, request.method.lower())
        vars(request)["options"] = _read(request, getattr(method, "request_spec", undeclared))
    return dict(vars(request)["options"])


def only_reads(view: object) -> bool:
    """Whether the view sets ``writes_nothing``, which means that it uses POST only because it needs a body."""
    return getattr(view, "writes_nothing", False)


def fingerprint(request: Request) -> bytes:
    """The bytes are equal for two requests with the same method, URL and body."""
    query = urlencode(sorted(request.query_params.items()))
    return f"{request.method} {request.path}{query and '?'}{query}\n".encode() + request.body


def _read(request: Request, spec: RequestSpec) -> dict[str, Any]:
    if "Transfer-Encoding" in request.headers and not request.headers.get("Content-Length"):
        raise LengthRequired
    fields = spec.options().fields
    given: dict[str, list[Any]] = dict(request.query_params.lists())
    problems = [
        *_header_problems(request, spec),
        *(_unknown_name(name, fields) for name in given if name not in fields),
    ]
    if isinstance(spec.body, type) and issubclass(spec.body, CommonWriteOptions):
        own = spec.body().fields
        for name, value in dict(request.data).items():
            if name in fields:
                given[name] = [*given.get(name, ()), value]
            elif name not in own and len(problems) < MAX_PROBLEMS:
                problems.append(_unknown_name(name, own, "field"))
    else:
        problems += _body_problems(request.body, spec)
    if problems:
        raise Invalid(problems[:MAX_PROBLEMS])
    options = spec.options(data={name: values[0] for name, values in given.items()})
    options.is_valid(raise_exception=True)
    for name, values in given.items():
        if not all(_parses_to(fields[name], value, options.validated_data[name]) for value in values[1:]):
            message = f"The option {name} is given more than once, with different values."
            raise Invalid([Problem("repeated_option", "", name, message)])
    return dict(options.validated_data)


def _parses_to(field: "serializers.Field[Any, Any, Any, Any]", text: object, value: object) -> bool:
    try:
        return bool(field.run_validation(text) == value)
    except serializers.ValidationError:
        return False


def _known_as(name: str) -> str | None:
    """The option with this name, ignoring case and punctuation."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((option for option in KNOWN if option.replace("_", "") == letters), None)


def _unknown_name(name: str, taken: Collection[str], noun: str = "option") -> Problem:
    name = name[:100]
    if name in KNOWN:
        return Problem("unsupported_option", "", name, f"This request does not take the option {name}.")
    if meant := difflib.get_close_matches(_known_as(name) or name.lower(), list(taken), 1, 0.75):
        advice = f"Did you mean {meant[0]}?"
    else:
        advice = f"This request takes {', '.join(taken) or 'none'}."
    return Problem(f"unknown_{noun}", "", name, f"There is no {noun} {name!r}. {advice}")


def _header_problems(request: Request, spec: RequestSpec) -> Iterator[Problem]:
    for name in (*PRECONDITIONS, "Idempotency-Key"):
        if (value := request.headers.get(name)) is None:
            continue
        if name not in spec.headers:
            yield Problem("unsupported_option", "", name, f"This request does not support the header {name}.")
        elif not value.strip():
            yield Problem("invalid", "", name, f"The header {name} is empty.")
        elif name == "Idempotency-Key" and (len(value) > MAX_KEY or not value.isprintable()):
            yield Problem(
                "invalid", "", name, f"An Idempotency-Key must be printable text of at most {MAX_KEY} characters."
            )


def _body_problems(body: bytes, spec: RequestSpec) -> Iterator[Problem]:
    """Checks that a body holds no options. The endpoint validates everything else in it."""
    try:
        names = list(
            msgspec.json.decode(body.decode("utf-8-sig").strip() or "{}", type=dict[str, msgspec.Raw] | None) or ()
        )
    except (ValueError, RecursionError):
        if spec.body is None:
            yield Problem("unknown_field", "", "", "This request takes no body. Give its options in the query.")
        return
    for name in names:
        if (option := _known_as(name)) and option in spec.options().fields:
            message = f"The body cannot hold {name[:100]!r}. Give the option in the query, as ?{option}=…"
            yield Problem("unknown_field", "", name[:100], message)
        elif option:
            yield Problem("unknown_field", "", name[:100], f"This request does not take the option {option}.")
        elif spec.body is None:
            yield Problem(
                "unknown_field", "", name[:100], f"This request takes no body, so it cannot hold {name[:100]!r}."
            )
