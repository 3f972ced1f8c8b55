"""The fields of the account pages. The rules are in `users`, `grants` and `tokens`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django import forms
from django.contrib.auth.models import Group
from django.core.exceptions import PermissionDenied

from koordui.accounts import login_throttle
from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.core.problems import Invalid


@contextmanager
def reporting(form: forms.Form) -> Iterator[None]:
    """A refusal ends the block, and shows at the form's fields."""
    try:
        yield
    except Invalid as error:
        for problem in error.problems:
            form.add_error(problem.field if problem.field in form.fields else None, problem.message)
    except PermissionDenied as error:
        form.add_error(None, str(error))


def _password(label: str, help_text: str = "", autocomplete: str = "new-password", **options: Any) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": autocomplete})
    return forms.CharField(label=label, help_text=help_text, strip=False, widget=widget, **options)


class OwnPasswordForm(forms.Form):
    current = _password("Current password", autocomplete="current-password")
    password = _password("New password", "At least 10 characters, and not a common password.")
    again = _password("New password again")

    def __init__(self, access: Access, data: Any) -> None:
        super().__init__(data)
        self.access = access

    def clean_current(self) -> None:
        user, typed = self.access.user, self.cleaned_data["current"]
        if not login_throttle.guarded(user.username, self.access.actor.address, lambda: user.check_password(typed)):
            raise forms.ValidationError("This is not your current password.")

    def clean_again(self) -> None:
        if self.cleaned_data["again"] != self.cleaned_data.get("password"):
            raise forms.ValidationError("The two new passwords differ.")


class NewUserForm(forms.Form):
    username = forms.CharField(max_length=150, widget=forms.TextInput({"autocomplete": "off"}))
    password = _password("Password", "Leave it empty to have one generated.", required=False)
    service_account = forms.BooleanField(label="Service account: it is for scripts, and cannot sign in", required=False)


class MembershipForm(forms.Form):
    groups = forms.ModelMultipleChoiceField(
        Group.objects.order_by("name"),
        to_field_name="name",
        required=False,
        show_hidden_initial=True,
        widget=forms.CheckboxSelectMultiple,
    )

    def changes(self) -> tuple[set[str], set[str]]:
        """The names of the groups that the author ticked, and of those that they unticked."""
        field = self["groups"]
        shown = set(field.field.widget.value_from_datadict(self.data, {}, field.html_initial_name))
        return set(field.data) - shown, shown - set(field.data)


class GroupForm(forms.Form):
    name = forms.CharField(max_length=150, help_text="For a group of your identity provider, its exact name there.")


class GrantForm(forms.Form):
    kind = forms.ChoiceField(label="To a", choices=[("user", "User"), ("group", "Group")])
    name = forms.CharField(max_length=150, widget=forms.TextInput({"list": "holders", "autocomplete": "off"}))
    role = forms.ChoiceField(choices=[(role.name.lower(), role.label) for role in Role])
    cluster = forms.ChoiceField(label="On cluster", required=False)
    quota = forms.CharField(max_length=253, required=False)

    def __init__(self, access: Access, data: Any, initial: dict[str, Any]) -> None:
        super().__init__(data, initial=initial)
        clusters = list(access.clusters())
        whole = any(access.has(Role.ADMIN, cluster) for cluster in clusters)
        names = [(c.name, c.name) for c in clusters if access.has(Role.ADMIN, c) or access.subtrees(Role.ADMIN, c)]
        choices = [*names, ("", "Everything")] if access.has(Role.ADMIN) else names
        self.fields["cluster"].choices = choices  # type: ignore[attr-defined]
        self.fields["cluster"].initial = names[0][0] if names else ""
        self.fields["quota"].widget.attrs["placeholder"] = "The whole cluster" if whole else "Yours, or one below it"


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, help_text="What it is for. The history shows it.")
    days = forms.TypedChoiceField(
        label="Expires in",
        coerce=int,
        initial=90,
        choices=[(1, "1 day"), *((n, f"{n} days") for n in (7, 30, 90, 365))],
    )
    read_only = forms.BooleanField(label="Read-only: it can read and preview, but change nothing", required=False)
