"""The REST endpoint that answers a what-if."""

from typing import Any, get_args

import msgspec
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import (
    BooleanField,
    CharField,
    ChoiceField,
    DictField,
    IntegerField,
    ListField,
    Serializer,
)

from koordui.web.rest import StrictSerializer
from koordui.web.schema import ProblemSerializer
from quotas.api.views import ScopedView
from quotas.changes.operations import read_edits
from quotas.engine.start.settling import EvictedBy
from quotas.engine.what_if import MAX_ADDED, Scenario
from quotas.engine.what_if_pods import FATES
from quotas.engine.what_if_serialization import what_if_json
from quotas.forms.what_if import question_with
from quotas.what_if import answer


class ScenarioSerializer(StrictSerializer):
    """The first five fields need a role on the whole cluster."""

    drain = ListField(child=CharField(), default=list, help_text="The names of the nodes to cordon and empty.")
    selector = CharField(default="", allow_blank=True, help_text="Also drain the nodes that match, such as `pool=gpu`.")
    delete = BooleanField(default=False, help_text="Delete the drained nodes, which takes them out of the total.")
    add = DictField(
        child=IntegerField(min_value=1, max_value=MAX_ADDED),
        default=dict,
        help_text="By the name of a node, how many nodes like it to add.",
    )
    fewest_like = CharField(
        default="", allow_blank=True, help_text="Also add the fewest nodes like this one that start what waits."
    )
    workloads = ListField(
        child=DictField(),
        default=list,
        help_text="The manifests of new workloads, and their PodGroups and PriorityClasses.",
    )
    operations = ListField(child=DictField(), default=list, help_text="Edits of quotas, as `changes/` takes them.")


class AffectedPodsSerializer(Serializer[Any]):
    fate = ChoiceField(FATES)
    workload = CharField(help_text="`namespace/Kind/name`.")
    quota = CharField(allow_blank=True)
    count = IntegerField()
    pods = ListField(child=CharField(), help_text="Empty for a workload that the scenario adds.")
    evicted_by = ChoiceField(get_args(EvictedBy), allow_null=True)
    nodes = ListField(child=CharField(), help_text="Where they would run. The scheduler may choose others like these.")
    cause = CharField(allow_blank=True, help_text="The code of a blocker, or `no_controller`.")
    reason = CharField(allow_blank=True)


class UnfitMinSerializer(Serializer[Any]):
    quota = CharField()
    resource = CharField()
    min = CharField()
    before = CharField(help_text="How much of its min fits now.")
    after = CharField(help_text="How much fits in the scenario.")


class RuntimeChangeSerializer(Serializer[Any]):
    quota = CharField()
    resource = CharField()
    before = CharField()
    after = CharField()


class NodesNeededSerializer(Serializer[Any]):
    like = CharField()
    count = IntegerField()
    pods = IntegerField(help_text="How many more pods run with these nodes.")
    unhelped = AffectedPodsSerializer(many=True, help_text=f"The pods that wait even with {MAX_ADDED:,} such nodes.")


class WhatIfSerializer(Serializer[Any]):
    stopped = DictField(child=IntegerField(), help_text="By quota, the running pods that lose their place for good.")
    moved = DictField(child=IntegerField(), help_text="By quota, the pods that are evicted and start again.")
    started = DictField(child=IntegerField(), help_text="By quota, the pending and new pods that gain a place.")
    affected = AffectedPodsSerializer(many=True)
    unfit_mins = UnfitMinSerializer(many=True)
    unchecked = ListField(child=CharField(), help_text="What the answer depends on and koordui does not model.")
    runtimes = RuntimeChangeSerializer(many=True)
    drained = ListField(child=CharField())
    added = IntegerField(help_text="How many nodes the scenario adds, including those of `needed`.")
    needed = NodesNeededSerializer(allow_null=True)
    harms = ProblemSerializer(many=True)
    warnings = ProblemSerializer(many=True)


class WhatIfView(ScopedView):
    writes_nothing = True

    @extend_schema(request=ScenarioSerializer, responses=WhatIfSerializer)
    def post(self, request: Request) -> Response:
        """Find out whose pods would stop, move or start with other nodes, workloads and quotas. This writes nothing."""
        body = ScenarioSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        fields = dict(body.validated_data)
        edits, workloads = read_edits(fields.pop("operations")), fields.pop("workloads")
        manifests = msgspec.json.encode({"kind": "List", "items": workloads}).decode() if workloads else ""
        return Response(what_if_json(answer(self.scope, question_with(Scenario(**fields), edits, manifests))))
