"""The query string of the history, which means the same on its page, in REST and in an export."""

from typing import Any

import django_filters as filters
from django.db.models import QuerySet

from koordui.audit.models import Entry
from koordui.changes.models import Change

MAX_SEARCH = 100


class EntryFilter(filters.FilterSet):
    search = filters.CharFilter(
        method="leave",
        max_length=MAX_SEARCH,
        help_text="Words that must each occur in the actor, action, object or reason.",
    )
    actor = filters.CharFilter(help_text="A user or, for an outside edit, a field manager.")
    object = filters.CharFilter(help_text="The name of a quota, policy, cluster or user, or `group:NAME`.")
    action = filters.CharFilter(help_text="Such as `quota.update`.")
    cluster = filters.CharFilter()
    outcome = filters.ChoiceFilter(choices=[state for state in Change.State.choices if state[0] != "applying"])
    change = filters.NumberFilter(min_value=0, max_value=2**63 - 1, decimal_places=0, help_text="The id of a change.")
    since = filters.IsoDateTimeFilter("time", "gte", label="Since", help_text="From this time on. UTC by default.")
    until = filters.IsoDateTimeFilter("time", "lt", label="Until", help_text="Before this time. UTC by default.")
    ordering = filters.ChoiceFilter(method="leave", choices=[("-time", "Newest first"), ("time", "Oldest first")])

    def leave(self, entries: QuerySet[Entry], name: str, value: Any) -> QuerySet[Entry]:
        """`History` applies it, together with what the reader may see."""
        return entries
