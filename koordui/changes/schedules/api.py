"""The REST endpoints for schedules and the calendar."""

from datetime import timedelta
from itertools import islice
from typing import Any

from django.db.models import QuerySet
from django.urls import reverse
from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.mixins import ListModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.base_views import ClusterView
from koordui.accounts.rest_writes import database_write, idempotent, write
from koordui.changes import permissions
from koordui.changes.api import parse_operations
from koordui.changes.models import Schedule
from koordui.changes.preview import ChangePreview
from koordui.changes.schedules import actions, calendar
from koordui.changes.schedules.forms import DEFAULT_DAYS, MOST_DAYS, CalendarForm
from koordui.changes.schedules.preview import MOST_OPERATIONS, preview_new_schedule, preview_schedule
from koordui.changes.schedules.summary import edits_of, with_differences
from koordui.changes.serializers import OperationSerializer, PreviewSerializer
from koordui.core.weekly import EXAMPLE, parse_weekly
from koordui.core.zones import parse_zone
from koordui.web.forms import require_valid
from koordui.web.rest import StrictSerializer
from koordui.web.schema import ProblemSerializer, result_or_preview
from koordui.web.write_options import CommonWriteOptions, options_of

LISTED_WINDOWS, MOST_ENTRIES = 7, 5000


class ScheduleOptions(CommonWriteOptions):
    propose = serializers.BooleanField(default=False, help_text="Store the schedule for someone else to approve.")


class _TimesSerializer(StrictSerializer):
    weekly = serializers.CharField(help_text=f"Days and times, such as `{EXAMPLE}`.")
    time_zone = serializers.CharField(max_length=100, help_text="Such as `Europe/Berlin`.")

    def validate_weekly(self, text: str) -> str:
        try:
            parse_weekly(text)
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from error
        return text

    def validate_time_zone(self, name: str) -> str:
        try:
            return str(parse_zone(name))
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from error


class NewScheduleSerializer(_TimesSerializer):
    operations = serializers.ListField(
        child=serializers.DictField(),
        min_length=1,
        max_length=MOST_OPERATIONS,
        help_text="As for `changes/`, with the values that should hold during a window.",
    )


class ScheduleUpdateSerializer(_TimesSerializer):
    differences = serializers.DictField(
        child=serializers.DictField(child=serializers.CharField(max_length=100)),
        help_text='New differences for amounts that the schedule changes, such as `{"research": {"max.cpu": "+16"}}`.',
    )
    revision = serializers.IntegerField(help_text="Refuse the edit unless the schedule has this revision.")


class ScheduleApprovalSerializer(StrictSerializer):
    revision = serializers.IntegerField(help_text="The revision of the schedule that you read.")


class WindowSerializer(serializers.Serializer[Any]):
    start = serializers.DateTimeField()
    end = serializers.DateTimeField()


class ScheduleEditSerializer(serializers.Serializer[Any]):
    kind = serializers.CharField()
    name = serializers.CharField()
    field = serializers.CharField(allow_blank=True)
    text = serializers.CharField(help_text="Such as `+16` for an amount, or `becomes true`.")


class ScheduleSerializer(serializers.ModelSerializer[Schedule]):
    """A loan that repeats every week."""

    operations = OperationSerializer(many=True)
    harms = ProblemSerializer(many=True)
    problems = ProblemSerializer(many=True)
    edits = serializers.SerializerMethodField()
    windows = serializers.SerializerMethodField(help_text="The next windows, if the schedule is active then.")

    class Meta:
        model = Schedule
        fields = [
            *("id", "state", "revision", "created", "actor", "decided_by", "reason", "weekly", "time_zone"),
            *("edits", "operations", "next_start", "windows", "harms", "problems"),
        ]

    @extend_schema_field(ScheduleEditSerializer(many=True))
    def get_edits(self, schedule: Schedule) -> Any:
        return ScheduleEditSerializer(edits_of(schedule.operations, relative=True), many=True).data

    @extend_schema_field(WindowSerializer(many=True))
    def get_windows(self, schedule: Schedule) -> Any:
        return _next_windows(schedule)

    def to_representation(self, instance: Schedule) -> dict[str, Any]:
        return super().to_representation(permissions.redact_change(self.context["access"], instance))


