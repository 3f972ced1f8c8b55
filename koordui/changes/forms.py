"""The form that every editor builds on, and the forms for acting on a stored change or a pin."""

from datetime import datetime
from typing import Any

from django import forms
from django.http import QueryDict

from koordui.accounts.base_views import ClusterRequest
from koordui.audit.actors import MAX_REASON
from koordui.changes.operations import Operation
from koordui.changes.permissions import get_change_or_404, result_url
from koordui.changes.revert import operations_to_resume, operations_to_revert
from koordui.core.problems import Problem
from koordui.core.weekly import EXAMPLE, parse_weekly
from koordui.web.forms import TimeZoneField, require_valid
from koordui.web.templatetags.common_tags import utc_time


class ReasonField(forms.CharField):
    """Why someone does something, for the history."""

    def __init__(self) -> None:
        message = f"A reason must be plain text of at most {MAX_REASON} characters."
        messages = {"max_length": message, "null_characters_not_allowed": message}
        super().__init__(required=False, max_length=MAX_REASON, error_messages=messages)


class EndTimeField(forms.DateTimeField):
    """When a loan ends, or a change starts. The browser posts it with a time zone, and a time without one is UTC."""

    default_error_messages = {
        "invalid": "The end of the loan is not a date and time.",
        "required": "Enter the new end of the loan, as a date and time.",
    }

    def __init__(self, label: str, **options: Any) -> None:
        widget = forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M")
        super().__init__(label=label, widget=widget, **options)


class ChangeForm(forms.Form):
    """What was typed into an editor. It is always bound: when a page opens, its data is `opening_data`."""

    data: QueryDict

    reason = ReasonField()
    starts_at = EndTimeField(
        "Start at…",
        required=False,
        help_text="Leave it empty to make the change now.",
        error_messages={"invalid": "The start is not a date and time."},
    )
    weekly = forms.CharField(
        label="Days and times",
        required=False,
        widget=forms.TextInput({"placeholder": f"Such as {EXAMPLE}", "autocomplete": "off"}),
        help_text=f"Such as “Mon-Fri 09:00-17:00” or “{EXAMPLE}”. Times that touch become one window.",
    )
    time_zone = TimeZoneField(required=False, help_text="The times follow its daylight saving.")
    expires_at = EndTimeField(
        "Undo automatically at…", required=False, help_text="Leave it empty to make the change permanent."
    )
    propose = forms.BooleanField(required=False)
    confirm = forms.CharField(required=False)
    """The digest of the harms that the user has confirmed."""
    seen = forms.CharField(required=False)
    """The digest of the last preview that the user saw."""
    restore = forms.BooleanField(required=False)
    """The browser asks for the whole page, filled in with a draft that it kept."""

    follows_cluster = False
    """Whether the same input can give other operations later. If so, a save must match the last preview."""
    repeats = True
    """Whether the change can become a weekly schedule."""

    def __init__(self, request: ClusterRequest) -> None:
        super().__init__(request.POST, request.FILES, auto_id="%s")
        self.request = request
        self.warnings: list[Problem] = []
        """What `build_operations` has to say about the input."""
        if request.method != "POST":
            self.data = self.opening_data()

    def clean_weekly(self) -> str:
        text: str = self.cleaned_data["weekly"]
        if not text:
            return text
        if not self.repeats:
            raise forms.ValidationError("This kind of change cannot repeat.")
        if not self.data.get("time_zone", "").strip():
            raise forms.ValidationError("Give the time zone of the weekly times, such as Europe/Berlin.")
        if self.data.get("starts_at") or self.data.get("expires_at"):
            raise forms.ValidationError("A weekly schedule has its own times, so leave the start and the end empty.")
        try:
            parse_weekly(text)
        except ValueError as error:
            raise forms.ValidationError(str(error)) from error
        return text

    def full_clean(self) -> None:
        super().full_clean()
        # The browser fills in its own zone, which must not stand in the way of a change that does not repeat.
        if not self.data.get("weekly"):
            self.errors.pop("time_zone", None)

    def opening_data(self) -> QueryDict:
        """What the form would post if nothing were typed into it."""
        return QueryDict()

    def build_operations(self) -> list[Operation]:
        """Turns `cleaned_data` into operations. Raises Invalid."""
        raise NotImplementedError

    def operations(self) -> list[Operation]:
        """Raises Invalid."""
        require_valid(self)
        return self.build_operations()

    @property
    def unacknowledged(self) -> bool:
        """Whether the operations overwrite someone else's edit, and the user has not yet agreed to that."""
        return False

    def change_fields(self) -> dict[str, Any]:
        """The arguments for `submit`."""
        return {name: self.cleaned_data[name] for name in ("reason", "propose")}


class RevertForm(ChangeForm):
    follows_cluster = True
    repeats = False

    def __init__(self, request: ClusterRequest, number: int) -> None:
        super().__init__(request)
        self.change = get_change_or_404(request.access, request.cluster, number)
        self.ends_loan = self.change.is_open_loan

    def build_operations(self) -> list[Operation]:
        return operations_to_revert(self.change)

    def change_fields(self) -> dict[str, Any]:
        return super().change_fields() | {"reverts": self.change}


class ResumeForm(ChangeForm):
    follows_cluster = True
    repeats = False

    def __init__(self, request: ClusterRequest, number: int) -> None:
        super().__init__(request)
        self.change = get_change_or_404(request.access, request.cluster, number)
        if start := self.change.future_start:
            self.fields["starts_at"].help_text = f"Leave it empty to keep the planned start, {utc_time(start)}."
        if end := self.change.own_end:
            self.fields["expires_at"].help_text = f"Leave it empty to keep the loan's end, {utc_time(end)}."

    def clean_starts_at(self) -> datetime | None:
        typed: datetime | None = self.cleaned_data["starts_at"]
        return typed or self.change.future_start

    def clean_expires_at(self) -> datetime | None:
        typed: datetime | None = self.cleaned_data["expires_at"]
        return typed or self.change.own_end

    def build_operations(self) -> list[Operation]:
        return operations_to_resume(self.change)

    def change_fields(self) -> dict[str, Any]:
        return_url = self.change.return_url if result_url(self.request.access, self.change) else ""
        return super().change_fields() | {"resumes": self.change, "return_url": return_url}


class DecisionForm(forms.Form):
    """The buttons on a change's page."""

    decision = forms.ChoiceField(choices=[(name, name) for name in ("approve", "decline", "cancel", "keep", "extend")])
    reason = ReasonField()
    confirm = forms.CharField(required=False)
    expires_at = EndTimeField("New end of the loan")

    def clean(self) -> None:
        decision = self.cleaned_data.get("decision")
        # An approver is asked for an end time only if the proposed one has passed.
        if not (decision == "extend" or (decision == "approve" and "expires_at" in self.data)):
            self.errors.pop("expires_at", None)
            self.cleaned_data["expires_at"] = None


class PinForm(forms.Form):
    kind = forms.CharField(required=False)
    name = forms.CharField(required=False)
    unpin = forms.BooleanField(required=False)
