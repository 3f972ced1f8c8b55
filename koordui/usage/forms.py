"""The query parameters of the usage pages. The REST endpoints use the same forms."""

import re
from collections.abc import Container
from datetime import date, timedelta, tzinfo
from operator import attrgetter
from typing import Any

from django import forms

from koordui.accounts.access import Access
from koordui.cluster.models import Cluster
from koordui.core.selectors import is_qualified_name
from koordui.usage.calendars import midnight, month_of, next_month
from koordui.usage.models import PriceList
from koordui.usage.reports import UsageReport, report
from koordui.usage.running_totals import DAY, TIERS, current_minute, to_datetime
from koordui.usage.statements import Statement, StatementQuery
from koordui.usage.timelines import SPANS, Timeline, timeline
from koordui.web.forms import TimeZoneField

_KEPT_DAYS = TIERS[DAY] // DAY
_ORDERINGS = [sign + column for column in ("quota", "own", "borrowed", "used", "min") for sign in ("", "-")]


class TimelineForm(forms.Form):
    resource = forms.CharField(required=False, initial="cpu")
    span = forms.ChoiceField(choices=[(span, span) for span in SPANS], required=False, initial="1h")

    def clean(self) -> dict[str, Any]:
        """The defaults also replace values that are not valid, so a page can show a chart anyway."""
        return {name: self.cleaned_data.get(name) or field.initial for name, field in self.fields.items()}

    def timeline(self, access: Access, cluster: Cluster, key: str, limited: Container[str]) -> Timeline:
        return timeline(access, cluster, key, self.cleaned_data["resource"], SPANS[self.cleaned_data["span"]], limited)


class UsageReportForm(forms.Form):
    start = forms.DateField(required=False, help_text="The first day, in UTC. The default is the 1st of the month.")
    end = forms.DateField(required=False, help_text="The last day, which is included. The default is today.")
    resource = forms.CharField(
        required=False,
        help_text="By default, the report has every resource. `gpu` is all cards, and `gpu:H100` those of one model.",
    )
    search = forms.CharField(required=False, help_text="Part of the quota's name.")
    ordering = forms.ChoiceField(choices=[(ordering, ordering) for ordering in _ORDERINGS], required=False)

    def clean(self) -> dict[str, Any]:
        today = to_datetime(current_minute()).date()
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


def kept_months(zone: tzinfo) -> list[date]:
    """The months whose start is still in the history, with the current one last."""
    now = current_minute()
    months = [month_of(now - TIERS[DAY], zone)]
    while midnight(following := next_month(months[-1]), zone) <= now:
        months.append(following)
    return months[1:]


class StatementForm(forms.Form):
    month = forms.CharField(required=False, max_length=40, help_text="Such as `2027-01`. The default is this month.")
    time_zone = TimeZoneField(
        required=False, help_text="A name such as `Europe/Berlin`, or an offset. The default is that of the prices."
    )
    label = forms.CharField(required=False, max_length=317, help_text="Group by this label, such as `cost-centre`.")
    value = forms.CharField(required=False, help_text="Only usage with this value of `label`, or with `(none)`.")
    quota = forms.CharField(required=False, help_text="Only the usage of this quota and its descendants.")

    def __init__(self, cluster: Cluster, data: Any) -> None:
        super().__init__(data)
        self.cluster, self.price_list = cluster, PriceList.of(cluster)

    def clean_month(self) -> date | None:
        if not (text := self.cleaned_data["month"]):
            return None
        if not re.fullmatch(r"[1-9]\d{3}-(0[1-9]|1[0-2])", text, re.ASCII):
            raise forms.ValidationError(f"“{text}” is not a month. Write it as in 2027-01.", "invalid")
        return date.fromisoformat(f"{text}-01")

    def clean_label(self) -> str:
        label: str = self.cleaned_data["label"]
        if label and not is_qualified_name(label):
            raise forms.ValidationError(f"“{label}” cannot be a label's key. Write one such as cost-centre.", "invalid")
        return label

    def clean(self) -> dict[str, Any]:
        query = self.cleaned_data
        if self.errors:
            return query
        zone = query["time_zone"] or self.price_list.zone
        months = kept_months(zone)
        month = query["month"] or months[-1]
        if month > months[-1]:
            self._refuse("month", f"{month:%B %Y} has not begun in {zone}.")
        elif month < months[0]:
            self._refuse("month", f"Samples are kept for {_KEPT_DAYS} days, so the first month is {months[0]:%B %Y}.")
        if query["value"] and not query["label"]:
            self._refuse("value", "Give the label that has this value too.")
        return query | {"month": month, "time_zone": zone}

    def _refuse(self, field: str, message: str) -> None:
        self.add_error(field, forms.ValidationError(message, "invalid"))

    def statement(self, access: Access) -> Statement:
        fields = (self.cleaned_data[name] for name in ("month", "time_zone", "label", "value", "quota"))
        return Statement(access, self.cluster, self.price_list, StatementQuery(*fields))


class StatementPageForm(StatementForm):
    ordering = forms.ChoiceField(
        choices=[(name, name) for name in ("name", "-name", "amount", "-amount")], required=False
    )
    csv = forms.BooleanField(required=False)
