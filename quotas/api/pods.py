"""Pods, those that wait, and those that do not exist yet."""

from datetime import UTC, datetime
from typing import Any

from django.db.models import Value
from django.db.models.functions import StrIndex, Substr
from django_filters.rest_framework import DjangoFilterBackend
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.cluster.models import Pod
from koordui.core.resources import spell_list
from koordui.web.rest import StableOrdering
from quotas import redact
from quotas.api import serializers
from quotas.api.reads import ReadView
from quotas.engine import answers
from quotas.engine.demand import is_pending
from quotas.engine.workloads import pod_of, workload_name
from quotas.filters import PodFilter, WaitingFilter
from quotas.models import Waiting
from quotas.reading import reasons
from quotas.reading.pods import Placed, placed
from quotas.scope import QuotaScope


class PodList(ReadView):
    queryset = Pod.objects.none()
    filterset_class = PodFilter
    filter_backends = [DjangoFilterBackend, StableOrdering]
    ordering_fields = ["name", "namespace", "node"]
    ordering = ["key"]

    @extend_schema(responses=serializers.PodSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The pods of the quotas that you may see."""
        rows = self.scope.pods().alias(name=Substr("key", StrIndex("key", Value("/")) + 1))
        page = placed(self.scope, self.page_of(rows.values_list("pk", flat=True)))
        return self.get_paginated_response([self._pod(each) for each in page])

    def _pod(self, each: Placed) -> dict[str, Any]:
        pod = each.pod
        return {
            "namespace": pod.namespace,
            "name": pod.name,
            "node": pod.node,
            "phase": pod.phase,
            "pending": is_pending(pod),
            "preemptible": pod.preemptible,
            "workload": workload_name(pod),
            "request": spell_list(each.request),
            "quota": each.quota or None,
            **(answers.verdict(each.admission, each.budget) if each.admission else {"admitted": None, "reason": ""}),
            "scheduler_message": self.scope.outside_text(pod.unscheduled),
        }


def _group(scope: QuotaScope, row: Waiting) -> dict[str, Any]:
    return {
        "id": row.pk,
        "namespace": row.namespace,
        "name": row.name,
        "count": row.pods,
        "since": datetime.fromtimestamp(row.since, UTC) if row.since else None,
        **answers.verdict(redact.admission(scope, row.admission), redact.budget(scope, row.budget)),
        "scheduler_message": scope.outside_text(row.scheduler_message),
    }


class PendingList(ReadView):
    queryset = Waiting.objects.none()
    filterset_class = WaitingFilter
    search_fields = ["namespace", "name", "quota"]
    ordering_fields = ["namespace", "name", "quota", "since"]
    ordering = ["namespace", "name", "label"]

    @extend_schema(responses=serializers.PendingGroupSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Pending pods by gang or owner, each group judged as a whole."""
        page = self.page_of(self.scope.waiting().defer("verdicts"))
        return self.get_paginated_response([_group(self.scope, row) for row in page])


class PendingDetail(ReadView):
    @extend_schema(responses=serializers.PendingExplanationSerializer)
    def get(self, request: Request, id: int) -> Response:
        """Why a group waits: the limits that bind, and the smallest change that would admit it."""
        row, answer = reasons.for_waiting(self.scope, id)
        pods = sorted(name for verdict in row.verdicts for name in verdict.pods)
        return Response(_group(self.scope, row) | answers.explained(answer.explanation, answer.budget) | {"pods": pods})


class Admission(ReadView):
    def writes_nothing(self, request: Request) -> bool:
        return True

    @extend_schema(request=serializers.AdmissionQuestionSerializer, responses=serializers.ExplanationSerializer)
    def post(self, request: Request) -> Response:
        """Whether quota would admit a workload that does not exist yet. This writes nothing."""
        question = serializers.AdmissionQuestionSerializer(data=request.data)
        question.is_valid(raise_exception=True)
        pod, replicas = pod_of(question.validated_data["pod"])
        answer = reasons.for_new(self.scope, pod, question.validated_data.get("replicas", replicas))
        return Response(answers.explained(answer.explanation, answer.budget))
