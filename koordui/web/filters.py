"""Filters that any app's FilterSet can use."""

from collections.abc import Sequence
from typing import Any

import django_filters
from django.db.models import Q, QuerySet
from rest_framework.filters import search_smart_split


class WordSearchFilter(django_filters.CharFilter):
    """Keeps the rows in which each of the words appears in one of the `columns`."""

    def __init__(self, columns: Sequence[str], **options: Any) -> None:
        super().__init__(max_length=400, **options)
        self.columns = columns

    def filter(self, rows: QuerySet[Any], text: str) -> QuerySet[Any]:
        for word in search_smart_split(text):  # type: ignore[arg-type]
            rows = rows.filter(Q(*((f"{column}__icontains", word) for column in self.columns), _connector=Q.OR))
        return rows
