"""Checks the prices that the page posts. REST checks its body with the same forms."""

import re
from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from django import forms
from msgspec.structs import replace

from koordui.audit.actors import MAX_REASON
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid, Problem
from koordui.core.selectors import is_label_value, is_qualified_name
from koordui.usage.models import Price, PriceList
from koordui.usage.resources import by_importance, current_name
from koordui.web.forms import TimeZoneField, form_problems
from noderesources.engine.cards import CARDS

MAX_PRICES = 150
"""The page posts up to six fields for each, and Django accepts 1,000."""
_HIGHEST, _MOST_PLACES = 10**9, 9
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_PLAIN_RESOURCES = re.compile(rf"cpu|memory|ephemeral-storage|hugepages-.+|{CARDS}")


class PriceField(forms.CharField):
    """`forms.DecimalField` would read ``1_5`` as 15, and say only "Enter a number" of ``1,50``."""

    def clean(self, value: Any) -> Decimal | None:
        if not (text := super().clean(value)):
            return None
        if not _NUMBER.fullmatch(text):
            raise _invalid(f"“{text}” is not a price. Write digits and a decimal point, such as 1.50.")
        if (price := Decimal(text)).is_signed():
            raise _invalid("A price cannot be negative. For free usage, write 0.")
        if price >= _HIGHEST:
            raise _invalid(f"A price must be less than {_HIGHEST:,}.")
        if price != round(price, _MOST_PLACES):
            raise _invalid(f"A price can have at most {_MOST_PLACES} decimal places.")
        return Decimal(f"{price:f}")


class PriceForm(forms.Form):
    resource = forms.CharField(max_length=317, error_messages={"required": "Name the resource, such as cpu or gpu."})
    model = forms.CharField(max_length=63, required=False, label="GPU model")
    since = forms.DateField(
        label="From",
        input_formats=["%Y-%m-%d"],
        widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"),
        error_messages=dict.fromkeys(("required", "invalid"), "Give the price's first day, such as 2027-01-31."),
    )
    price = PriceField(max_length=40, error_messages={"required": "Give a price. For free usage, write 0."})
    borrowed_price = PriceField(max_length=40, required=False)

    def clean_resource(self) -> str:
        resource: str = self.cleaned_data["resource"]
        if (current := current_name(resource)) == CARDS != resource:
            raise _invalid(f"Cards are priced once, whatever name a pod asks with. Write {CARDS}, and not {resource}.")
        if current != resource:
            raise _invalid(f"{resource} is counted under its current name. Write {current}.")
        if not is_qualified_name(resource) or not ("/" in resource or _PLAIN_RESOURCES.fullmatch(resource)):
            raise _invalid(
                f"No pod can request “{resource}”. Write cpu, memory, {CARDS}, "
                "or another resource's exact name, such as kubernetes.io/batch-cpu."
            )
        return resource

    def clean_model(self) -> str:
        model: str = self.cleaned_data["model"]
        if model and self.cleaned_data.get("resource", CARDS) != CARDS:
            raise _invalid(f"Only the resource {CARDS} has models.")
        if not is_label_value(model):
            raise _invalid(f"“{model}” cannot be a GPU model. Write it as the nodes' label has it, such as H100.")
        return model

    def clean_since(self) -> date:
        since: date = self.cleaned_data["since"]
        if not 2000 <= since.year < 2100:
            raise _invalid("The year must be from 2000 to 2099.")
        return since


class PriceListForm(forms.Form):
    currency = forms.CharField(max_length=40, required=False, help_text="A code such as EUR or USD.")
    time_zone = TimeZoneField(help_text="Prices change at midnight here, and a statement's month begins here.")

    def clean_currency(self) -> str:
        currency: str = self.cleaned_data["currency"]
        if not re.fullmatch("([A-Za-z]{3})?", currency):
            raise _invalid(f"“{currency}” is not a currency code. Write three letters, such as EUR or USD.")
        return currency.upper()


class PricePageForm(PriceListForm):
    revision = forms.CharField(required=False, widget=forms.HiddenInput)
    """Of the prices that the page opened with."""
    reason = forms.CharField(required=False, max_length=MAX_REASON, help_text="It is recorded in the history.")
    confirm = forms.BooleanField(required=False, label="Change the statements of past months")


class PriceRowForm(PriceForm):
    remove = forms.BooleanField(required=False)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.empty_permitted = True
        for name in self.fields:
            self.fields[name].widget.attrs["aria-label"] = self[name].label
        for name, size in ("resource", 28), ("model", 14), ("price", 10), ("borrowed_price", 10):
            self.fields[name].widget.attrs["size"] = size
        self.fields["resource"].widget.attrs["list"] = "resources"
        self.fields["model"].widget.attrs["list"] = "models"
        self.fields["borrowed_price"].widget.attrs["placeholder"] = "The same"

    def has_changed(self) -> bool:
        """False for a row that is ticked for removal, or has nothing but a day. Django does not validate such a row."""
        return not self["remove"].value() and any(
            self[name].value() for name in PriceForm.base_fields.keys() - {"since"}
        )


PriceRows = forms.formset_factory(PriceRowForm, extra=3, max_num=MAX_PRICES + 3, absolute_max=MAX_PRICES + 3)


def price_list_from(cluster: Cluster, settings: PriceListForm, rows: Mapping[int, PriceForm]) -> PriceList:
    """Takes the rows by their position. Raises Invalid, and adds each error to its form as well."""
    if len(rows) > MAX_PRICES:
        raise Invalid(
            [Problem("invalid", "", "prices", f"A cluster can have at most {MAX_PRICES} prices. Remove old ones.")]
        )
    prices: dict[tuple[str, str, date], Price] = {}
    for row in filter(forms.Form.is_valid, rows.values()):
        price = Price(**{name: row.cleaned_data[name] for name in PriceForm.base_fields})
        if prices.setdefault((price.resource, price.model, price.since), price) is not price:
            name = f"{price.resource} {price.model}".rstrip()
            row.add_error("since", _invalid(f"{name} already has a price from {price.since}."))
    if settings.is_valid() and rows and not settings.cleaned_data["currency"]:
        settings.add_error("currency", _invalid("Prices need a currency, such as EUR or USD."))
    problems = form_problems(settings)
    for index, row in rows.items():
        problems += [replace(problem, field=f"prices.{index}.{problem.field}") for problem in form_problems(row)]
    if problems:
        raise Invalid(problems)
    currency, zone = settings.cleaned_data["currency"], str(settings.cleaned_data["time_zone"])
    return PriceList(cluster=cluster, currency=currency, time_zone=zone, prices=_sorted(prices.values()))


def _sorted(prices: Iterable[Price]) -> list[Price]:
    prices = list(prices)
    rank = {name: index for index, name in enumerate(by_importance({price.resource for price in prices}))}
    return sorted(prices, key=lambda price: (rank[price.resource], price.model, price.since))


def _invalid(message: str) -> forms.ValidationError:
    return forms.ValidationError(message, "invalid")
