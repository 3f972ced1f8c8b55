"""The demo's prices. They are made up. Borrowed usage costs less, since its owner may ask for it back."""

from datetime import date
from decimal import Decimal
from typing import Any

from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, MID_CPU, MID_MEMORY
from koordui.usage.models import Price
from noderesources.engine.cards import CARDS

_PRICES = (
    ("cpu", "", "0.032", "0.02"),
    ("memory", "", "0.004", "0.0025"),
    (CARDS, "A100", "1.80", "1.10"),
    (CARDS, "H100", "3.20", "2.00"),
    (CARDS, "L4", "0.55", "0.35"),
    (BATCH_CPU, "", "0.009", "0.009"),
    (BATCH_MEMORY, "", "0.001", "0.001"),
    (MID_CPU, "", "0.016", "0.016"),
    (MID_MEMORY, "", "0.002", "0.002"),
)


def price_list_fields(today: date) -> dict[str, Any]:
    """The fields of a `PriceList`."""
    since = date(today.year - 1, 1, 1)
    prices = [Price(name, model, since, Decimal(own), Decimal(borrowed)) for name, model, own, borrowed in _PRICES]
    return {"currency": "EUR", "prices": prices}
