"""Which nodes a query string selects. The pages, REST and the CSV export share these filters."""

from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

import django_filters
from django import forms
from django.db.models import Exists, OuterRef, Q, QuerySet

from koordui.accounts.base_views import ClusterRequest
from koordui.core.selectors import LabelRequirement, is_qualified_name, parse_selector
from noderesources.engine.totals import AMOUNT_COLUMNS
from noderesources.models import AGREEMENT_COLUMNS, Node, NodeLabel, NodeQuerySet, NodeWrite

ORDERINGS = ("name", "state", "agrees", "pods", "gpu_model", "gpu_unhealthy", *AMOUNT_COLUMNS)
MAX_TERMS = 20
_FAILING_WRITES = NodeWrite.objects.exclude(error="").filter(cluster=OuterRef("cluster"), name=OuterRef("name"))


class NodeCondition(NamedTuple):
    label: str
    test: Q


CONDITIONS = {
    "not_ready": NodeCondition("Not ready", Q(ready=False)),
    "cordoned": NodeCondition("Cordoned", Q(cordoned=True)),
    "amplified": NodeCondition("Amplified", Q(amplified=True)),
    "ratio_fails": NodeCondition("A ratio cannot be calculated", Q(ratio_fails=True)),
    "at_eviction_threshold": NodeCondition("At the memory eviction threshold", Q(at_eviction_threshold=True)),
    "write_fails": NodeCondition("koordui cannot write it", Q(Exists(_FAILING_WRITES))),
    "gpu_unhealthy": NodeCondition("Has an unhealthy GPU", Q(gpu_unhealthy__gt=0)),
    "gpu_disagrees": NodeCondition("Node and Device disagree", Q(gpu_disagreements__gt=0)),
}


class SelectorField(forms.CharField):
    def clean(self, value: Any) -> list[LabelRequirement]:
        try:
            expressions = parse_selector(super().clean(value))
        except ValueError as error:
            raise forms.ValidationError(str(error), "invalid_selector") from error
        if len(expressions) > MAX_TERMS:
            raise forms.ValidationError(f"A selector can have at most {MAX_TERMS} terms.", "invalid_selector")
        return expressions


class SelectorFilter(django_filters.CharFilter):
    field_class = SelectorField

    def filter(self, nodes: QuerySet[Node], expressions: list[LabelRequirement]) -> QuerySet[Node]:
        for term in expressions:
            labels = NodeLabel.objects.filter(cluster=self.parent.request.cluster, key=term.key)
            found = Q(name__in=(labels.filter(value__in=term.values) if term.values else labels).values("node"))
            nodes = nodes.filter(found if term.operator in ("In", "Exists") else ~found)
        return nodes


class NodeFilter(django_filters.FilterSet):
    search = django_filters.CharFilter("name", "icontains", label="Name", max_length=253, help_text="Part of the name.")
    selector = SelectorFilter(label="Label selector", max_length=2000, help_text="As `kubectl -l` takes it.")
    state = django_filters.ChoiceFilter(label="State", choices=Node.State.choices, empty_label="Any state")
    agrees = django_filters.TypedChoiceFilter(
        label="Match with the policies",
        choices=[("", "Matching or not"), ("true", "Matching"), ("false", "Not matching")],
        coerce="true".__eq__,
        help_text="Whether the Node object has the calculated values, within the policy's threshold.",
    )
    disagrees = django_filters.ChoiceFilter(
        label="Does not match policy",
        choices=[(kind, kind) for kind in AGREEMENT_COLUMNS],
        method="filter_disagrees",
        help_text="Only Nodes that do not have the values that this policy gives them.",
    )
    condition = django_filters.ChoiceFilter(
        label="Condition",
        choices=[(name, condition.label) for name, condition in CONDITIONS.items()],
        empty_label="Any condition",
        method="filter_condition",
    )
    gpu_model = django_filters.CharFilter(label="GPU model")
    gpu_driver = django_filters.CharFilter(label="GPU driver")

    def filter_disagrees(self, nodes: QuerySet[Node], name: str, kind: str) -> QuerySet[Node]:
        return nodes.filter(**{AGREEMENT_COLUMNS[kind]: False})

    def filter_condition(self, nodes: QuerySet[Node], name: str, condition: str) -> QuerySet[Node]:
        return nodes.filter(CONDITIONS[condition].test)

    @classmethod
    def for_page(cls, request: ClusterRequest) -> Self:
        return cls(request.GET, Node.objects.filter(cluster=request.cluster), request=request)

    @property
    def nodes(self) -> NodeQuerySet:
        """The selected nodes. A query with an error selects none."""
        return self.qs if self.is_valid() else Node.objects.none()

    @property
    def is_filtered(self) -> bool:
        return bool(self.errors) or any(name in NodeFilter.base_filters for name in self.form.changed_data)

    @property
    def chips(self) -> list[tuple[forms.BoundField, str]]:
        """Each filter that only a link can set, with the query string that removes it."""
        fields = (self.form[name] for name in ("disagrees", "gpu_model", "gpu_driver"))
        return [(field, self.query_string(**{field.name: ""})) for field in fields if field.data]

    def query_string(self, **changes: str) -> str:
        """The page's query string with these changes, on its first page. An empty value removes the parameter."""
        parameters = dict(self.data.items()) | changes | {"page": ""}
        return "?" + urlencode({name: value for name, value in parameters.items() if value})


def validate_label_key(key: str) -> None:
    if not is_qualified_name(key):
        raise forms.ValidationError(f"{key[:100]!r} is not a valid label key.", "invalid")


class GroupedNodeFilter(NodeFilter):
    group = django_filters.CharFilter(
        label="Group by",
        method="keep_all",
        validators=[validate_label_key],
        help_text="A label key. Totals have one result for each of its values, and the CSV has a column for it.",
    )

    def keep_all(self, nodes: QuerySet[Node], name: str, key: str) -> QuerySet[Node]:
        return nodes

    @property
    def label_key(self) -> str:
        """The label to group by, or an empty string."""
        return self.form.cleaned_data["group"] if self.is_valid() else ""
