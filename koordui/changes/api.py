"""The REST endpoints for changes and pins."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import reverse
from django_filters.rest_framework import DjangoFilterBackend
from msgspec.structs import replace
from rest_framework import serializers
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.access import Access
from koordui.accounts.base_views import ClusterView
from koordui.accounts.models import Role
from koordui.accounts.rest_writes import database_write, idempotent
from koordui.changes import decisions, permissions, pins, revert
from koordui.changes.api_base import WriteView, change_write
from koordui.changes.filters import ORDERING_FIELDS, ChangeFilter
from koordui.changes.handlers import editable_handlers
from koordui.changes.models import Change, Pin
from koordui.changes.operations import Operation
from koordui.changes.serializers import ChangeDetailSerializer, ChangeSerializer, ListedChangeSerializer, WriteOptions
from koordui.cluster.models import Cluster
from koordui.web.errors import RequestRefused
from koordui.web.rest import StableOrdering, StrictSerializer
from koordui.web.write_options import CommonWriteOptions, options_of

MAX_OPERATIONS = 10_000


class NewChangeSerializer(WriteOptions):
    operations = serializers.ListField(
        child=serializers.DictField(),
        min_length=1,
        max_length=MAX_OPERATIONS,
        help_text="Each has `kind` and `name`. A `quota` has `action` and `fields`; a `policy` has `document`.",
    )


def parse_operations(access: Access, cluster: Cluster, posted: list[dict[str, Any]]) -> list[Operation]:
    by_kind: dict[str, list[dict[str, Any]]] = {}
    handlers = editable_handlers()
    for index, operation in enumerate(posted):
        if (kind := str(operation.get("kind"))) not in handlers:
            message = f"An operation's kind must be {' or '.join(handlers)}."
            raise RequestRefused.because(400, "invalid", message, field=f"operations.{index}.kind")
        by_kind.setdefault(kind, []).append(operation)
    return [op for kind, group in by_kind.items() for op in handlers[kind].parse(access, cluster, group)]


class _ChangeView(WriteView):
    serializer_class: type[ChangeSerializer] = ChangeDetailSerializer
    queryset = Change.objects.none()

    def get_serializer_context(self) -> dict[str, Any]:
        return {"access": getattr(self, "access", None)}

    def get_object(self) -> Change:
        return permissions.get_change_or_404(self.access, self.cluster, self.kwargs["id"])

    def detail_response(self, change: Change) -> Response:
        return Response(ChangeDetailSerializer(change, context=self.get_serializer_context()).data)

    def get_success_response(self, change: Change | None) -> Response:
        if change is None:
            return Response(status=204)
        location = reverse("api-change", args=[self.cluster.name, change.pk])
        return Response(self.detail_response(change).data, 201, headers={"Location": location})


_CREATES = {201: ChangeDetailSerializer, 204: None}


class ChangeListView(ListModelMixin, _ChangeView):
    serializer_class = ListedChangeSerializer
    filter_backends = [DjangoFilterBackend, StableOrdering]
    filterset_class = ChangeFilter
    ordering_fields = ORDERING_FIELDS
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Change]:
        return permissions.visible_changes(self.access, self.cluster) if hasattr(self, "access") else self.queryset

    def get(self, request: Request) -> Response:
        """List the changes that you may read, newest first."""
        return self.list(request)

    @change_write(NewChangeSerializer, _CREATES, if_match=True)
    def post(self, request: Request) -> Response:
        """Make several operations as one change. It returns 204 if they change nothing.

        Use `If-Match` only for a change to one existing object. For several, give each operation its `revision`.
        """
        return self.make_change()

    def get_operations(self) -> list[Operation]:
        body = NewChangeSerializer(data=self.request.data)
        body.is_valid(raise_exception=True)
        posted = body.validated_data["operations"]
        if "If-Match" in self.request.headers and (len(posted) > 1 or posted[0].get("action") == "create"):
            message = "If-Match is for a change to one existing object. Give each operation its ETag as its revision."
            raise RequestRefused.because(400, "unsupported_option", message, field="If-Match")
        parsed = parse_operations(self.access, self.cluster, posted)
        with_revision = {(item["kind"], item["name"]) for item in posted if item.get("revision") is not None}
        parsed = [replace(op, exact=True) if op.key in with_revision else op for op in parsed]
        return [self.with_if_match(op) if op.name == posted[0]["name"] else op for op in parsed]


class ChangeDetailView(_ChangeView):
    def get(self, request: Request, id: int) -> Response:
        """Get one change, with the steps that were sent to the cluster."""
        return self.detail_response(self.get_object())


class RevertView(_ChangeView):
    @change_write(WriteOptions, _CREATES)
    def post(self, request: Request, id: int) -> Response:
        """Undo the applied steps of a change, as a new change. Later edits of other fields stay."""
        self.change = self.get_object()
        return self.make_change(reverts=self.change)

    def get_operations(self) -> list[Operation]:
        return revert.operations_to_revert(self.change)


class ResumeView(_ChangeView):
    @change_write(WriteOptions, _CREATES)
    def post(self, request: Request, id: int) -> Response:
        """Apply the rest of a partial, failed or cancelled change, as a new change. It keeps its start and end."""
        self.change = self.get_object()
        self.default_start = self.change.future_start
        return self.make_change(self.change.own_end, resumes=self.change)

    def get_operations(self) -> list[Operation]:
        return revert.operations_to_resume(self.change)


class ApprovalOptions(CommonWriteOptions):
    starts_at = serializers.DateTimeField(
        default=None, allow_null=True, help_text="Make the change at this time, instead of any time that was proposed."
    )
    expires_at = serializers.DateTimeField(
        default=None, allow_null=True, help_text="Undo the change at this time, instead of any time that was proposed."
    )


class ApproveView(_ChangeView):
    @change_write(ApprovalOptions, {200: ChangeDetailSerializer}, ApprovalOptions)
    def post(self, request: Request, id: int) -> Response:
        """Check a proposal against the cluster as it is now, and apply it. A dry run returns its current preview."""
        change, options = self.get_object(), options_of(request)
        if options["dry_run"]:
            preview = decisions.preview_proposal(self.access, change, options["expires_at"], options["starts_at"])
            return self.dry_run_response(preview)
        self._approve(request, change)
        # The change is read again, so that a repeated request gets its latest state.
        return self.wait_and_respond(self.get_object())

    @idempotent
    def _approve(self, request: Request, change: Change) -> Response:
        options = options_of(request)
        preview = decisions.preview_proposal(self.access, change, options["expires_at"], options["starts_at"])
        decisions.approve(self.access, change, preview, options["confirm"], options["reason"])
        return Response()

    def get_success_response(self, change: Change | None) -> Response:
        assert change
        return self.detail_response(change)


class DeclineView(_ChangeView):
    @database_write(CommonWriteOptions, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Decline a proposal, or withdraw your own."""
        decisions.decline(self.access, change := self.get_object(), options_of(request)["reason"])
        return self.detail_response(change)


