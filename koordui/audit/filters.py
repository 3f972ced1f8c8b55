"""The query string of the history, which means the same on its page, in REST and in an export."""

from datetime import UTC, datetime
from typing import Any

import django_filters as filters
from django.core.exceptions import ValidationError
from django.db.models import QuerySet

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change

MAX_SEARCH = 100
OUTCOMES = dict.fromkeys([*Change.State.values, "approved", "expired"])


def _within_calendar(time: datetime) -> None:
    try:
        time.astimezone(UTC)
    except OverflowError:
        raise ValidationError("Enter a time that falls between the years 1 and 9999 in UTC.") from None


def _time_filter(lookup: str, label: str, description: str) -> filters.IsoDateTimeFilter:
    help_text = f"{description} A time without a zone is in UTC."
    return filters.IsoDateTimeFilter("time", lookup, label=label, help_text=help_text, validators=[_within_calendar])


class EntryFilter(filters.FilterSet):
    search = filters.CharFilter(
        method="applied_by_history",
        max_length=MAX_SEARCH,
        help_text="Words that must each occur in the actor, action, object or reason.",
    )
    actor = filters.CharFilter(help_text="A username or, for an edit made outside koordui, the field manager.")
    object = filters.CharFilter(help_text="The name of a quota, policy, cluster or user, or `group:NAME`.")
    action = filters.CharFilter(help_text="An action, such as `quota.update`.")
    cluster = filters.CharFilter()
    outcome = filters.ChoiceFilter(choices=[(outcome, outcome.capitalize()) for outcome in OUTCOMES], empty_label="Any")
    change = filters.NumberFilter(min_value=0, max_value=2**63 - 1, decimal_places=0, help_text="The id of a change.")
    since = _time_filter("gte", "Since", "Only entries at or after this time.")
    until = _time_filter("lt", "Until", "Only entries before this time.")
    ordering = filters.ChoiceFilter(
        method="applied_by_history", choices=[("-time", "Newest first"), ("time", "Oldest first")]
    )

    def applied_by_history(self, entries: QuerySet[AuditEntry], name: str, value: Any) -> QuerySet[AuditEntry]:
        """`History` applies the search and the ordering itself, to each partition that the user may read."""
        return entries
