"""The verdicts on pending pods. A group is judged again only when its pods, or the figures they are held to, change."""

from collections.abc import Collection, Sequence

from koordui.cluster.models import Cluster
from koordui.core.digests import digest
from koordui.core.pods import Pod
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine.admission import PodAdmission, charge_for, check_charge, lineage_statuses
from quotas.engine.demand import DemandKey, demand_key, request_of
from quotas.engine.status import SchedulerState
from quotas.engine.workloads import Workload, group_pods
from quotas.models import PendingWorkload, PodSetAdmission
from quotas.snapshot import Snapshot, decorators, pods_of

_KEY = ("cluster_id", "namespace", "quota_label", "name")
_COLUMNS = (
    *("quota", "pod_count", "since", "admitted", "within_budget", "limits_digest"),
    *("scheduler_message", "admission", "budget", "pod_sets"),
)


def update(cluster: Cluster, snapshot: Snapshot, dirty: Collection[DemandKey]) -> None:
    rows = PendingWorkload.objects.filter(cluster=cluster)
    stored = list(rows.values_list("pk", "namespace", "quota_label", "name", "limits_digest"))
    bases = {group: _basis(snapshot, group) for group in {(row[1], row[2]) for row in stored}}
    stale = {(namespace, label) for _, namespace, label, _, basis in stored if basis != bases[namespace, label]}
    stale.update(dirty)
    fresh = {}
    for workload in group_pods(pods_of(cluster, stale, "pending")):
        group = demand_key(workload.pods[0])
        if group not in bases:
            bases[group] = _basis(snapshot, group)
        fresh[(*group, workload.name)] = _row(snapshot, workload, bases[group])
    upsert(PendingWorkload, _KEY, _COLUMNS, [(cluster.pk, *key, *row) for key, row in fresh.items()])
    for batch in batches(row[0] for row in stored if row[1:3] in stale and row[1:4] not in fresh):
        rows.filter(pk__in=batch).delete()


def _basis(snapshot: Snapshot, group: DemandKey) -> str:
    parts = [_limits(snapshot.state, group)]
    if decorated := snapshot.decorated:
        parts += [_limits(decorated, each) for each in snapshot.decorated_groups.get(group, [group])]
    return digest(parts)


def _limits(state: SchedulerState, group: DemandKey) -> object:
    """Everything in a state that a verdict on a pod of the group depends on."""
    placement = state.tree.place(group)
    if (name := placement.quota) is None:
        return placement
    own = state.statuses[name]
    tested = [
        (each.quota.name, state.limit(each), each.quota.caps, each.used)
        for each in map(state.statuses.__getitem__, state.tree.lineage(name))
        if each is own or each.quota.caps or state.setup.enable_check_parent_quota
    ]
    detached = name in state.tree.detached
    return placement, sorted(state.counted(name)), own.quota.min, own.non_preemptible_used, detached, tested


def _judge(state: SchedulerState, pods: Sequence[Pod]) -> PodAdmission:
    ask = charge_for(state, pods)
    return check_charge(state, ask, lineage_statuses(state, ask))


def _row(snapshot: Snapshot, workload: Workload, basis: str) -> tuple[object, ...]:
    state, decorated, pods = snapshot.state, snapshot.decorated, workload.pods
    twins = [decorators().pod(pod) for pod in pods] if decorated else pods
    admission, budget = _judge(state, pods), decorated and _judge(decorated, twins)
    verdicts: dict[str, PodSetAdmission] = {}
    for pod, twin in zip(pods, twins, strict=True):
        shape = to_json([(request_of(each, state.setup), each.preemptible, demand_key(each)) for each in (pod, twin)])
        if shape not in verdicts:
            verdicts[shape] = PodSetAdmission(
                [], _judge(state, [pod]), _judge(decorated, [twin]) if decorated else None
            )
        verdicts[shape].pods.append(pod.name)
    since = min(filter(None, (pod.created for pod in pods)), default=None)
    message = next(filter(None, (pod.unscheduled for pod in pods)), "")
    return (
        *(admission.quota or "", len(pods), since, admission.admitted, budget and budget.admitted, basis),
        *map(to_json, (message, admission, budget, list(verdicts.values()))),
    )
