"""REST for changes and pins."""

from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.urls import reverse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.models import Role
from koordui.accounts.scope import ClusterView
from koordui.changes import decisions, pins, replay, visibility
from koordui.changes.filters import ChangeFilter
from koordui.changes.handlers import HANDLERS
from koordui.changes.models import Change, Pin
from koordui.changes.operations import Operation
from koordui.changes.rest import WriteView, write_schema
from koordui.changes.serializers import ChangeDetailSerializer, ChangeSerializer, PreviewSerializer, WriteOptions
from koordui.changes.submit import assess
from koordui.web.errors import Refused

MAX_OPERATIONS = 10_000


class NewChangeSerializer(WriteOptions):
    operations = serializers.ListField(
        child=serializers.DictField(),
        min_length=1,
        max_length=MAX_OPERATIONS,
        help_text="Each has `kind` and `name`. A `quota` has `action` and `fields`; a `policy` has `document`.",
    )


class _ChangeView(WriteView):
    """Its options may be given in the body as well as in the query."""

    serializer_class: type[ChangeSerializer] = ChangeDetailSerializer
    queryset = Change.objects.none()

    def get_serializer_context(self) -> dict[str, Any]:
        return {"access": getattr(self, "access", None)}

    def given_options(self, request: Request) -> dict[str, Any]:
        return super().given_options(request) | dict(request.data)

    def change(self) -> Change:
        return visibility.find(self.access, self.cluster, self.kwargs["id"])

    def show(self, change: Change) -> Response:
        return Response(ChangeDetailSerializer(change, context=self.get_serializer_context()).data)

    def created(self, change: Change | None) -> Response:
        if change is None:
            return Response(status=204)
        location = reverse("api-change", args=[self.cluster.name, change.pk])
        return Response(self.show(change).data, 201, headers={"Location": location})


_CREATES = {201: ChangeDetailSerializer, 204: None}


class ChangeList(ListModelMixin, _ChangeView):
    serializer_class = ChangeSerializer
    filterset_class = ChangeFilter
    search_fields = ["actor", "reason"]
    ordering_fields = ["id", "created", "state", "actor", "expires_at"]
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Change]:
        return visibility.visible(self.access, self.cluster) if hasattr(self, "access") else self.queryset

    def get(self, request: Request) -> Response:
        """The changes that you may read, newest first."""
        return self.list(request)

    @write_schema(NewChangeSerializer, _CREATES)
    def post(self, request: Request) -> Response:
        """Make several operations as one change. 204 means that they change nothing."""
        return self.write(self._operations, self.created)

    def _operations(self) -> list[Operation]:
        body = NewChangeSerializer(data=self.request.data)
        body.is_valid(raise_exception=True)
        if unknown := sorted(set(self.request.data) - body.fields.keys()):
            raise Refused.because(400, "unknown_field", f"A change has no field {unknown[0]!r}.", field=unknown[0])
        requests: dict[str, list[dict[str, Any]]] = {}
        for index, operation in enumerate(body.validated_data["operations"]):
            if (kind := str(operation.get("kind"))) not in HANDLERS:
                message = f"An operation's kind is {' or '.join(HANDLERS)}."
                raise Refused.because(400, "invalid", message, field=f"operations.{index}.kind")
            requests.setdefault(kind, []).append(operation)
        return [op for kind, own in requests.items() for op in HANDLERS[kind].parse(self.access, self.cluster, own)]


class ChangeDetail(_ChangeView):
    def get(self, request: Request, id: int) -> Response:
        """One change, with the steps that were sent to the cluster."""
        return self.show(self.change())


class Revert(_ChangeView):
    @write_schema(None, _CREATES)
    def post(self, request: Request, id: int) -> Response:
        """Undo what stands of a change, as a new change. Later edits of other fields stay."""
        change = self.change()
        return self.write(lambda: replay.reverting(change), self.created, reverts=change)


class Resume(_ChangeView):
    @write_schema(None, _CREATES)
    def post(self, request: Request, id: int) -> Response:
        """Make the rest of a partial, failed or conflicting change, as a new change."""
        change = self.change()
        return self.write(lambda: replay.resuming(change), self.created, resumes=change)


class Approve(_ChangeView):
    @write_schema(None, {200: ChangeDetailSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Check a proposal against the present state, and apply it. A dry run gives its fresh preview."""
        change, options = self.change(), self.options_of(request)
        decisions.require_proposed(change)
        assessment = assess(self.access, self.cluster, change.operations, change.expires_at)
        if options["dry_run"]:
            assessment.check()
            return Response(PreviewSerializer(assessment).data)
        decisions.approve(assessment, change, options["confirm"], options["reason"])
        return self.outcome(change, self.show)


class ReasonSerializer(serializers.Serializer[Any]):
    reason = WriteOptions().fields["reason"]


class _Decision(_ChangeView):
    def reason(self) -> str:
        options = self.options_of(self.request)
        if options["dry_run"]:
            raise Refused.because(400, "invalid", "This decision has no preview.", field="dry_run")
        return str(options["reason"])


class Decline(_Decision):
    @extend_schema(request=ReasonSerializer)
    def post(self, request: Request, id: int) -> Response:
        """Decline a proposal, or withdraw your own."""
        decisions.decline(self.access, change := self.change(), self.reason())
        return self.show(change)


class Keep(_Decision):
    @extend_schema(request=ReasonSerializer)
    def post(self, request: Request, id: int) -> Response:
        """Call off the return of a loan."""
        decisions.keep(self.access, change := self.change(), self.reason())
        return self.show(change)


class PinSerializer(serializers.ModelSerializer[Pin]):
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


class PinList(ListModelMixin, _PinView):
    search_fields = ["name"]
    ordering_fields = ["kind", "name", "created"]
    ordering = ["kind", "name"]

    def get(self, request: Request) -> Response:
        """The objects that koordui puts back when another tool changes them."""
        return self.list(request)

    @extend_schema(responses={201: PinSerializer})
    def post(self, request: Request) -> Response:
        """Pin a `quota` or a `policy` as it is now."""
        body = PinSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        return Response(PinSerializer(pins.pin(self.access, self.cluster, **body.validated_data)).data, 201)


class PinDetail(_PinView):
    def delete(self, request: Request, kind: str, name: str) -> Response:
        """Unpin."""
        pins.unpin(self.access, get_object_or_404(self.get_queryset(), kind=kind, name=name))
        return Response(status=204)
