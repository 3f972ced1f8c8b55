"""The forms of the account pages. The rules are in `users`, `grants` and `tokens`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib.auth.models import Group, User
from django.core.exceptions import PermissionDenied
from django.utils import timezone

from koordui.accounts import grants, login_throttle, tokens
from koordui.accounts.access import Access
from koordui.accounts.models import Grant, Role
from koordui.core.problems import Invalid


@contextmanager
def errors_on(form: forms.Form) -> Iterator[None]:
    """If the block is refused, add the reasons to the form's errors."""
    try:
        yield
    except Invalid as error:
        for problem in error.problems:
            form.add_error(problem.field if problem.field in form.fields else None, problem.message)
    except PermissionDenied as error:
        form.add_error(None, str(error))


def _password_field(
    label: str, help_text: str = "", autocomplete: str = "new-password", **options: Any
) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": autocomplete})
    return forms.CharField(label=label, help_text=help_text, strip=False, widget=widget, **options)


class OwnPasswordForm(forms.Form):
    current = _password_field("Current password", autocomplete="current-password")
    password = _password_field("New password", "Use at least 10 characters. Common passwords are refused.")
    again = _password_field("New password again")

    def __init__(self, access: Access, data: Any) -> None:
        super().__init__(data)
        self.access = access

    def clean_current(self) -> None:
        attempt = login_throttle.begin_attempt(self.access.user.username, self.access.actor.address)
        if not self.access.user.check_password(self.cleaned_data["current"]):
            raise forms.ValidationError("This is not your current password.")
        attempt.delete()

    def clean_again(self) -> None:
        if self.cleaned_data["again"] != self.cleaned_data.get("password"):
            raise forms.ValidationError("The two new passwords differ.")


class NewUserForm(forms.Form):
    username = forms.CharField(max_length=150, widget=forms.TextInput({"autocomplete": "off"}))
    password = _password_field("Password", "Leave it empty to have one generated.", required=False)
    service_account = forms.BooleanField(
        required=False, help_text="It is for scripts. It has tokens, and cannot sign in."
    )


class MembershipForm(forms.Form):
    groups = forms.ModelMultipleChoiceField(
        Group.objects.order_by("name"),
        to_field_name="name",
        required=False,
        show_hidden_initial=True,
        widget=forms.CheckboxSelectMultiple,
    )

    def changes(self) -> tuple[set[str], set[str]]:
        """The names of the groups that were ticked on the page, and of those that were unticked."""
        field = self["groups"]
        shown = set(field.field.widget.value_from_datadict(self.data, {}, field.html_initial_name))
        return set(field.data) - shown, shown - set(field.data)


class GroupForm(forms.Form):
    name = forms.CharField(
        max_length=150, help_text="To match a group of your identity provider, use exactly the same name."
    )


class GrantForm(forms.Form):
    kind = forms.ChoiceField(label="Grant to", choices=[("user", "User"), ("group", "Group")])
    name = forms.CharField(max_length=150, widget=forms.TextInput({"list": "holders", "autocomplete": "off"}))
    role = forms.ChoiceField(choices=[(role.name.lower(), role.label) for role in Role])
    cluster = forms.ChoiceField(label="On cluster", required=False)
    quota = forms.CharField(max_length=253, required=False)

    def __init__(self, access: Access, data: Any, shown: dict[str, str]) -> None:
        """`shown` is the filter of the list beside the form, which the form starts from."""
        kind = "group" if shown.get("group") else "user"
        initial = {"kind": kind, "name": shown.get(kind), "cluster": shown.get("cluster"), "quota": shown.get("quota")}
        super().__init__(data, initial={field: value for field, value in initial.items() if value})
        clusters = list(access.clusters())
        names = [cluster.name for cluster in clusters if access.has_anywhere(Role.ADMIN, cluster)]
        whole = any(access.has(Role.ADMIN, cluster) for cluster in clusters)
        choices = [(name, name) for name in names] + ([("", "Everything")] if access.has(Role.ADMIN) else [])
        self.fields["cluster"].choices = choices  # type: ignore[attr-defined]
        self.fields["cluster"].initial = names[0] if names else ""
        self.fields["quota"].help_text = "The role also applies to the quota's descendants. " + (
            "Leave it empty for the whole cluster." if whole else "Name your own quota, or one below it."
        )

    def save(self, access: Access) -> Grant:
        data = self.cleaned_data
        holder = {data["kind"]: data["name"]}
        return grants.create(access, data["role"], cluster=data["cluster"], quota=data["quota"], **holder)


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, help_text="Say what the token is for. The audit history shows this name.")
    days = forms.TypedChoiceField(
        label="Expires in",
        coerce=int,
        initial=90,
        choices=[(1, "1 day"), *((days, f"{days} days") for days in (7, 30, 90, 365))],
    )
    read_only = forms.BooleanField(
        label="Read-only", required=False, help_text="The token can read and preview, but cannot change anything."
    )

    def save(self, access: Access, owner: User) -> str:
        """Returns the text of the new token."""
        data = self.cleaned_data
        expires = timezone.now() + timedelta(days=data["days"])
        return tokens.create(access, data["name"], expires, data["read_only"], owner.username)[1]
