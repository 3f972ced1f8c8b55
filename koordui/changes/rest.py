"""What every REST write shares: its options, its idempotency and its answers."""

import hashlib
from collections.abc import Callable
from typing import Any

from django.db import IntegrityError
from django.urls import reverse
from django.utils.http import parse_etags
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.scope import ClusterView
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change
from koordui.changes.operations import Document, Operation
from koordui.changes.serializers import ChangeSerializer, PreviewSerializer, WriteOptions
from koordui.changes.submit import assess, submit, wait_for
from koordui.changes.visibility import redacted
from koordui.core.problems import Invalid
from koordui.web.errors import Refused

MAX_KEY = 200


def etag(kind: str, document: Document) -> str:
    return f'"{HANDLERS[kind].revision(document)}"'


def write_schema(request: Any, responses: dict[int, Any], **more: Any) -> Callable[[Any], Any]:
    """`extend_schema` for a method that calls `WriteView.write`."""
    headers = [
        OpenApiParameter("Idempotency-Key", str, "header", description="A write repeated with its key is made once."),
        OpenApiParameter("If-Match", str, "header", description="The `ETag` that the write is based on."),
    ]
    responses = {200: PreviewSerializer, 202: ChangeSerializer} | responses
    parameters: list[Any] = [WriteOptions, *headers, *more.pop("parameters", ())]
    return extend_schema(request=request, responses=responses, parameters=parameters, **more)


class WriteView(ClusterView):
    def given_options(self, request: Request) -> dict[str, Any]:
        return request.query_params.dict()

    def options_of(self, request: Request) -> dict[str, Any]:
        options = WriteOptions(data=self.given_options(request))
        options.is_valid(raise_exception=True)
        return dict(options.validated_data)

    def writes_nothing(self, request: Request) -> bool:
        return bool(self.options_of(request)["dry_run"])

    def require_match(self, kind: str, document: Document) -> None:
        """Honour ``If-Match`` against the document that an operation will be based on."""
        if header := self.request.headers.get("If-Match"):
            given = {tag.removeprefix("W/") for tag in parse_etags(header) or [f'"{header}"']}
            if given.isdisjoint({"*", etag(kind, document)}):
                raise Refused.because(412, "stale", "It has changed since you read it. Read it again for its ETag.")

    def write(
        self, operations: Callable[[], list[Operation]], answer: Callable[[Change | None], Response], **fields: Any
    ) -> Response:
        """Make a change, and give `answer` once the cluster has it (or with None, if there is nothing to change).

        `operations` is not called for a repeated request, whose objects have moved on by then.
        """
        options = self.options_of(self.request)
        dry_run, expires_at = options.pop("dry_run"), options.pop("expires_at")
        if dry_run:
            assessment = assess(self.access, self.cluster, operations(), expires_at)
            assessment.check()
            return Response(PreviewSerializer(assessment).data)
        identity = self._identity()
        change = self._earlier(**identity)
        if change is None:
            try:
                assessment = assess(self.access, self.cluster, operations(), expires_at)
                change = submit(assessment, source=Change.Source.API, **options | identity | fields)
            except (IntegrityError, Invalid):
                # The same request may have been made twice at once.
                if (change := self._earlier(**identity)) is None:
                    raise
        return self.outcome(change, answer) if change else answer(None)

    def outcome(self, change: Change, answer: Callable[[Change], Response]) -> Response:
        wait_for(change)
        location = {"Location": reverse("api-change", args=[self.cluster.name, change.pk])}
        if change.state == Change.State.APPLIED and change.shown:
            return answer(change)
        if change.under_way or change.state in (Change.State.PROPOSED, Change.State.APPLIED):
            return Response(ChangeSerializer(change, context={"access": self.access}).data, 202, headers=location)
        refused = change.state == Change.State.FAILED and change.problems[0].code == "refused"
        problems = redacted(self.access, change).problems
        raise Refused(400 if refused else 409, problems, location, change=change.pk, state=change.state)

    def _identity(self) -> dict[str, Any]:
        if not (key := self.request.headers.get("Idempotency-Key", "")):
            return {}
        if len(key) > MAX_KEY or not key.isprintable():
            raise serializers.ValidationError(f"An Idempotency-Key is text of at most {MAX_KEY} characters.")
        request = f"{self.request.method} {self.request.path}\n".encode() + self.request.body
        return {"idempotency_key": key, "fingerprint": hashlib.sha256(request).hexdigest()}

    def _earlier(self, idempotency_key: str = "", fingerprint: str = "") -> Change | None:
        if not idempotency_key:
            return None
        change = Change.objects.filter(author=self.access.user, idempotency_key=idempotency_key).first()
        if change and change.fingerprint != fingerprint:
            raise Refused.because(409, "key_reused", "This Idempotency-Key was already used for another request.")
        return change
