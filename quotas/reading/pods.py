"""A page of pods, each with its quota and, if it waits, its verdicts."""

from collections.abc import Sequence

from msgspec import Struct

from koordui.cluster import models
from koordui.cluster.watches import PODS
from koordui.core.pods import Pod
from koordui.core.resources import Resources
from quotas import redact
from quotas.engine.admission import PodAdmission
from quotas.engine.demand import demand_key, is_pending, request_of
from quotas.engine.workloads import workload_name
from quotas.models import PendingWorkload, PodRequestSum
from quotas.scope import QuotaScope


class Placed(Struct):
    pod: Pod
    quota: str
    request: Resources
    waiting: PendingWorkload | None = None
    admission: PodAdmission | None = None
    budget: PodAdmission | None = None


def placed(scope: QuotaScope, ids: Sequence[int]) -> list[Placed]:
    """For rows of `QuotaScope.pods`. Paging ids, and not whole rows, lets the database sort within an index."""
    cluster = scope.cluster
    records = dict(models.Pod.objects.filter(pk__in=ids).values_list("pk", "record"))
    pods = [PODS.decode(records[pk]) for pk in ids if pk in records]
    groups = PodRequestSum.objects.filter(cluster=cluster, namespace__in={pod.namespace for pod in pods})
    quotas = {
        (namespace, label): quota for namespace, label, quota in groups.values_list("namespace", "quota_label", "quota")
    }
    page = [Placed(pod, quotas.get(demand_key(pod), ""), request_of(pod, cluster.setup)) for pod in pods]
    _add_verdicts(scope, [each for each in page if is_pending(each.pod)])
    return page


def _add_verdicts(scope: QuotaScope, pending: list[Placed]) -> None:
    by_name = {(each.pod.namespace, each.pod.name): each for each in pending}
    names = {workload_name(each.pod) for each in pending}
    for row in scope.pending_workloads().filter(namespace__in={namespace for namespace, _ in by_name}, name__in=names):
        for verdict in row.pod_sets:
            for each in filter(None, (by_name.get((row.namespace, name)) for name in verdict.pods)):
                each.waiting, each.admission = row, redact.admission(scope, verdict.admission)
                each.budget = redact.budget(scope, verdict.budget)