def _next_windows(schedule: Schedule) -> Any:
    return WindowSerializer(list(islice(schedule.windows(timezone.now()), LISTED_WINDOWS)), many=True).data


class SchedulePreviewSerializer(PreviewSerializer):
    edits = ScheduleEditSerializer(many=True)
    windows = WindowSerializer(many=True)

    def to_representation(self, instance: ChangePreview) -> dict[str, Any]:
        assert instance.schedule
        edits = ScheduleEditSerializer(edits_of(instance.schedule.operations, relative=True), many=True).data
        return super().to_representation(instance) | {"edits": edits, "windows": _next_windows(instance.schedule)}


_RESULT_OR_PREVIEW = {200: result_or_preview(ScheduleSerializer, SchedulePreviewSerializer)}


class _ScheduleView(ClusterView):
    serializer_class = ScheduleSerializer
    queryset = Schedule.objects.none()

    def get_serializer_context(self) -> dict[str, Any]:
        return {"access": getattr(self, "access", None)}

    def get_object(self) -> Schedule:
        return permissions.get_schedule_or_404(self.access, self.cluster, self.kwargs["id"])

    def respond(self, schedule: Schedule) -> Response:
        return Response(self.get_serializer(schedule).data)

    def body(self, serializer: type[StrictSerializer], partial: bool = False) -> dict[str, Any]:
        body = serializer(data=self.request.data, partial=partial)
        body.is_valid(raise_exception=True)
        return dict(body.validated_data)

    def dry_run_response(self, preview: ChangePreview) -> Response:
        preview.raise_for_errors()
        return Response(SchedulePreviewSerializer(preview).data)

    def save(self, preview: ChangePreview) -> Response:
        options = options_of(self.request)
        if options.pop("dry_run"):
            return self.dry_run_response(preview)
        return self.respond(actions.save(self.access, preview, **options))


class ScheduleListView(ListModelMixin, _ScheduleView):
    search_fields = ["actor", "reason"]
    filterset_fields = ["state"]
    ordering_fields = ["id", "state", "actor", "next_start"]
    ordering = ["-id"]

    def get_queryset(self) -> QuerySet[Schedule]:
        return permissions.visible_schedules(self.access, self.cluster) if hasattr(self, "access") else self.queryset

    def get(self, request: Request) -> Response:
        """List the weekly schedules that you may read, newest first."""
        return self.list(request)

    @write(NewScheduleSerializer, {200: SchedulePreviewSerializer, 201: ScheduleSerializer}, ScheduleOptions)
    @idempotent
    def post(self, request: Request) -> Response:
        """Repeat a loan every week. A dry run previews the start and the end of a window."""
        body = self.body(NewScheduleSerializer)
        operations = parse_operations(self.access, self.cluster, body.pop("operations"))
        schedule = Schedule(cluster=self.cluster, **body)
        response = self.save(preview_new_schedule(self.access, schedule, operations))
        if schedule.pk:
            response.status_code = 201
            response["Location"] = reverse("api-schedule", args=[self.cluster.name, schedule.pk])
        return response


