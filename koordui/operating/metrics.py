"""``/metrics``: read from the database at each scrape, so every web process returns the same values.

The text format is written directly: at 150,000 series, prometheus_client would take most of a scrape's time.
"""

import gzip
from collections import defaultdict
from functools import lru_cache

import msgspec
from django.db.models import Count, Min
from django.http import HttpResponse
from django.middleware.gzip import re_accepts_gzip
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.views import APIView

from koordui.accounts.access import Access, access_of
from koordui.changes.models import Change, Pin, Schedule
from koordui.changes.schedules.findings import failing
from koordui.cluster.models import Cluster, WorkItem
from koordui.core.quantity import UNIT
from koordui.core.resources import Resources
from koordui.notifications.models import Destination, Message
from koordui.web.rest import IgnoreAccept
from noderesources.engine.totals import AMOUNT_COLUMNS
from noderesources.models import Node, NodeWrite
from quotas.enforcement.findings import GateSummary
from quotas.engine.start.results import BLOCKER_CODES
from quotas.models import STATUS_JSON, QuotaSizes
from quotas.scope import QuotaScope

_AMOUNTS = "The unit is Kubernetes' own: cores for cpu, and bytes for memory."
FAMILIES = {
    "cluster_synced": "1 once koordui has read the whole cluster and computed its quotas and nodes.",
    "cluster_sync_age_seconds": "Seconds since koordui's copy of the cluster was last known to be current.",
    "cluster_figures_age_seconds": "Seconds since the computed quota and node values were last known to be current.",
    "cluster_unreadable_objects": "Objects that koordui cannot read, counted up to 20.",
    "cluster_clock_skew_seconds": "How far koordui's clock is ahead of the API server's. 0 within 30 s.",
    "redis_down": "1 while the cluster's watcher cannot reach Redis.",
    "cluster_control_mode": "1 in control mode, 0 in observe mode.",
    "cluster_frozen": "1 while an admin has frozen all changes.",
    "cluster_held": "1 while pins, loans and control mode wait for an admin.",
    "budgets_enforced": "1 while an admin has switched on enforced budgets.",
    "budget_policy_wrong": "1 if the policy that gates pods is missing or out of date, or exists with enforcement off.",
    "gated_pods": "Pods that have koordui's scheduling gate.",
    "gated_pods_stuck": "Gated pods that wait because of a fault, and not for room or budget.",
    "gated_pod_wait_seconds": "The age of the oldest pod that has koordui's scheduling gate.",
    "changes_total": "Changes that have ended, by outcome.",
    "changes_proposed": "Changes that await approval.",
    "change_wait_seconds": "The longest time that an unfinished change has gone without progress.",
    "queue_depth": "Pending work: changes to apply, changed objects to process, or objects for control mode to write.",
    "schedules_failing": "Schedules that koordui has stopped, or whose last window failed or was missed.",
    "loans_stuck": "Loans that have expired and cannot be undone.",
    "pins_stopped": "Pins that koordui no longer restores.",
    "destinations_failing": "Shared destinations of notifications, and the mail server, that keep failing.",
    "notifications_waiting": "Messages about the cluster that are in the outbox.",
    "node_writes_failing": "Objects that control mode cannot write.",
    "quota_info": "Always 1. Its labels place the quota in the tree.",
    "quota_min": f"The quota's min. {_AMOUNTS}",
    "quota_max": f"The quota's max. {_AMOUNTS}",
    "quota_request": f"What the quota's pods request, including pending ones. {_AMOUNTS}",
    "quota_used": f"What the quota's pods that have a node request. {_AMOUNTS}",
    "quota_runtime": f"What the quota may use now. {_AMOUNTS}",
    "quota_pending_pods": "Pods in the quota and its descendants that have no node.",
    "quota_gpus_held": "GPU cards that the pods of the quota and its descendants hold, under any resource name.",
    "quota_gpus_waiting": "GPU cards that the pending pods of the quota and its descendants ask for.",
    "quota_gpu_budget": "The quota's budget for a GPU model, in cards.",
    "quota_over_budget": "1 if the quota holds more than a budget allows. Only quotas with budgets have this series.",
    "gpus_held": "GPU cards that all the pods of the cluster hold.",
    "gpus_held_outside_quotas": "GPU cards of pods that are charged to a built-in quota, or to none.",
    "quota_owed": "The part of its min that the quota waits for while others hold it. The resource gpu is in cards.",
    "quota_owed_seconds": "How long the quota has been owed a part of its min.",
    "waiting_pods": "Pending pods that will not start unless something changes, by the main cause.",
    "node_allocatable": f"The node's allocatable. {_AMOUNTS}",
    "node_requested": f"What the node's pods request. {_AMOUNTS}",
    "node_used": f"The usage that the node's NodeMetric reports. {_AMOUNTS}",
    "node_degraded": "1 if the node's metrics are too old for mid and batch resources.",
    "node_agrees": "1 if the Node in the cluster has the resources that koordui computed.",
    "node_unhealthy_gpus": "GPUs that are reported as unhealthy. Only nodes with GPUs have this series.",
}
_ENDED = (Change.State.APPLIED, Change.State.DECLINED, *Change.UNSUCCESSFUL)

