"""Sorting and pagination for tables on pages. They take the same ``search`` and ``ordering`` as their endpoints do."""

from collections.abc import Collection
from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

PAGE_SIZE = 50


def ordered(request: HttpRequest, rows: QuerySet[Any], allowed: Collection[str], *default: str) -> QuerySet[Any]:
    """Applies ``?ordering=``, for a page or an endpoint. `default` breaks ties, so no two rows may be equal in it."""
    asked = map(str.strip, request.GET.get("ordering", "").split(","))
    return rows.order_by(*(term for term in asked if term.removeprefix("-") in allowed), *default)


def paged(request: HttpRequest, rows: Any, size: int = PAGE_SIZE) -> Page[Any]:
    """The requested page, for ``parts/pager.html``."""
    return Paginator(rows, size).get_page(request.GET.get("page"))
