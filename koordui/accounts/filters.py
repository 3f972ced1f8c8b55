"""The query strings of the account lists, which mean the same on a page as in REST."""

from typing import Any

import django_filters as filters
from django.db.models import Q, QuerySet
from rest_framework.filters import search_smart_split


class AccountFilter(filters.FilterSet):
    search_fields: list[str]
    ordering_fields: list[str]
    """The fields that ``?ordering=`` may name."""
    default_ordering: list[str]

    search = filters.CharFilter(method="by_words", max_length=1000, help_text="Words that must each occur in a name.")

    def by_words(self, rows: QuerySet[Any], _: str, text: str) -> QuerySet[Any]:
        for word in search_smart_split(text):
            rows = rows.filter(Q(*((f"{field}__icontains", word) for field in self.search_fields), _connector=Q.OR))
        return rows


class UserFilter(AccountFilter):
    search_fields = default_ordering = ["username"]
    ordering_fields = ["username", "last_login"]


class GroupFilter(AccountFilter):
    search_fields = ordering_fields = default_ordering = ["name"]


class GrantFilter(AccountFilter):
    search_fields = ["user__username", "group__name", "cluster__name", "quota"]
    ordering_fields, default_ordering = ["id", "role", "quota"], ["id"]

    user = filters.CharFilter("user__username", label="User")
    group = filters.CharFilter("group__name", label="Group")
    cluster = filters.CharFilter("cluster__name", label="Cluster")
    quota = filters.CharFilter(label="Quota")


class TokenFilter(AccountFilter):
    search_fields = ["name", "user__username"]
    ordering_fields, default_ordering = ["id", "name", "expires", "last_used"], ["-id"]

    user = filters.CharFilter("user__username", label="User")