Series = defaultdict[str, list[tuple[str, float]]]
"""Labels and values, by family."""


class _QuotaAmounts(QuotaSizes, gc=False):
    request: Resources
    pending: int


_decode_amounts = msgspec.json.Decoder(_QuotaAmounts).decode


def _labels(**values: str) -> str:
    return ",".join([f'{name}="{_escaped(value)}"' for name, value in values.items()])


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


@lru_cache
def _resource_label(name: str) -> str:
    return "," + _labels(resource=name)


def _add_sync(series: Series, cluster: Cluster) -> None:
    here = _labels(cluster=cluster.name)
    series["cluster_synced"].append((here, int(cluster.synced)))
    if cluster.seen:
        series["cluster_sync_age_seconds"].append((here, (timezone.now() - cluster.seen).total_seconds()))


def _add_work(series: Series, cluster: Cluster) -> None:
    here, now = _labels(cluster=cluster.name), timezone.now()
    changes, writes = Change.objects.filter(cluster=cluster), NodeWrite.objects.filter(cluster=cluster)
    counts = defaultdict(int, changes.values_list("state").annotate(Count("pk")))
    oldest = changes.filter(state__in=Change.IN_PROGRESS).aggregate(time=Min("progressed"))["time"] or now
    values = {
        "cluster_control_mode": int(cluster.mode == Cluster.Mode.CONTROL),
        "cluster_frozen": int(cluster.frozen),
        "cluster_held": int(cluster.held),
        "cluster_figures_age_seconds": (now - (cluster.as_of or now)).total_seconds(),
        "cluster_unreadable_objects": len(cluster.unreadable),
        "cluster_clock_skew_seconds": cluster.clock_skew,
        "redis_down": int(cluster.redis_down),
        "changes_proposed": counts[Change.State.PROPOSED],
        "change_wait_seconds": (now - oldest).total_seconds(),
        "loans_stuck": changes.filter(loan=Change.Loan.STUCK).count(),
        "schedules_failing": failing(Schedule.objects.filter(cluster=cluster)).count(),
        "pins_stopped": Pin.objects.filter(cluster=cluster).exclude(stopped="").count(),
        "destinations_failing": Destination.objects.failing(cluster).count(),
        "notifications_waiting": Message.objects.filter(cluster=cluster).count(),
        "node_writes_failing": writes.filter(due__isnull=False).exclude(error="").count(),
    }
    for family, value in values.items():
        series[family].append((here, value))
    depths = {
        "apply": sum(counts[state] for state in Change.IN_PROGRESS),
        "compute": WorkItem.objects.filter(cluster=cluster).count(),
        "control": writes.filter(due__lte=now.timestamp()).count(),
    }
    series["queue_depth"] += [(f"{here},{_labels(queue=queue)}", depth) for queue, depth in depths.items()]
    series["changes_total"] += [(f"{here},{_labels(outcome=state)}", counts[state]) for state in _ENDED]


def _add_quotas(series: Series, scope: QuotaScope) -> None:
    for name, parent, is_parent, text in scope.quotas().values_list("name", "parent", "is_parent", STATUS_JSON):
        status = _decode_amounts(text)
        here, quota = _labels(cluster=scope.cluster.name, quota=name), status.quota
        place = _labels(parent=parent if scope.sees(parent) else "", is_parent=str(is_parent).lower())
        series["quota_info"].append((f"{here},{place}", 1))
        series["quota_pending_pods"].append((here, status.pending))
        for resource in {**quota.max, **quota.min, **status.request, **status.used}:
            labels = here + _resource_label(resource)
            series["quota_min"].append((labels, quota.min.get(resource, 0) / UNIT))
            series["quota_request"].append((labels, status.request.get(resource, 0) / UNIT))
            series["quota_used"].append((labels, status.used.get(resource, 0) / UNIT))
            # A limit that is absent is not zero.
            if resource in quota.max:
                series["quota_max"].append((labels, quota.max[resource] / UNIT))
            if resource in status.runtime:
                series["quota_runtime"].append((labels, status.runtime[resource] / UNIT))


