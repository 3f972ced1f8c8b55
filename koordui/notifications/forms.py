"""The forms of the notification pages. The rules are in `destinations`."""

from typing import Any

from django import forms

from koordui.cluster.models import Cluster
from koordui.notifications.channels import chat, mail
from koordui.notifications.destinations import FIELDS
from koordui.notifications.models import FINDING_EVENTS, Destination, Event, Kind

_URL_HELP: dict[str, str] = {
    Kind.SMTP: mail.ADVICE,
    Kind.SLACK: f"Add an incoming webhook to the channel, and paste its URL: {chat.EXAMPLES[Kind.SLACK]}",
    Kind.TEAMS: f"Add a workflow for webhook alerts to the channel, and paste its URL: {chat.EXAMPLES[Kind.TEAMS]}",
    Kind.DINGTALK: f"Add a custom robot to the group, and paste its URL: {chat.EXAMPLES[Kind.DINGTALK]}",
    Kind.FEISHU: f"Add a custom bot with the keyword koordui, and paste its URL: {chat.EXAMPLES[Kind.FEISHU]}",
    Kind.WEBHOOK: "koordui posts each event to this http or https URL, as signed JSON.",
}
_SECRETS: dict[str, tuple[str, str]] = {
    Kind.SMTP: ("Password", "Leave it empty if the URL has no user name."),
    Kind.DINGTALK: ("Signing secret", "Leave it empty if the robot checks for the keyword koordui instead."),
    Kind.WEBHOOK: ("Signing secret", "Make one with “openssl rand -base64 32”, and give it to the receiver too."),
}
_OWN_LABELS: dict[str, str] = {
    Event.APPROVAL_WAITING: "A change waits for an approval that I may give",
    Event.APPROVAL_DECIDED: "My change was approved or declined",
}


def _hidden_text(label: str) -> forms.CharField:
    """The page never shows it, not even when the form comes back with an error."""
    widget = forms.PasswordInput({"autocomplete": "new-password"})
    return forms.CharField(label=label, required=False, max_length=2000, widget=widget)


def _events(label: str, labels: dict[str, str]) -> forms.MultipleChoiceField:
    choices = [(event, labels.get(event, text)) for event, text in Event.choices]
    return forms.MultipleChoiceField(label=label, choices=choices, required=False, widget=forms.CheckboxSelectMultiple)


class DestinationForm(forms.Form):
    name = forms.CharField(max_length=100)
    url = _hidden_text("URL")
    secret = _hidden_text("Secret")
    address = forms.CharField(label="E-mail address", max_length=254, help_text="Such as a team's mailing list.")
    domains = forms.CharField(
        label="Allowed domains",
        required=False,
        max_length=2000,
        help_text="People can have their own notifications sent to an address in these domains, such as example.com. "
        "Separate them with commas.",
    )
    cluster = forms.ChoiceField(required=False)
    quota = forms.CharField(
        max_length=253,
        required=False,
        help_text="The destination is told only what a viewer of this quota and its descendants may see. "
        "Leave it empty for the whole cluster.",
    )
    events = _events("Tell it when", {})
    enabled = forms.BooleanField(label="Switched on", required=False)

    def __init__(self, destination: Destination, data: Any) -> None:
        initial = {name: getattr(destination, name) for name in ("name", "address", "quota", "events", "enabled")}
        initial |= {"cluster": str(destination.cluster or ""), "domains": ", ".join(destination.domains)}
        if not destination.pk:
            initial["events"] = [event for event in Event.values if event not in FINDING_EVENTS]
        super().__init__(data, initial=initial)
        fields, kind = self.fields, destination.kind
        names = {*Cluster.objects.filter(configured=True).values_list("name", flat=True), initial["cluster"], ""}
        fields["cluster"].choices = [(name, name or "All clusters") for name in sorted(names)]  # type: ignore[attr-defined]
        fields["url"].help_text = _URL_HELP.get(kind, "")
        fields["secret"].label, fields["secret"].help_text = _SECRETS.get(kind, ("", ""))
        if destination.pk:
            fields["url"].widget.attrs["placeholder"] = "Leave it empty to keep the stored one"
            fields["secret"].widget.attrs["placeholder"] = "Needed only with a new URL"
        if kind == Kind.SMTP:
            fields["address"].label, fields["address"].help_text = "Sender's address", "A test goes to this address."
        self.fields = {name: fields[name] for name in ("name", *FIELDS[kind], "enabled")}

    def clean_domains(self) -> list[str]:
        return str(self.cleaned_data["domains"]).replace(",", " ").split()


class SubscriptionForm(forms.Form):
    address = forms.CharField(label="Your e-mail address", max_length=254, required=False)
    events = _events("Tell me when", _OWN_LABELS)

    def __init__(self, destination: Destination, domains: list[str], data: Any) -> None:
        super().__init__(data, initial={"address": destination.address, "events": destination.events})
        self.fields["address"].help_text = (
            f"It must be in one of these domains: {', '.join(domains)}." if domains else ""
        )
