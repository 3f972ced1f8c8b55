"""The query parameters of right-sizing, for pages and REST, and the form that saves a proposal."""

from operator import attrgetter
from typing import get_args

from django import forms
from django.http import QueryDict

from koordui.accounts.access import Access
from koordui.accounts.base_views import ClusterRequest
from koordui.cluster.models import Cluster
from koordui.core.quantity import format_quantity
from koordui.core.resources import parse_resources
from koordui.usage.demand.proposals import Family, Proposal
from koordui.usage.demand.ranking import Ranking, ranking
from koordui.usage.demand.records import PERIODS
from koordui.usage.resources import current_name
from noderesources.engine.cards import CARDS
from quotas.engine import gpu_field
from quotas.engine.right_sizing import Keep
from quotas.forms.editors import Fields, RebalanceForm
from quotas.scope import QuotaScope

_COLUMNS = ("quota", "min", "typical", "busy", "peak", "idle", "unlent", "held_back_hours")
_ORDERINGS = [sign + column for column in _COLUMNS for sign in ("", "-")]


class PeriodForm(forms.Form):
    resource = forms.CharField(
        required=False, help_text="`gpu` is cards under every name. The default is the first that the quotas limit."
    )
    days = forms.ChoiceField(
        choices=[(str(days), days) for days in PERIODS],
        required=False,
        help_text=f"The period. The default is {PERIODS[0]}.",
        error_messages={"invalid_choice": f"The period must be {' or '.join(map(str, PERIODS))} days."},
    )

    def clean_resource(self) -> str:
        return current_name(self.cleaned_data["resource"])

    def clean_days(self) -> int:
        return int(self.cleaned_data["days"] or PERIODS[0])


class ProposalForm(PeriodForm):
    keep = forms.ChoiceField(
        choices=[(keep, keep) for keep in get_args(Keep)],
        required=False,
        help_text="The demand for which a giver keeps enough min. The default is `peak`.",
        error_messages={"invalid_choice": "A giver can keep its peak or its busy demand."},
    )

    def proposal(self, access: Access, cluster: Cluster, parent: str) -> Proposal:
        query = self.cleaned_data
        return Family(QuotaScope(access, cluster), parent, query["resource"], query["days"]).proposal(
            query["keep"] or "peak"
        )


class RankingForm(PeriodForm):
    search = forms.CharField(required=False, help_text="Part of the quota's name.")
    ordering = forms.ChoiceField(
        choices=[(ordering, ordering) for ordering in _ORDERINGS], required=False, help_text="The default is `-idle`."
    )

    def ranking(self, access: Access, cluster: Cluster) -> Ranking:
        """Quotas whose demand is unknown come last."""
        query = self.cleaned_data
        found, ordering = ranking(access, cluster, query["resource"], query["days"]), query["ordering"] or "-idle"
        figure, search = attrgetter(ordering.removeprefix("-")), query["search"].lower()
        rows = sorted((row for row in found.rows if search in row.quota), key=attrgetter("quota"))
        known = sorted((row for row in rows if figure(row) is not None), key=figure, reverse=ordering.startswith("-"))
        found.rows = known + [row for row in rows if figure(row) is None]
        return found


class ProposedRebalanceForm(RebalanceForm):
    """Opens with the quotas of a proposal, and their new mins filled in. A form that is posted needs no proposal."""

    def __init__(self, request: ClusterRequest, parent: str, proposal: Proposal | None) -> None:
        self.parent, self.proposal = parent, proposal
        names = [operation["name"] for operation in proposal.operations] if proposal else []
        super().__init__(request, filter(None, [parent, *names]))

    def opening_data(self) -> QueryDict:
        data = QueryDict(mutable=True)
        if proposal := self.proposal:
            data["reason"] = f"Right-size {proposal.resource} from {proposal.days} days of demand"
            for operation in proposal.operations:
                name, mins = operation["name"], operation["fields"]["min"]
                if proposal.resource == CARDS:
                    cards = gpu_field.cards_in(parse_resources(mins), "min")
                    data[f"{name} {gpu_field.FIELD}.min"] = gpu_field.format_cards(cards)
                else:
                    data[f"{name} min.{proposal.resource}"] = mins[proposal.resource]
        return data

    def patches(self) -> dict[str, Fields]:
        """A min in cards goes only under the keys that the siblings' mins have. More would not be as back-tested."""
        patches, offer = super().patches(), self.scope.gpu_offer
        mins = (parse_resources(spec.min) for name, spec in self.opening_specs.items() if name != self.parent)
        keys = offer.measurable(key for amounts in mins for key, amount in amounts.items() if amount)
        for name, patch in patches.items():
            typed = patch.get(gpu_field.FIELD, {})
            if keys and typed.keys() == {"min"} and typed["min"] and not self._completes_gpus(name):
                cards = gpu_field.read_cards(name, patch.pop(gpu_field.FIELD))["min"] or 0
                written = {key: format_quantity(offer.amount(key, "min", cards), key) for key in keys}
                patch["min"] = written | patch.get("min", {})
        return patches