def _add_gpu_account(series: Series, scope: QuotaScope) -> None:
    """A quota has series only for the models that it holds, waits for or has a budget for."""
    cluster = scope.cluster.name
    for name, account in scope.quotas().with_gpus().values_list("name", "gpus"):
        for row in account:
            if row.held or row.waiting or row.budget is not None:
                labels = _labels(cluster=cluster, quota=name, model=row.model)
                series["quota_gpus_held"].append((labels, row.held / UNIT))
                series["quota_gpus_waiting"].append((labels, row.waiting / UNIT))
                if row.budget is not None:
                    series["quota_gpu_budget"].append((labels, row.budget / UNIT))
    budgeted = scope.quotas().exclude(budgets=[]).values_list("name", "over_budget")
    series["quota_over_budget"] += [(_labels(cluster=cluster, quota=name), int(over)) for name, over in budgeted]
    if scope.whole and (totals := scope.gpu_totals()):
        outside = {row.model: row.held for row in totals.outside_quotas}
        for row in totals.total:
            labels = _labels(cluster=cluster, model=row.model)
            series["gpus_held"].append((labels, row.held / UNIT))
            series["gpus_held_outside_quotas"].append((labels, outside.get(row.model, 0) / UNIT))


def _add_owed(series: Series, scope: QuotaScope) -> None:
    for details in scope.all_owed():
        here = _labels(cluster=scope.cluster.name, quota=details.owed.quota)
        series["quota_owed_seconds"].append((here, (timezone.now() - details.since).total_seconds()))
        for resource, amount in details.owed.amounts.items():
            series["quota_owed"].append((here + _resource_label(resource), amount / UNIT))


def _add_waiting_pods(series: Series, scope: QuotaScope) -> None:
    counts = scope.pending_workloads().waiting_pods_by_cause()
    series["waiting_pods"] += [
        (_labels(cluster=scope.cluster.name, cause=code), counts.get(code, 0)) for code in BLOCKER_CODES
    ]


def _add_gates(series: Series, scope: QuotaScope) -> None:
    here, summary = _labels(cluster=scope.cluster.name), GateSummary.of(scope)
    series["gated_pods"].append((here, len(summary.pods)))
    series["gated_pod_wait_seconds"].append((here, summary.longest_wait))
    if scope.whole:
        status = summary.status
        wrong = status.state in (status.State.STARTING, status.State.UNMANAGED) or bool(status.policy_problem)
        series["budgets_enforced"].append((here, int(scope.cluster.enforce_budgets)))
        series["budget_policy_wrong"].append((here, int(wrong)))
        series["gated_pods_stuck"].append((here, summary.stuck))


def _add_nodes(series: Series, cluster: Cluster) -> None:
    rows = Node.objects.filter(cluster=cluster).values("name", "state", "agrees", "gpu_unhealthy", *AMOUNT_COLUMNS)
    nodes = {_labels(cluster=cluster.name, node=row["name"]): row for row in rows}
    for here, row in nodes.items():
        series["node_degraded"].append((here, int(row["state"] == Node.State.DEGRADED)))
        series["node_agrees"].append((here, int(row["agrees"])))
        if row["gpu_physical"] or row["gpu_unhealthy"]:
            series["node_unhealthy_gpus"].append((here, row["gpu_unhealthy"]))
    for name, column in AMOUNT_COLUMNS.items():
        if column.field != "physical":
            # A resource that the node neither offers nor is asked for has no series, nor has use without metrics.
            offered, resource = name.removesuffix("_requested"), _resource_label(column.resource)
            requested = f"{offered}_requested"
            series[f"node_{column.field}"] += [
                (here + resource, column.amount(row[name]) / UNIT)
                for here, row in nodes.items()
                if row[offered] or row.get(requested)
            ]


def exposition(access: Access) -> str:
    series: Series = defaultdict(list)
    for cluster in access.clusters():
        scope = QuotaScope(access, cluster)
        _add_sync(series, cluster)
        _add_quotas(series, scope)
        _add_gpu_account(series, scope)
        _add_owed(series, scope)
        _add_waiting_pods(series, scope)
        _add_gates(series, scope)
        if scope.whole:
            _add_work(series, cluster)
            _add_nodes(series, cluster)
    lines = []
    for family, summary in FAMILIES.items():
        name, kind = f"koordui_{family}", "counter" if family.endswith("_total") else "gauge"
        lines.append(f"# HELP {name} {summary}\n# TYPE {name} {kind}\n")
        lines += [f"{name}{{{labels}}} {value}\n" for labels, value in series[family]]
    return "".join(lines)


class MetricsView(APIView):
    content_negotiation_class = IgnoreAccept

    @extend_schema(responses={(200, "text/plain"): str})
    def get(self, request: Request) -> HttpResponse:
        """Prometheus metrics for everything that you may see."""
        text, headers = exposition(access_of(request)).encode(), {"Vary": "Accept-Encoding"}
        if re_accepts_gzip.search(request.headers.get("Accept-Encoding", "")):
            # The level that Django uses takes nearly three times as long, and saves only a seventh of the size.
            text, headers["Content-Encoding"] = gzip.compress(text, compresslevel=1), "gzip"
        return HttpResponse(text, "text/plain; version=0.0.4; charset=utf-8", headers=headers)
