"""The link that carries a suggested change, and the form that it opens."""

from functools import cached_property
from typing import Any

import msgspec
from django.http import Http404, QueryDict
from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.base_views import ClusterRequest
from koordui.core.quantity import Quantity, format_quantity, parse_quantity
from koordui.core.resources import BATCH_RENAMES
from quotas.engine import fields
from quotas.engine.records import Spec
from quotas.engine.suggestions import QuotaField, Suggestion
from quotas.forms.editors import AMOUNT_FIELDS, Fields, QuotaTableForm, resources_of
from quotas.forms.pending import WorkloadLink

_SuggestedAmounts = dict[str, dict[QuotaField, dict[str, Quantity | None]]]
"""By quota, side and resource."""


class SuggestionForm(QuotaTableForm):
    """Opens with a suggested change filled in. Any edit made since the suggestion was computed shows as a conflict."""

    def __init__(self, request: ClusterRequest) -> None:
        self.suggested, self.made_from = _read_suggestion(request.GET)
        super().__init__(request, self.suggested)
        link = WorkloadLink.read(QueryDict(str(request.GET.get("workload", ""))))
        self.workload = link and replace(link, change=0)
        """The pending workload that the suggestion is meant to start. Only its page can be the one to return to."""

    @property
    def return_url(self) -> str:
        return self.workload.url(self.request.cluster.name) if self.workload else ""

    def change_fields(self) -> dict[str, Any]:
        return super().change_fields() | {"return_url": self.return_url}

    def _applicable(self, name: str, patch: Fields) -> Fields:
        """A quota without weights uses its max as its weights. Writing one weight would set the others to zero."""
        weighted = fields.spec_to_fields(name, self.stored[name][0].spec)["shared_weight"]
        return {side: amounts for side, amounts in patch.items() if weighted or side != "shared_weight"}

    def opening_spec(self, name: str) -> Spec:
        return fields.apply_unchecked_patch(
            name, super().opening_spec(name), self._applicable(name, self.made_from.get(name, {}))
        )

    @cached_property
    def resources(self) -> list[str]:
        suggested = [dict.fromkeys(AMOUNT_FIELDS, ()) | self.suggested.get(name, {}) for name in self.opening_values]
        return resources_of(*self.opening_values.values(), *suggested)

    def opening_data(self) -> QueryDict:
        data = QueryDict(mutable=True)
        for name in self.opening_values:
            for side, amounts in self._applicable(name, self.suggested[name]).items():
                data.update({f"{name} {side}.{key}": str(quantity or "0") for key, quantity in amounts.items()})
        return data


def suggestion_url(cluster_name: str, suggestion: Suggestion, workload: WorkloadLink | None = None) -> str:
    """The link to a `SuggestionForm`. It has only the suggested fields, each with its new and its present value."""
    suggested: _SuggestedAmounts = {}
    made_from: _SuggestedAmounts = {}
    for adjustment in suggestion.adjustments:
        name, side, resource = adjustment.quota, adjustment.field, adjustment.resource
        if side == "budgets":
            raise ValueError("Only a quota's own editor has its budgets.")
        written = fields.spec_to_fields(name, suggestion.specs[name])[side]
        # The quota may have the resource under a deprecated name.
        key = next(key for key in (resource, *written) if key in written and BATCH_RENAMES.get(key, key) == resource)
        for amounts, amount in ((suggested, adjustment.after), (made_from, adjustment.before)):
            amounts.setdefault(name, {}).setdefault(side, {})[key] = (
                None if amount is None else format_quantity(amount, resource)
            )
    query = {"suggest": msgspec.json.encode(suggested).decode(), "from": msgspec.json.encode(made_from).decode()}
    if workload:
        query["workload"] = workload.query
    return reverse("quota-adjust", args=[cluster_name], query=query)


def _read_suggestion(query: QueryDict) -> tuple[dict[str, Any], dict[str, Any]]:
    """The suggested values, and those that they were made from."""
    try:
        suggested = msgspec.json.decode(str(query.get("suggest", "")), type=_SuggestedAmounts)
        made_from = msgspec.json.decode(str(query.get("from", "{}")), type=_SuggestedAmounts)
        for sides in made_from.values():
            for quantity in (quantity for amounts in sides.values() for quantity in amounts.values()):
                parse_quantity(0 if quantity is None else quantity)
    except ValueError:
        raise Http404("This link holds no suggestion. It may have been cut short.") from None
    return suggested, made_from
