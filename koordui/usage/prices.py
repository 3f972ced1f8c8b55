"""Which price applies when, and saving a cluster's prices. The page and REST both call `save`."""

from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from typing import Any

from django.db import transaction

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.digests import digest
from koordui.core.problems import Problem
from koordui.usage.calendars import month_of
from koordui.usage.models import Price, PriceList
from koordui.usage.resources import split
from koordui.usage.running_totals import current_minute
from koordui.web.errors import RequestRefused

_DECIMAL_PLACES = {
    **dict.fromkeys(("BIF", "CLP", "DJF", "GNF", "ISK", "JPY", "KMF", "KRW", "PYG", "RWF", "UGX", "VND"), 0),
    **dict.fromkeys(("VUV", "XAF", "XOF", "XPF"), 0),
    **dict.fromkeys(("BHD", "IQD", "JOD", "KWD", "LYD", "OMR", "TND"), 3),
}
"""The currencies of ISO 4217 that do not have two."""


def smallest_amount(currency: str) -> Decimal:
    """Such as 0.01."""
    return Decimal(1).scaleb(-_DECIMAL_PLACES.get(currency, 2))


def schedule(prices: Iterable[Price], resource: str) -> dict[date, tuple[Decimal, Decimal]]:
    """Each day on which the cost of a resource or a GPU model changes, with its price and its borrowed price."""
    name, model = split(resource)
    relevant = [price for price in prices if price.resource == name and price.model in ("", model)]
    changes, latest = {}, None
    for day in sorted({price.since for price in relevant}):
        price = max((price for price in relevant if price.since <= day), key=lambda price: (price.model, price.since))
        pair = price.price, price.price if price.borrowed_price is None else price.borrowed_price
        if pair != latest:
            changes[day] = latest = pair
    return changes


def document(price_list: PriceList) -> dict[str, Any]:
    """As REST returns it and takes it."""
    prices = [
        {"resource": price.resource, "model": price.model, "since": price.since.isoformat()}
        | {"price": as_text(price.price), "borrowed_price": as_text(price.borrowed_price)}
        for price in price_list.prices
    ]
    return {"currency": price_list.currency, "time_zone": price_list.time_zone, "prices": prices}


def as_text(number: Decimal | None) -> str | None:
    """Never with an exponent."""
    return None if number is None else f"{number:f}"


def revision(price_list: PriceList) -> str:
    """It is ``none`` until something is set."""
    fields = document(price_list)
    return digest(fields) if fields != document(PriceList()) else "none"


def save(access: Access, wanted: PriceList, seen: str, *, confirm: bool, dry_run: bool = False) -> list[Problem]:
    """Replaces the prices whose `revision` is `seen`, and returns the harmful effects. Raises RequestRefused."""
    cluster = wanted.cluster
    access.require(Role.ADMIN, cluster)
    with transaction.atomic():
        Cluster.objects.select_for_update(no_key=True).get(pk=cluster.pk)
        stored = PriceList.of(cluster)
        # A repeated request finds its own prices, which is no conflict.
        if revision(stored) == revision(wanted):
            return []
        if revision(stored) != seen:
            raise RequestRefused.because(409, "stale", "Someone else has changed the prices since you read them.")
        harms = _harms(stored, wanted)
        if harms and not (confirm or dry_run):
            raise RequestRefused(409, harms, harms=harms)
        if not dry_run:
            wanted.pk = stored.pk
            wanted.save()
            before, after = keyed_document(stored), keyed_document(wanted)
            access.actor.record("prices.update", cluster=cluster.name, object="prices", before=before, after=after)
    return harms


def keyed_document(price_list: PriceList) -> dict[str, Any]:
    """Each price has a key, so that a diff shows only those that changed."""
    fields = document(price_list)
    keyed = {
        " ".join(filter(None, (price.pop("resource"), price.pop("model"), "since", price.pop("since")))): price
        for price in fields["prices"]
    }
    return fields | {"prices": keyed}


def _harms(stored: PriceList, wanted: PriceList) -> list[Problem]:
    """Finance may already have booked the statement of a month that has ended, if anything in it had a price."""
    this_month = month_of(current_minute(), stored.zone)
    first_priced = min((price.since for price in stored.prices), default=this_month)
    if stored.currency != wanted.currency:
        first, advice = first_priced, "Their amounts are not converted to the new currency."
    elif stored.time_zone != wanted.time_zone:
        first, advice = first_priced, "To see one statement in another time zone, choose the zone on the statement."
    else:
        changed = (price.since for price in set(stored.prices) ^ set(wanted.prices))
        first = max(min(changed, default=this_month), first_priced)
        advice = "To leave them as they are, keep the old prices and add new ones from this month or later."
    if first >= this_month:
        return []
    message = f"This changes the statements of months that have ended, from {first:%B %Y} on. {advice}"
    return [Problem("changes_past_statements", "prices", "", message)]
