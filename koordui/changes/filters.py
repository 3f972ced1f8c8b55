from django_filters import rest_framework as filters

from koordui.changes.models import Change


class ChangeFilter(filters.FilterSet):
    state = filters.MultipleChoiceFilter(choices=Change.State.choices, distinct=False)
    loan = filters.MultipleChoiceFilter(choices=Change.Loan.choices, distinct=False)

    class Meta:
        model = Change
        fields = ["source", "actor"]
