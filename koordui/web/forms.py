"""A Django form's errors, in the shape that pages and REST report, and the fields that several apps use."""

from datetime import tzinfo
from typing import Any

from django import forms
from django.forms import BaseForm

from koordui.core.problems import Invalid, Problem
from koordui.core.zones import parse_zone


def form_problems(form: BaseForm) -> list[Problem]:
    return [
        Problem(error.code or "invalid", "", field, message)
        for field, errors in form.errors.as_data().items()
        for error in errors
        for message in error.messages
    ]


def require_valid(form: BaseForm) -> None:
    """Raises Invalid, which REST returns as a 400."""
    if problems := form_problems(form):
        raise Invalid(problems)


class TimeZoneField(forms.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(max_length=100, widget=forms.TextInput({"list": "time-zones"}), **options)

    def clean(self, value: Any) -> tzinfo | None:
        try:
            return parse_zone(name) if (name := super().clean(value)) else None
        except ValueError as error:
            raise forms.ValidationError(str(error), "invalid") from error
