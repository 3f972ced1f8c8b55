"""The REST endpoint that previews and makes a reclaim."""

from django.urls import reverse
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.accounts.models import Role
from koordui.changes.api_base import WriteView, change_write
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.changes.serializers import ChangeDetailSerializer
from koordui.web.errors import RequestRefused
from koordui.web.rest import StrictSerializer
from koordui.web.write_options import CommonWriteOptions, options_of
from quotas.engine.reclaim.search import MAX_VICTIMS
from quotas.engine.reclaim.trials import Goal
from quotas.reclaim.operations import chosen_operations, confirmed_operations
from quotas.scope import QuotaScope


class ReclaimOptions(CommonWriteOptions):
    propose = serializers.BooleanField(
        default=False, help_text="Store the reclaim as a proposal, for an editor of the whole cluster to approve."
    )


class ReclaimSerializer(StrictSerializer):
    workload = serializers.CharField(
        default="", allow_blank=True, help_text="Reclaim only for this waiting workload, as `namespace/Kind/name`."
    )
    spare = serializers.ListField(
        child=serializers.CharField(),
        default=list,
        max_length=1000,
        help_text="When koordui chooses the pods, it takes none from these workloads, each `namespace/Kind/name`.",
    )
    pods = serializers.DictField(
        child=serializers.CharField(),
        required=False,
        allow_empty=False,
        help_text="The UID of each pod to evict, by `namespace/name`. Copy it from `preview.pod.pods` of a dry run.",
    )


class QuotaReclaimView(WriteView):
    role = Role.VIEWER

    @change_write(ReclaimSerializer, {201: ChangeDetailSerializer}, ReclaimOptions)
    def post(self, request: Request, name: str) -> Response:
        """Evict borrowed pods, so that the pods that this quota is owed start. A dry run chooses the pods."""
        return self.make_change()

    def get_operations(self) -> list[Operation]:
        quota = QuotaScope(self.access, self.cluster).quota(self.kwargs["name"])
        body = ReclaimSerializer(data=self.request.data)
        body.is_valid(raise_exception=True)
        goal, pods = Goal(quota.name, body.validated_data["workload"]), body.validated_data.get("pods", {})
        if not pods and options_of(self.request)["dry_run"]:
            return chosen_operations(self.cluster, goal, body.validated_data["spare"])
        if not 0 < len(pods) <= MAX_VICTIMS:
            message = f"Name 1 to {MAX_VICTIMS} pods to evict. Make a dry run, and send its preview.pod.pods as pods."
            raise RequestRefused.because(400, "invalid", message, field="pods")
        return confirmed_operations(self.cluster, goal, pods)

    def get_success_response(self, change: Change | None) -> Response:
        assert change
        location = {"Location": reverse("api-change", args=[self.cluster.name, change.pk])}
        return Response(ChangeDetailSerializer(change, context={"access": self.access}).data, 201, headers=location)