class ScheduleDetailView(_ScheduleView):
    def get(self, request: Request, id: int) -> Response:
        """Get one schedule. `changes/?schedule=ID` lists its windows so far."""
        return self.respond(self.get_object())

    @write(ScheduleUpdateSerializer, _RESULT_OR_PREVIEW, ScheduleOptions)
    @idempotent
    def patch(self, request: Request, id: int) -> Response:
        """Edit a schedule. You become its author, and it needs approval again if your changes do."""
        schedule, body = self.get_object(), self.body(ScheduleUpdateSerializer, partial=True)
        actions.require_revision(schedule, body.get("revision", schedule.revision))
        schedule.operations = with_differences(schedule.operations, body.get("differences", {}))
        schedule.weekly, schedule.time_zone = (
            body.get(name, getattr(schedule, name)) for name in ("weekly", "time_zone")
        )
        return self.save(preview_schedule(self.access, schedule))

    @database_write(None, {204: None})
    def delete(self, request: Request, id: int) -> Response:
        """Delete a schedule. The loan of an open window runs until its end."""
        actions.delete(self.access, self.get_object(), options_of(request)["reason"])
        return Response(status=204)


class ApproveScheduleView(_ScheduleView):
    @write(ScheduleApprovalSerializer, _RESULT_OR_PREVIEW)
    @idempotent
    def post(self, request: Request, id: int) -> Response:
        """Approve a schedule, once for all its windows. A dry run returns its current preview."""
        schedule, options = self.get_object(), options_of(request)
        preview = preview_schedule(self.access, schedule)
        if options["dry_run"]:
            return self.dry_run_response(preview)
        revision = self.body(ScheduleApprovalSerializer)["revision"]
        actions.approve(self.access, preview, revision, options["confirm"], options["reason"])
        return self.respond(schedule)


class DeclineScheduleView(_ScheduleView):
    @database_write(None, {200: ScheduleSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Decline a schedule that waits for approval, or withdraw your own."""
        actions.decline(self.access, schedule := self.get_object(), options_of(request)["reason"])
        return self.respond(schedule)


class PauseScheduleView(_ScheduleView):
    @database_write(None, {200: ScheduleSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Start no more windows. The loan of an open window runs until its end."""
        actions.pause(self.access, schedule := self.get_object(), options_of(request)["reason"])
        return self.respond(schedule)


class ResumeScheduleView(_ScheduleView):
    @database_write(None, {200: ScheduleSerializer})
    def post(self, request: Request, id: int) -> Response:
        """Resume a paused or suspended schedule. If a window is open, it starts at once."""
        actions.resume(self.access, schedule := self.get_object(), options_of(request)["reason"])
        return self.respond(schedule)


class CalendarEntrySerializer(serializers.Serializer[Any]):
    time = serializers.DateTimeField()
    event = serializers.ChoiceField(["window", "start", "loan_end"], source="kind")
    ends_at = serializers.DateTimeField(allow_null=True)
    schedule = serializers.IntegerField(source="plan.schedule_id", allow_null=True)
    change = serializers.IntegerField(source="plan.change_id", allow_null=True)
    needs_approval = serializers.BooleanField(source="plan.is_proposed")
    objects = serializers.ListField(source="plan.names", child=serializers.CharField(), help_text="The first 20.")


class CalendarSerializer(serializers.Serializer[Any]):
    entries = CalendarEntrySerializer(many=True, help_text=f"The first {MOST_ENTRIES:,}, in order of time.")
    collisions = ProblemSerializer(many=True)


class CalendarView(ClusterView):
    days = OpenApiParameter("days", int, description=f"From 1 to {MOST_DAYS}. The default is {DEFAULT_DAYS}.")

    @extend_schema(responses=CalendarSerializer, parameters=[days])
    def get(self, request: Request) -> Response:
        """List the coming windows, scheduled starts and ends of loans that you may see, and those that collide."""
        require_valid(form := CalendarForm(request.query_params))
        plans = calendar.plans(self.access, self.cluster)
        entries = calendar.entries(plans, timezone.now() + timedelta(days=form.cleaned_data["days"] or DEFAULT_DAYS))
        collisions = [collision.problem for collision in calendar.collisions(self.access, self.cluster, plans)]
        return Response(CalendarSerializer({"entries": entries[:MOST_ENTRIES], "collisions": collisions}).data)
