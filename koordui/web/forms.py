"""A Django form's errors, in the shape that pages and REST report."""

from django.forms import BaseForm

from koordui.core.problems import Invalid, Problem


def form_problems(form: BaseForm, code: str = "invalid") -> list[Problem]:
    return [Problem(code, "", field, str(message)) for field, messages in form.errors.items() for message in messages]


def require_valid(form: BaseForm) -> None:
    """Raises Invalid, which REST returns as a 400."""
    if problems := form_problems(form):
        raise Invalid(problems)
