"""What the REST writes that make a change share: preconditions, idempotency and answers."""

import hashlib
from collections.abc import Callable
from datetime import datetime
from typing import Any

from django.urls import reverse
from django.utils.http import parse_etags
from msgspec.structs import replace
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.rest_writes import Method, write
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change
from koordui.changes.operations import Document, Operation
from koordui.changes.permissions import redact_change
from koordui.changes.serializers import ChangeSerializer, PreviewSerializer, WriteOptions
from koordui.changes.submit import Assessment, assess, submit, wait_for
from koordui.web import idempotency
from koordui.web.errors import RequestRefused
from koordui.web.idempotency import key_reused
from koordui.web.write_options import CommonWriteOptions, fingerprint, options_of


def etag(kind: str, document: Document) -> str:
    return f'"{HANDLERS[kind].revision(document)}"'


def change_write(
    body: Any, responses: dict[int, Any], options: type[CommonWriteOptions] = WriteOptions, **more: Any
) -> Callable[[Method], Method]:
    """`write` for a method that makes a change, usually with `WriteView.write`."""
    return write(body, {200: PreviewSerializer, 202: ChangeSerializer} | responses, options, **more)


def preview(assessment: Assessment) -> Response:
    assessment.check()
    return Response(PreviewSerializer(assessment).data)


def _lost_race(refused: RequestRefused) -> bool:
    """Whether nothing was written because another edit came first."""
    overtaken = any(problem.code in ("stale", "conflict") for problem in refused.problems)
    return overtaken and refused.status == 409 and refused.members.get("state") != Change.State.PARTIAL


class WriteView(ClusterView):
    def require_match(self, kind: str, document: Document) -> None:
        """Raise Refused unless ``If-Match``, if there is one, names this document."""
        if header := self.request.headers.get("If-Match"):
            given = {tag.removeprefix("W/") for tag in parse_etags(header) or [f'"{header}"']}
            if given.isdisjoint({"*", etag(kind, document)}):
                raise RequestRefused.because(
                    412, "stale", "It has changed since you read it. Read it again for its ETag."
                )

    def matched(self, operation: Operation) -> Operation:
        """Honour ``If-Match``, now and when the operation is applied."""
        self.require_match(operation.kind, operation.before)
        return replace(operation, exact=True) if self.request.headers.get("If-Match", "*") != "*" else operation

    def handle_exception(self, exc: Exception) -> Response:
        if isinstance(exc, RequestRefused) and "If-Match" in self.request.headers and _lost_race(exc):
            exc.status = 412
        return super().handle_exception(exc)

    def write(
        self,
        operations: Callable[[], list[Operation]],
        answer: Callable[[Change | None], Response],
        expires_at: datetime | None = None,
        **fields: Any,
    ) -> Response:
        """Make a change, and give `answer` once the cluster has it (or with None, if there is nothing to change).

        `operations` is not called for a repeated request, whose objects have moved on by then.
        """
        options = options_of(self.request)
        expires_at = options["expires_at"] or expires_at
        if options["dry_run"]:
            return preview(assess(self.access, self.cluster, operations(), expires_at))
        identity = self._identity()
        change = self._earlier(**identity)
        if change is None:
            fields |= identity | {name: options[name] for name in ("confirm", "propose", "reason")}
            if not identity:
                change = self._submit(operations, expires_at, fields)
            else:
                # A write that changes nothing stores no change to hold its key.
                with idempotency.lock_request(
                    self.access.user, identity["idempotency_key"], identity["fingerprint"]
                ) as claim:
                    if not claim.response:
                        change = self._earlier(**identity) or self._submit(operations, expires_at, fields)
                    if not (change or claim.response):
                        claim.save_response(b"unchanged")
        return self.outcome(change, answer) if change else answer(None)

    def _submit(
        self, operations: Callable[[], list[Operation]], expires_at: datetime | None, fields: dict[str, Any]
    ) -> Change | None:
        return submit(assess(self.access, self.cluster, operations(), expires_at), source=Change.Source.API, **fields)

    def outcome(self, change: Change, answer: Callable[[Change], Response]) -> Response:
        wait_for(change)
        location = {"Location": reverse("api-change", args=[self.cluster.name, change.pk])}
        if change.state == Change.State.APPLIED and change.observed:
            return answer(change)
        if change.in_progress or change.state in (Change.State.PROPOSED, Change.State.APPLIED):
            return Response(ChangeSerializer(change, context={"access": self.access}).data, 202, headers=location)
        refused = change.state == Change.State.FAILED and change.problems[0].code == "refused"
        problems = redact_change(self.access, change).problems
        raise RequestRefused(400 if refused else 409, problems, location, change=change.pk, state=change.state)

    def _identity(self) -> dict[str, Any]:
        """A change holds its own key, in the transaction that stores it, so not even a crash can repeat it."""
        if not (key := self.request.headers.get("Idempotency-Key")):
            return {}
        return {"idempotency_key": key, "fingerprint": hashlib.sha256(fingerprint(self.request)).hexdigest()}

    def _earlier(self, idempotency_key: str = "", fingerprint: str = "") -> Change | None:
        if not idempotency_key:
            return None
        change = Change.objects.filter(author=self.access.user, idempotency_key=idempotency_key).first()
        if change and change.fingerprint != fingerprint:
            raise key_reused()
        return change
