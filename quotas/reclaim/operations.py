"""The operations of a reclaim. Each evicts one pod, and says on whose behalf."""

from collections.abc import Collection, Mapping
from typing import Any

from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.pods import Pod, request_of
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.resources import format_resources
from koordui.web.errors import RequestRefused
from noderesources.engine.scheduling.node_info import is_protected
from quotas import snapshot
from quotas.engine.reclaim.search import choose_victims
from quotas.engine.reclaim.trials import Goal, Trials, workload_id
from quotas.engine.status import SchedulerState

KIND = "pod"
IDENTITY = ("uid", "quota_label", "preemptible")
"""A pod is evicted only while these fields of its document are as they were in the preview."""


def to_document(pod: Pod) -> dict[str, Any]:
    return dict(zip(IDENTITY, (pod.uid, pod.quota_label, not is_protected(pod)), strict=True))


def is_running(pod: Pod) -> bool:
    return pod.deleted is None and not pod.finished


def goal_of(operation: Operation) -> Goal:
    document = operation.before or {}
    return Goal(document["for_quota"], document["for_workload"])


def gone_problem(key: str) -> Problem:
    message = f"{key} has ended, or has been changed or replaced, since it was chosen. Preview the reclaim again."
    return Problem("victim_changed", key, "", message, (WHOLE_CLUSTER,))


def trials_for(cluster: Cluster, goal: Goal) -> Trials:
    """Raises Invalid if the quota is owed nothing."""
    snapshot.require_known_starts(cluster)
    return Trials(snapshot.Snapshot(cluster).start_inputs, goal, snapshot.terminating_pods(cluster))


def chosen_operations(cluster: Cluster, goal: Goal, spared: Collection[str]) -> list[Operation]:
    """The evictions that koordui chooses. Raises Invalid, with the reason, if none help."""
    trials = trials_for(cluster, goal)
    return [_eviction(trials.inputs.quotas, goal, pod) for pod in choose_victims(trials, spared)]


def confirmed_operations(cluster: Cluster, goal: Goal, uids: Mapping[str, str]) -> list[Operation]:
    """The evictions of exactly these pods, by ``namespace/name``. Previewing them checks that they are justified."""
    pods = PODS.records(cluster, filter(str.isprintable, uids))
    if gone := [
        key for key, uid in uids.items() if key not in pods or pods[key].uid != uid or not is_running(pods[key])
    ]:
        raise RequestRefused(409, list(map(gone_problem, gone)))
    state = snapshot.Snapshot(cluster).state
    return [_eviction(state, goal, pods[key]) for key in sorted(uids)]


def _eviction(state: SchedulerState, goal: Goal, pod: Pod) -> Operation:
    if not pod.uid:
        message = "koordui has not read the pods again since it was upgraded. Try again shortly."
        raise RequestRefused.because(409, "not_synced", message)
    document = to_document(pod) | {
        "quota": state.tree.quota_of(pod) or "",
        # A gang's name can be any text, and PostgreSQL stores no NUL.
        "workload": workload_id(pod).replace("\0", ""),
        "node": pod.node,
        "request": format_resources(request_of(pod, state.config)),
        "for_quota": goal.quota,
        "for_workload": goal.workload,
    }
    return Operation(KIND, pod.key, document, None, exact=True, action="evict")
