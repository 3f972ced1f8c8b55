"""The base view of every REST write that makes a change. It handles dry runs, If-Match and Idempotency-Key."""

import hashlib
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from django.urls import reverse
from django.utils.http import parse_etags
from msgspec.structs import replace
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.base_views import ClusterView
from koordui.accounts.rest_writes import Method, write
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change
from koordui.changes.operations import Document, Operation
from koordui.changes.permissions import redact_change
from koordui.changes.preview import ChangePreview
from koordui.changes.schedules.preview import preview_timed
from koordui.changes.serializers import ChangeSerializer, PreviewSerializer, WriteOptions
from koordui.changes.submit import submit, wait_for
from koordui.core.problems import Problem
from koordui.web import idempotency
from koordui.web.errors import RequestRefused
from koordui.web.schema import result_or_preview
from koordui.web.write_options import CommonWriteOptions, fingerprint, options_of


def etag(kind: str, document: Document) -> str:
    return f'"{HANDLERS[kind].revision(document)}"'


def require_etag(request: Request, current: str) -> None:
    """Raises RequestRefused if the request has an ``If-Match`` that does not match this ETag."""
    if header := request.headers.get("If-Match"):
        given = {tag.removeprefix("W/") for tag in parse_etags(header) or [f'"{header}"']}
        if given.isdisjoint({"*", current}):
            message = "It has changed since you read it. Read it again to get its current ETag."
            raise RequestRefused.because(412, "stale", message)


def change_write(
    body: Any, responses: dict[int, Any], options: type[CommonWriteOptions] = WriteOptions, **more: Any
) -> Callable[[Method], Method]:
    """Declares the body, options and responses of a method that calls `WriteView.make_change`."""
    if isinstance(responses.get(200), type):
        responses = responses | {200: result_or_preview(responses[200], PreviewSerializer)}
    return write(body, {200: PreviewSerializer, 202: ChangeSerializer} | responses, options, **more)


class WriteView(ClusterView):
    """A subclass defines `get_operations` and `get_success_response`, and its write methods call `make_change`."""

    input_warnings: Sequence[Problem] = ()
    """What `get_operations` has to say about the request."""
    default_start: datetime | None = None

    def get_operations(self) -> list[Operation]:
        """It is not called for a repeated request, because the first request has changed the objects by then."""
        raise NotImplementedError

    def get_success_response(self, change: Change | None) -> Response:
        """The response once the change is applied. `change` is None if there was nothing to change."""
        raise NotImplementedError

    def make_change(self, default_end: datetime | None = None, **fields: Any) -> Response:
        """`fields` are further fields of the new `Change`."""
        options = options_of(self.request)
        expires_at = options.get("expires_at") or default_end
        if options["dry_run"]:
            return self.dry_run_response(self._preview(expires_at))
        fields |= {"source": Change.Source.API} | {name: options[name] for name in ("confirm", "propose", "reason")}
        if key := self.request.headers.get("Idempotency-Key"):
            change = self._submit_once(key, expires_at, fields)
        else:
            change = submit(self._preview(expires_at), **fields)
        return self.wait_and_respond(change) if change else self.get_success_response(None)

    def dry_run_response(self, preview: ChangePreview) -> Response:
        preview.raise_for_errors()
        return Response(PreviewSerializer(preview).data)

    def wait_and_respond(self, change: Change) -> Response:
        wait_for(change)
        if change.state == Change.State.APPLIED and change.observed:
            return self.get_success_response(change)
        location = {"Location": reverse("api-change", args=[self.cluster.name, change.pk])}
        if change.in_progress or change.state in (Change.State.PROPOSED, Change.State.SCHEDULED, Change.State.APPLIED):
            return Response(ChangeSerializer(change, context={"access": self.access}).data, 202, headers=location)
        refused = change.state == Change.State.FAILED and change.problems[0].code == "refused"
        problems = redact_change(self.access, change).problems
        raise RequestRefused(400 if refused else 409, problems, location, change=change.pk, state=change.state)

    def _preview(self, expires_at: datetime | None) -> ChangePreview:
        starts_at = options_of(self.request).get("starts_at") or self.default_start
        preview = preview_timed(self.access, self.cluster, self.get_operations(), expires_at, starts_at)
        preview.warnings.extend(self.input_warnings)
        return preview

    # Idempotency-Key

    def _submit_once(self, key: str, expires_at: datetime | None, fields: dict[str, Any]) -> Change | None:
        """The key is stored in the change itself, in the same transaction, so not even a crash can repeat a change."""
        request_hash = hashlib.sha256(fingerprint(self.request)).hexdigest()
        if earlier := self._change_with_key(key, request_hash):
            return earlier
        with idempotency.lock_request(self.access.user, key, request_hash) as lock:
            if lock.response:
                return None
            change = self._change_with_key(key, request_hash) or submit(
                self._preview(expires_at), idempotency_key=key, fingerprint=request_hash, **fields
            )
            # If nothing changed there is no change to hold the key, so the lock remembers it.
            if not change:
                lock.save_response(b"unchanged")
            return change

    def _change_with_key(self, key: str, request_hash: str) -> Change | None:
        change = Change.objects.filter(author=self.access.user, idempotency_key=key).first()
        if change and change.fingerprint != request_hash:
            raise idempotency.key_reused()
        return change

    # If-Match

    def require_match(self, kind: str, document: Document) -> None:
        """Raises RequestRefused if the request has an ``If-Match`` that does not match this document."""
        require_etag(self.request, etag(kind, document))

    def with_if_match(self, operation: Operation) -> Operation:
        """Checks ``If-Match`` now, and marks the operation so that the worker checks it again."""
        self.require_match(operation.kind, operation.before)
        return replace(operation, exact=True) if self.request.headers.get("If-Match", "*") != "*" else operation

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, RequestRefused) and "If-Match" in self.request.headers and _lost_race(exc):
            exc = RequestRefused(412, exc.problems, exc.headers, **exc.members)
        return super().handle_exception(exc)


def _lost_race(refused: RequestRefused) -> bool:
    """Whether nothing was written because another edit came first."""
    conflicts = any(problem.code in ("stale", "conflict") for problem in refused.problems)
    return conflicts and refused.status == 409 and refused.members.get("state") != Change.State.PARTIAL
