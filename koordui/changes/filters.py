"""The query string of the list of changes. It means the same on the page and in REST."""

from django_filters import rest_framework as filters

from koordui.changes.models import Change
from koordui.web.filters import WordSearchFilter

ORDERING_FIELDS = ["id", "created", "state", "actor", "starts_at", "expires_at"]


class ChangeFilter(filters.FilterSet):
    state = filters.MultipleChoiceFilter(choices=Change.State.choices, distinct=False)
    loan = filters.MultipleChoiceFilter(choices=Change.Loan.choices, distinct=False)
    schedule = filters.NumberFilter(max_value=2**31, decimal_places=0, help_text="Only the windows of this schedule.")
    search = WordSearchFilter(["actor", "reason"], help_text="Words that must each occur in the actor or the reason.")

    class Meta:
        model = Change
        fields = ["source", "actor"]
