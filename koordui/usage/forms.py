"""What the pages and the endpoints take from a query string, and what they make of it."""

from datetime import date, timedelta
from operator import attrgetter
from typing import Any

from django.http import QueryDict, StreamingHttpResponse
from django.utils import timezone
from rest_framework import serializers

from koordui.accounts.access import Access
from koordui.cluster.models import Cluster
from koordui.usage.reports import SPANS, Report, report
from koordui.usage.running_totals import DAY, TIERS
from koordui.web.downloads import csv_download

ORDERINGS = ("quota", "own", "borrowed", "used", "min")


class TimelineQuery(serializers.Serializer[Any]):
    resource = serializers.CharField(default="cpu")
    span = serializers.ChoiceField(list(SPANS), default="1h")


class ReportQuery(serializers.Serializer[Any]):
    start = serializers.DateField(required=False, help_text="The first day, in UTC. Default: the 1st of the month.")
    end = serializers.DateField(required=False, help_text="The last day, included. Default: today.")
    resource = serializers.CharField(default="", allow_blank=True, help_text="Default: all of them.")
    search = serializers.CharField(default="", allow_blank=True)
    ordering = serializers.ChoiceField([sign + name for name in ORDERINGS for sign in ("", "-")], required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        today = timezone.now().date()
        end: date = attrs.setdefault("end", today)
        earliest = today - timedelta(days=TIERS[DAY] // DAY - 1)
        start = attrs.setdefault("start", max(end.replace(day=1), earliest))
        if min(start, end) < earliest:
            raise serializers.ValidationError(
                {"start": f"Samples are kept for {TIERS[DAY] // DAY} days, back to {earliest}."}
            )
        if start > end:
            raise serializers.ValidationError({"end": "The period ends before it starts."})
        return attrs | {"end": min(end, max(start, today))}


def valid(query: type[serializers.Serializer[Any]], given: QueryDict, **defaults: str) -> dict[str, Any]:
    serializer = query(data=defaults | {key: value for key, value in given.dict().items() if value})
    serializer.is_valid(raise_exception=True)
    return dict(serializer.validated_data)


def run_report(access: Access, cluster: Cluster, query: dict[str, Any]) -> Report:
    found = report(access, cluster, query["start"], query["end"], query["resource"])
    found.lines = [line for line in found.lines if query["search"].lower() in line.quota]
    if ordering := query.get("ordering"):
        found.lines.sort(key=attrgetter(ordering.removeprefix("-")), reverse=ordering.startswith("-"))
    return found


def as_csv(cluster: Cluster, query: dict[str, Any], found: Report) -> StreamingHttpResponse:
    header = ["start", "end", "period_hours", "sampled_hours", "quota", "resource", "unit"]
    period = [query["start"], query["end"], found.hours, found.sampled_hours]
    rows = (
        [*period, line.quota, line.resource, line.unit, line.own, line.borrowed, line.used, line.min, line.deleted]
        for line in found.lines
    )
    header += ["own_hours", "borrowed_hours", "used_hours", "min_hours", "deleted"]
    return csv_download(f"usage-{cluster.name}-{query['start']}-{query['end']}.csv", header, rows)
