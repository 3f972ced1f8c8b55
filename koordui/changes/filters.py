"""The query string of the list of changes. It means the same on the page and in REST."""

from django_filters import rest_framework as filters

from koordui.changes.models import Change
from koordui.web.filters import WordSearchFilter

ORDERING_FIELDS = ["id", "created", "state", "actor", "expires_at"]


class ChangeFilter(filters.FilterSet):
    state = filters.MultipleChoiceFilter(choices=Change.State.choices, distinct=False)
    loan = filters.MultipleChoiceFilter(choices=Change.Loan.choices, distinct=False)
    search = WordSearchFilter(["actor", "reason"], help_text="Words that must each occur in the actor or the reason.")

    class Meta:
        model = Change
        fields = ["source", "actor"]
