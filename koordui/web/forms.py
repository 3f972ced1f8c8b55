"""A Django form's errors, in the shape that pages and REST report."""

from django.forms import BaseForm

from koordui.core.problems import Invalid, Problem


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
