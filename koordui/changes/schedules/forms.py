"""The forms for editing a schedule, for acting on one, and for the calendar's query string."""

from urllib.parse import urlencode

from django import forms
from django.http import QueryDict

from koordui.accounts.base_views import ClusterRequest
from koordui.changes.forms import ChangeForm, ReasonField
from koordui.changes.operations import Operation
from koordui.changes.permissions import get_schedule_or_404
from koordui.changes.schedules.summary import edits_of, with_differences
from koordui.web.forms import TimeZoneField

MOST_DAYS, DEFAULT_DAYS = 366, 14


class CalendarForm(forms.Form):
    days = forms.IntegerField(required=False, min_value=1, max_value=MOST_DAYS)
    time_zone = TimeZoneField(required=False)


class ScheduleForm(ChangeForm):
    revision = forms.IntegerField(required=False, widget=forms.HiddenInput)

    only_weekly = True

    def __init__(self, request: ClusterRequest, number: int) -> None:
        self.schedule = get_schedule_or_404(request.access, request.cluster, number)
        self.edits = edits_of(self.schedule.operations, relative=True)
        self.amounts = {f"amount-{index}": edit for index, edit in enumerate(self.edits) if edit.relative}
        super().__init__(request)
        self.fields["weekly"].required = True
        self.fields["weekly"].error_messages["required"] = "Give the days and times at which the schedule repeats."
        for name, edit in self.amounts.items():
            self.fields[name] = forms.CharField(label=f"{edit.field} of {edit.name}", required=False, max_length=100)

    def opening_data(self) -> QueryDict:
        stored = {name: getattr(self.schedule, name) for name in ("weekly", "time_zone", "revision", "reason")}
        return QueryDict(urlencode(stored | {name: edit.text for name, edit in self.amounts.items()}))

    def amount_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.amounts]

    def build_operations(self) -> list[Operation]:
        differences: dict[str, dict[str, str]] = {}
        for name, edit in self.amounts.items():
            if name in self.data:
                differences.setdefault(edit.name, {})[edit.field] = self.cleaned_data[name]
        return with_differences(self.schedule.operations, differences)


class ScheduleActionForm(forms.Form):
    """The buttons on a schedule's page."""

    action = forms.ChoiceField(choices=[(name, name) for name in ("approve", "decline", "pause", "resume", "delete")])
    reason = ReasonField()
    confirm = forms.CharField(required=False)
    revision = forms.IntegerField(required=False)
