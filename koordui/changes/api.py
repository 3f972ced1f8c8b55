"""REST for changes and pins."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import reverse
from msgspec.structs import replace
from rest_framework import serializers
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.cluster_views import ClusterView
from koordui.accounts.models import Role
from koordui.accounts.rest_writes import database_write, idempotent
from koordui.changes import decisions, permissions, pins, revert
from koordui.changes.api_base import WriteView, change_write, preview
from koordui.changes.filters import ChangeFilter
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change, Pin
from koordui.changes.operations import Operation
from koordui.changes.serializers import ChangeDetailSerializer, ChangeSerializer, ListedChangeSerializer, WriteOptions
from koordui.changes.submit import Assessment
from koordui.web.errors import RequestRefused
from koordui.web.rest import StrictSerializer
from koordui.web.write_options import CommonWriteOptions, options_of

MAX_OPERATIONS = 10_000


class NewChangeSerializer(WriteOptions):
    operations = serializers.ListField(
        child=serializers.DictField(),
        min_length=1,
        max_length=MAX_OPERATIONS,
        help_text="Each has `kind` and `name`. A `quota` has `action` and `fields`; a `policy` has `document`.",
    )


class _ChangeView(WriteView):
    serializer_class: type[ChangeSerializer] = ChangeDetailSerializer
    queryset = Change.objects.none()

    def get_serializer_context(self) -> dict[str, Any]:
        return {"access": getattr(self, "access", None)}

    def change(self) -> Change:
        return permissions.get_change_or_404(self.access, self.cluster, self.kwargs["id"])

    def show(self, change: Change) -> Response:
        return Response(ChangeDetailSerializer(change, context=self.get_serializer_context()).data)

    def created(self, change: Change | None) -> Response:
        if change is None:
            return Response(status=204)
        location = reverse("api-change", args=[self.cluster.name, change.pk])
        return Response(self.show(change).data, 201, headers={"Location": location})


_CREATES = {201: ChangeDetailSerializer, 204: None}


class ChangeListView(ListModelMixin, _ChangeView):
    serializer_class = ListedChangeSerializer
    filterset_class = ChangeFilter
    search_fields = ["actor", "reason"]
    ordering_fields = ["id", "created", "state", "actor", "expires_at"]
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Change]:
        return permissions.visible_changes(self.access, self.cluster) if hasattr(self, "access") else self.queryset

    def get(self, request: Request) -> Response:
        """The changes that you may read, newest first."""
        return self.list(request)

    @change_write(NewChangeSerializer, _CREATES, if_match=True)
    def post(self, request: Request) -> Response:
        """Make several operations as one change. 204 means that they change nothing.

        `If-Match` is for a change of one existing object. For several, give each operation its `revision`.
        """
        return self.write(self._operations, self.created)

    def _operations(self) -> list[Operation]:
        body = NewChangeSerializer(data=self.request.data)
        body.is_valid(raise_exception=True)
        asked = body.validated_data["operations"]
        if "If-Match" in self.request.headers and (len(asked) > 1 or asked[0].get("action") == "create"):
            message = (
                "If-Match is for a change of one existing object. Give each operation its ETag as revision instead."
            )
            raise RequestRefused.because(400, "unsupported_option", message, field="If-Match")
        requests: dict[str, list[dict[str, Any]]] = {}
        for index, operation in enumerate(asked):
            if (kind := str(operation.get("kind"))) not in HANDLERS:
                message = f"An operation's kind is {' or '.join(HANDLERS)}."
                raise RequestRefused.because(400, "invalid", message, field=f"operations.{index}.kind")
            requests.setdefault(kind, []).append(operation)
        parsed = [op for kind, own in requests.items() for op in HANDLERS[kind].parse(self.access, self.cluster, own)]
        exact = {(request["kind"], request["name"]) for request in asked if request.get("revision") is not None}
        parsed = [replace(op, exact=True) if (op.kind, op.name) in exact else op for op in parsed]
        return [self.matched(op) if op.name == asked[0]["name"] else op for op in parsed]


class ChangeDetailView(_ChangeView):
    def get(self, request: Request, id: int) -> Response:
        """One change, with the steps that were sent to the cluster."""
        return self.show(self.change())


class RevertView(_ChangeView):
    @change_write(WriteOptions, _CREATES)
    def post(self, request: Request, id: int) -> Response:
        """Undo what stands of a change, as a new change. Later edits of other fields stay."""
        change = self.change()
        return self.write(lambda: revert.operations_to_revert(change), self.created, reverts=change)


class ResumeView(_ChangeView):
    @change_write(WriteOptions, _CREATES)
    def post(self, request: Request, id: int) -> Response:
        """Make the rest of a partial, failed or cancelled change, as a new change. A loan keeps its end time."""
        change = self.change()
        return self.write(lambda: revert.operations_to_resume(change), self.created, change.own_end, resumes=change)


class ApprovalOptions(CommonWriteOptions):
    expires_at = serializers.DateTimeField(
        default=None, allow_null=True, help_text="Make it a loan until then, whatever end the proposal has."
    )


class ApproveView(_ChangeView):
    @change_write(ApprovalOptions, {200: ChangeDetailSerializer}, ApprovalOptions)
    def post(self, request: Request, id: int) -> Response:
        """Check a proposal against the present state, and apply it. A dry run gives its fresh preview."""
        change = self.change()
        if options_of(request)["dry_run"]:
            return preview(self._assess(change))
        self._approve(request, change)
        # A repeated request gets the outcome as it is by then.
        return self.outcome(self.change(), self.show)

    def _assess(self, change: Change) -> Assessment:
        decisions.require_proposed(change)
        return decisions.assess_proposal(self.access, change, options_of(self.request)["expires_at"])

    @idempotent
    def _approve(self, request: Request, change: Change) -> Response:
        options = options_of(request)
        decisions.approve(self._assess(change), change, options["confirm"], options["reason"])
        return Response()


class DeclineView(_ChangeView):
    @database_write(CommonWriteOptions, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Decline a proposal, or withdraw your own."""
        decisions.decline(self.access, change := self.change(), options_of(request)["reason"])
        return self.show(change)


