"""Which nodes a query string selects. It means the same on pages, in REST and in the CSV."""

from typing import Any

import django_filters
from django import forms
from django.db.models import Exists, OuterRef, Q, QuerySet

from koordui.core.selectors import LabelRequirement, parse_selector
from noderesources.amounts import AMOUNT_COLUMNS
from noderesources.models import Node, NodeLabel, NodeWrite
from noderesources.reconcile.rows import AGREEMENT

ORDERINGS = ("name", "state", "agrees", "pods", "gpu_model", "gpu_unhealthy", *AMOUNT_COLUMNS)
MAX_TERMS = 20
_FAILING_WRITES = NodeWrite.objects.exclude(error="").filter(cluster=OuterRef("cluster"), name=OuterRef("name"))
CONDITIONS = {
    "not_ready": ("Not ready", Q(ready=False)),
    "cordoned": ("Cordoned", Q(cordoned=True)),
    "amplified": ("Amplified", Q(amplified=True)),
    "ratio_fails": ("A ratio cannot be calculated", Q(failing=True)),
    "at_eviction_threshold": ("At the memory eviction threshold", Q(at_eviction_threshold=True)),
    "write_fails": ("A write fails", Q(Exists(_FAILING_WRITES))),
    "gpu_unhealthy": ("Has an unhealthy GPU", Q(gpu_unhealthy__gt=0)),
    "gpu_disagrees": ("Node and Device disagree", Q(gpu_disagreements__gt=0)),
}
WITH_GPUS = Q(gpu_physical__gt=0) | Q(gpu_disagreements__gt=0)


class SelectorField(forms.CharField):
    def clean(self, value: Any) -> list[LabelRequirement]:
        try:
            expressions = parse_selector(super().clean(value))
        except ValueError as error:
            raise forms.ValidationError(str(error), "invalid_selector") from error
        if len(expressions) > MAX_TERMS:
            raise forms.ValidationError(f"A selector has at most {MAX_TERMS} terms.", "invalid_selector")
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
    search = django_filters.CharFilter("name", "icontains", max_length=253, help_text="Part of the name.")
    selector = SelectorFilter(max_length=2000, help_text="A label selector, as `kubectl -l` takes it.")
    state = django_filters.ChoiceFilter(choices=Node.State.choices, empty_label="Any state")
    agrees = django_filters.TypedChoiceFilter(
        choices=[("", "Any agreement"), ("true", "Agrees"), ("false", "Disagrees")],
        coerce="true".__eq__,
        help_text="Whether the stored Node has its computed values, within the policy's threshold.",
    )
    disagrees = django_filters.ChoiceFilter(
        choices=[(kind, kind) for kind in AGREEMENT],
        method="behind",
        help_text="Only Nodes that lack what this policy gives them.",
    )
    condition = django_filters.ChoiceFilter(
        choices=[(name, label) for name, (label, _) in CONDITIONS.items()], empty_label="Any condition", method="having"
    )
    gpu_model = django_filters.CharFilter()
    gpu_driver = django_filters.CharFilter()

    def behind(self, nodes: QuerySet[Node], _: str, kind: str) -> QuerySet[Node]:
        return nodes.filter(**{AGREEMENT[kind]: False})

    def having(self, nodes: QuerySet[Node], _: str, condition: str) -> QuerySet[Node]:
        return nodes.filter(CONDITIONS[condition][1])
