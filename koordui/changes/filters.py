"""The query string of the list of changes. It means the same on the page and in REST."""

from django.db.models import Q, QuerySet
from django_filters import rest_framework as filters

from koordui.changes.models import Change

ORDERING_FIELDS = ["id", "created", "state", "actor", "expires_at"]


class ChangeFilter(filters.FilterSet):
    state = filters.MultipleChoiceFilter(choices=Change.State.choices, distinct=False)
    loan = filters.MultipleChoiceFilter(choices=Change.Loan.choices, distinct=False)
    search = filters.CharFilter(method="filter_search", help_text="Words that are all in the actor or the reason.")

    class Meta:
        model = Change
        fields = ["source", "actor"]

    def filter_search(self, queryset: QuerySet[Change], name: str, value: str) -> QuerySet[Change]:
        words = value.replace(",", " ").split()
        return queryset.filter(*(Q(actor__icontains=word) | Q(reason__icontains=word) for word in words))
