"""The query parameters of the usage pages. The REST endpoints use the same forms."""

from datetime import timedelta
from operator import attrgetter
from typing import Any

from django import forms
from django.utils import timezone

from koordui.accounts.access import Access
from koordui.cluster.models import Cluster
from koordui.usage.reports import UsageReport, report
from koordui.usage.running_totals import DAY, TIERS
from koordui.usage.timelines import SPANS, Timeline, timeline

_KEPT_DAYS = TIERS[DAY] // DAY
_ORDERINGS = [sign + column for column in ("quota", "own", "borrowed", "used", "min") for sign in ("", "-")]


class TimelineForm(forms.Form):
    resource = forms.CharField(required=False, initial="cpu")
    span = forms.ChoiceField(choices=[(span, span) for span in SPANS], required=False, initial="1h")

    def clean(self) -> dict[str, Any]:
        """The defaults also replace values that are not valid, so a page can show a chart anyway."""
        return {name: self.cleaned_data.get(name) or field.initial for name, field in self.fields.items()}

    def timeline(self, cluster: Cluster, key: str) -> Timeline:
        return timeline(cluster, key, self.cleaned_data["resource"], SPANS[self.cleaned_data["span"]])


class UsageReportForm(forms.Form):
    start = forms.DateField(required=False, help_text="The first day, in UTC. The default is the 1st of the month.")
    end = forms.DateField(required=False, help_text="The last day, which is included. The default is today.")
    resource = forms.CharField(required=False, help_text="By default, the report has every resource.")
    search = forms.CharField(required=False, help_text="Part of the quota's name.")
    ordering = forms.ChoiceField(choices=[(ordering, ordering) for ordering in _ORDERINGS], required=False)

    def clean(self) -> dict[str, Any]:
        today = timezone.now().date()
        earliest = today - timedelta(days=_KEPT_DAYS - 1)
        end = self.cleaned_data.get("end") or today
        start = self.cleaned_data.get("start") or max(end.replace(day=1), earliest)
        if min(start, end) < earliest:
            message = f"Samples are kept for {_KEPT_DAYS} days, back to {earliest}."
            raise forms.ValidationError({"start": forms.ValidationError(message, "invalid")})
        if start > end:
            raise forms.ValidationError({"end": forms.ValidationError("The period ends before it starts.", "invalid")})
        return self.cleaned_data | {"start": start, "end": min(end, max(start, today))}

    def report(self, access: Access, cluster: Cluster) -> UsageReport:
        query = self.cleaned_data
        found = report(access, cluster, query["start"], query["end"], query["resource"])
        found.rows = [row for row in found.rows if query["search"].lower() in row.quota]
        if ordering := query["ordering"]:
            found.rows.sort(key=attrgetter(ordering.removeprefix("-")), reverse=ordering.startswith("-"))
        return found


class UsagePageForm(UsageReportForm):
    """The page shows one resource at a time, and can return its report as CSV."""

    resource = forms.CharField(required=False, empty_value="cpu")
    csv = forms.BooleanField(required=False)
