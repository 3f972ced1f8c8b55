"""The REST endpoint for the record of evictions."""

from typing import Any

from drf_spectacular.utils import extend_schema
from msgspec.structs import asdict
from rest_framework import serializers
from rest_framework.fields import BooleanField, CharField, ChoiceField, DateTimeField, DictField, IntegerField
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.core.quantity import UNIT
from koordui.core.resources import format_resources
from quotas.api.views import ScopedView
from quotas.engine.evictions import CAUSES
from quotas.evictions.models import Eviction
from quotas.evictions.reading import NEWEST_FIRST, EvictionDetails, EvictionFilter, eviction_details


class EvictionSerializer(serializers.Serializer[Any]):
    id = IntegerField()
    time = DateTimeField()
    namespace = CharField()
    name = CharField()
    uid = CharField()
    workload = CharField(help_text="Gang/name, the owner's Kind/name, or Pod/name.")
    node = CharField(allow_blank=True, help_text="Empty if the pod was still pending.")
    priority = IntegerField(allow_null=True)
    held = DictField(child=CharField(), help_text="The pod's request. It is empty if the pod had no node.")
    gpus = DictField(
        child=serializers.FloatField(), help_text="The cards that it held, by GPU model. An unknown model is empty."
    )
    quota = CharField(allow_null=True)
    quota_exists = BooleanField(
        help_text="False if that quota is gone, even if another has its name now, or if you have no role on it now."
    )
    cause = ChoiceField(list(CAUSES), help_text="`probable_revocation` is inferred. The others are known.")
    explanation = CharField()
    overuse = DictField(
        child=CharField(),
        allow_null=True,
        help_text="How far the quota was over its runtime, in the resources that the pod held. It is null unless the "
        "pod was evicted through the Eviction API while koordui was watching.",
    )
    for_pod = CharField(allow_null=True, help_text="The preemptor, if the scheduler named it and you may see it.")
    for_quota = CharField(
        allow_null=True, help_text="The preemptor's quota, or the quota that a reclaim was for, if you may see it."
    )
    change = IntegerField(allow_null=True, help_text="A reclaim's change. It needs a role on the whole cluster.")
    condition = CharField(
        allow_blank=True,
        help_text="The reason and message of the pod's DisruptionTarget condition. They need a role on the whole "
        "cluster.",
    )
    generated = BooleanField(help_text="The demo made it up.")


def _eviction_json(details: EvictionDetails) -> dict[str, Any]:
    return asdict(details) | {
        "held": format_resources(details.held),
        "gpus": {model: cards / UNIT for model, cards in details.gpus.items()},
        "overuse": None if details.overuse is None else format_resources(details.overuse),
    }


class EvictionListView(ScopedView):
    queryset = Eviction.objects.none()
    filterset_class = EvictionFilter
    ordering_fields = ["time"]
    ordering = NEWEST_FIRST

    @extend_schema(responses=EvictionSerializer(many=True))
    def get(self, request: Request) -> Response:
        """List the pods that were evicted from the quotas that you may see, newest first, each with its cause."""
        page = eviction_details(self.scope, self.page_of(self.scope.evictions().values_list("pk", flat=True)))
        return self.get_paginated_response(list(map(_eviction_json, page)))