class KeepView(_ChangeView):
    @database_write(CommonWriteOptions, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Make a loan permanent, so that it is not undone."""
        decisions.keep(self.access, change := self.get_object(), options_of(request)["reason"])
        return self.detail_response(change)


class CancelView(_ChangeView):
    @database_write(CommonWriteOptions, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Stop a change that is scheduled or in progress. If a worker has begun it, it ends before its next step."""
        decisions.cancel(self.access, change := self.get_object(), options_of(request)["reason"])
        return self.detail_response(change)


class ExtensionOptions(CommonWriteOptions):
    expires_at = serializers.DateTimeField(help_text="The new end of the loan.")


class ExtendView(_ChangeView):
    @database_write(ExtensionOptions, {200: ChangeDetailSerializer}, ExtensionOptions)
    def post(self, request: Request, id: int) -> Response:
        """Change when a loan ends."""
        change, options = self.get_object(), options_of(request)
        decisions.extend(self.access, change, options["expires_at"], options["reason"])
        return self.detail_response(change)


class PinSerializer(StrictSerializer, serializers.ModelSerializer[Pin]):
    class Meta:
        model = Pin
        fields = ["kind", "name", "actor", "created", "stopped", "helm_only"]
        read_only_fields = ["actor", "created", "stopped", "helm_only"]


class _PinView(ClusterView):
    role = Role.VIEWER
    serializer_class = PinSerializer
    queryset = Pin.objects.none()

    def get_queryset(self) -> QuerySet[Pin]:
        return Pin.objects.filter(cluster=self.cluster) if hasattr(self, "access") else self.queryset


class PinListView(ListModelMixin, _PinView):
    search_fields = ["name"]
    ordering_fields = ["kind", "name", "created"]
    ordering = ["kind", "name"]

    def get(self, request: Request) -> Response:
        """List the objects that koordui restores when another tool changes them."""
        return self.list(request)

    @database_write(PinSerializer, {201: PinSerializer})
    def post(self, request: Request) -> Response:
        """Pin a `quota` or a `policy` as it is now."""
        body = PinSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        return Response(PinSerializer(pins.create_pin(self.access, self.cluster, **body.validated_data)).data, 201)


class PinDetailView(_PinView):
    @database_write(None, {204: None})
    def delete(self, request: Request, kind: str, name: str) -> Response:
        """Remove a pin."""
        pins.delete_pin(self.access, get_object_or_404(self.get_queryset(), kind=kind, name=name))
        return Response(status=204)
