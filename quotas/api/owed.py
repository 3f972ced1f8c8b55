"""The REST endpoints for who is owed what."""

from typing import Any, get_args

from drf_spectacular.utils import extend_schema
from rest_framework.fields import (
    BooleanField,
    CharField,
    ChoiceField,
    DateTimeField,
    DictField,
    IntegerField,
    ListField,
)
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import Serializer

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import format_quantity
from quotas.api.views import ScopedView
from quotas.engine.serialization import Json, holder_json, owed_json
from quotas.engine.start.claims import Outlook
from quotas.owed import HeldShare, OwedDetails

_RESOURCE = "`gpu` stands for all the resource names of GPUs, and is counted in cards."


class HolderSerializer(Serializer[Any]):
    quota = CharField(allow_null=True, help_text="It is null for pods outside any quota.")
    resource = CharField(help_text=_RESOURCE)
    excess = CharField(help_text="How much it holds beyond its share.")
    outlook = ChoiceField(get_args(Outlook), help_text="`revoked` if the scheduler takes it back, or else why not.")
    message = CharField(help_text="The outlook as a sentence.")


class OwedSerializer(Serializer[Any]):
    quota = CharField()
    amounts = DictField(child=CharField(), help_text=f"What it is owed. {_RESOURCE}")
    used = DictField(child=CharField(), help_text="What it holds of those resources.")
    min = DictField(child=CharField())
    pods = IntegerField(help_text="How many waiting pods the amounts are for.")
    workloads = ListField(child=CharField(), help_text="The `namespace/name` of the workloads of those pods.")
    since = DateTimeField(help_text="When koordui first saw this wait.")
    holders = HolderSerializer(many=True)
    holders_withheld = BooleanField(help_text="Whether there are holders that you may not see.")
    comes_back = BooleanField(help_text="Whether the scheduler takes it all back by itself.")


class CreditorSerializer(Serializer[Any]):
    quota = CharField()
    amount = CharField(help_text="All that it is owed of this resource, by any holder.")
    since = DateTimeField()


class HeldShareSerializer(HolderSerializer):
    owed_to = CreditorSerializer(many=True)
    owed_withheld = BooleanField(help_text="Whether it is also owed to quotas that you may not see.")


class QuotaOwedSerializer(Serializer[Any]):
    owed = OwedSerializer(allow_null=True, help_text="It is null if the quota is owed nothing.")
    holds = HeldShareSerializer(many=True, help_text="What the quota holds that others are owed.")


def _owed(details: OwedDetails, config: KoordinatorConfig) -> Json:
    names = "since", "holders_withheld", "comes_back"
    return owed_json(details.owed, config) | {name: getattr(details, name) for name in names}


def _held(share: HeldShare, config: KoordinatorConfig) -> Json:
    owed_to = [
        {"quota": one.quota, "amount": format_quantity(one.amount, share.holder.resource), "since": one.since}
        for one in share.owed_to
    ]
    return holder_json(share.holder, config) | {"owed_to": owed_to, "owed_withheld": share.owed_withheld}


class OwedListView(ScopedView):
    filter_backends = []

    @extend_schema(responses=OwedSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the quotas that wait for a part of their min which others hold. The longest wait comes first."""
        page = self.paginate_queryset(self.scope.all_owed()) or ()
        return self.get_paginated_response([_owed(details, self.cluster.config) for details in page])


class QuotaOwedView(ScopedView):
    @extend_schema(responses=QuotaOwedSerializer)
    def get(self, request: Request, name: str) -> Response:
        """Get what a quota is owed, and what it holds that other quotas are owed."""
        quota, config = self.scope.quota(name), self.cluster.config
        details, holds = self.scope.owed(quota.name), self.scope.held_shares(quota)
        return Response({"owed": details and _owed(details, config), "holds": [_held(one, config) for one in holds]})
