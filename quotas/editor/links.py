"""The link that opens an editor with a suggestion filled in."""

from typing import Any, Literal

import msgspec
from django.http import Http404, QueryDict
from django.urls import reverse

from koordui.core.quantity import Quantity, parse, spell
from koordui.core.resources import BATCH_RENAMES
from quotas.engine.fields import present
from quotas.engine.suggestions import Suggestion

_Amounts = dict[str, dict[Literal["min", "max", "shared_weight"], dict[str, Quantity | None]]]
"""By quota, side and resource."""


def suggestion_url(cluster_name: str, suggestion: Suggestion) -> str:
    """It carries only the suggested fields, with the values that they had, so a later edit of one is a conflict."""
    suggested: _Amounts = {}
    made_from: _Amounts = {}
    for adjustment in suggestion.adjustments:
        name, side, resource = adjustment.quota, adjustment.field, adjustment.resource
        written = present(name, suggestion.specs[name])[side]
        # The quota may have the resource under a deprecated name.
        key = next(key for key in (resource, *written) if key in written and BATCH_RENAMES.get(key, key) == resource)
        for amounts, amount in ((suggested, adjustment.after), (made_from, adjustment.before)):
            amounts.setdefault(name, {}).setdefault(side, {})[key] = None if amount is None else spell(amount, resource)
    query = {"suggest": msgspec.json.encode(suggested).decode(), "from": msgspec.json.encode(made_from).decode()}
    return reverse("quota-adjust", args=[cluster_name], query=query)


def read_suggestion(query: QueryDict) -> tuple[dict[str, Any], dict[str, Any]]:
    """The suggested values, and those that they were made from."""
    try:
        suggested = msgspec.json.decode(str(query.get("suggest", "")), type=_Amounts)
        made_from = msgspec.json.decode(str(query.get("from", "{}")), type=_Amounts)
        for sides in made_from.values():
            for quantity in (quantity for amounts in sides.values() for quantity in amounts.values()):
                parse(0 if quantity is None else quantity)
    except ValueError:
        raise Http404("This link holds no suggestion. It may have been cut short.") from None
    return suggested, made_from