class KeepView(_ChangeView):
    @database_write(CommonWriteOptions, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Call off the return of a loan."""
        decisions.keep(self.access, change := self.change(), options_of(request)["reason"])
        return self.show(change)


class CancelView(_ChangeView):
    @database_write(CommonWriteOptions, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Stop a change that is under way. One that a worker has begun ends before its next step, a moment later."""
        decisions.cancel(self.access, change := self.change(), options_of(request)["reason"])
        return self.show(change)


class ExtensionOptions(CommonWriteOptions):
    expires_at = serializers.DateTimeField(help_text="The new end of the loan.")


class ExtendView(_ChangeView):
    @database_write(ExtensionOptions, {200: ChangeDetailSerializer}, ExtensionOptions)
    def post(self, request: Request, id: int) -> Response:
        """Give a loan another end time."""
        change, options = self.change(), options_of(request)
        decisions.extend(self.access, change, options["expires_at"], options["reason"])
        return self.show(change)


class PinSerializer(StrictSerializer, serializers.ModelSerializer[Pin]):
    class Meta:
        model = Pin
        fields = ["kind", "name", "actor", "created", "stopped"]
        read_only_fields = ["actor", "created", "stopped"]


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
        """The objects that koordui puts back when another tool changes them."""
        return self.list(request)

    @database_write(PinSerializer, {201: PinSerializer})
    def post(self, request: Request) -> Response:
        """Pin a `quota` or a `policy` as it is now."""
        body = PinSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        return Response(PinSerializer(pins.pin(self.access, self.cluster, **body.validated_data)).data, 201)


class PinDetailView(_PinView):
    @database_write(None, {204: None})
    def delete(self, request: Request, kind: str, name: str) -> Response:
        """Unpin."""
        pins.unpin(self.access, get_object_or_404(self.get_queryset(), kind=kind, name=name))
        return Response(status=204)
