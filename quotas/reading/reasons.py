"""The answers that need the engine itself: why pods wait, whether new ones would, and why a runtime is what it is."""

import time

from django.core.exceptions import PermissionDenied
from django.http import Http404
from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.problems import Invalid, Problem
from quotas import redact
from quotas.engine import revoking
from quotas.engine.admission import PodAdmission, admit_new
from quotas.engine.derivation import RuntimeShare, derive
from quotas.engine.explanations import Explanation, explain, explain_new
from quotas.engine.workloads import workload_name
from quotas.models import PendingWorkload
from quotas.scope import QuotaScope
from quotas.snapshot import Snapshot, decorators, pods_of, scheduler_state

MAX_REPLICAS = 1_000_000


class Answer(Struct, frozen=True):
    explanation: Explanation
    budget: PodAdmission | None
    """The verdict on the decorated objects; None without decorators."""


def for_new(scope: QuotaScope, pod: Pod, replicas: int) -> Answer:
    if replicas > MAX_REPLICAS:
        raise Invalid([Problem("invalid_workload", "", "replicas", f"At most {MAX_REPLICAS:,} pods can be judged.")])
    snapshot = Snapshot(scope.cluster)
    if not scope.sees(snapshot.state.tree.place((pod.namespace, pod.quota_label)).quota):
        raise PermissionDenied("It would land in no quota that you have a role on. Check its namespace and label.")
    budget = admit_new(snapshot.decorated, decorators().pod(pod), replicas) if snapshot.decorated else None
    return Answer(
        redact.explanation(scope, snapshot.state, explain_new(snapshot.state, pod, replicas)),
        redact.budget(scope, budget),
    )


def for_waiting(scope: QuotaScope, group_id: int) -> tuple[PendingWorkload, Answer]:
    if row := scope.pending_workloads().filter(pk=group_id).first():
        pending = pods_of(scope.cluster, [(row.namespace, row.quota_label)], "pending")
        pods = sorted((pod for pod in pending if workload_name(pod) == row.name), key=lambda pod: pod.name)
        # The row may be a moment behind the mirror.
        state = scheduler_state(scope.cluster)
        if pods and scope.sees((full := explain(state, pods)).admission.quota):
            return row, Answer(redact.explanation(scope, state, full), redact.budget(scope, row.budget))
    raise Http404("No such group of pods waits.")


def derivation(scope: QuotaScope, name: str) -> dict[str, list[RuntimeShare]]:
    """For a quota in the scope."""
    state = scheduler_state(scope.cluster)
    full = derive(state, name) if name in state.statuses else {}
    return {resource: redact.steps(scope, steps) for resource, steps in full.items()}


def victims(scope: QuotaScope, name: str) -> list[Pod]:
    """The pods of a quota that revoking would evict."""
    cluster, groups = (
        scope.cluster,
        list(scope.pod_request_sums().filter(quota=name).values_list("namespace", "quota_label")),
    )
    if not groups:
        return []
    return revoking.victims(scheduler_state(cluster), pods_of(cluster, groups, "assigned"), time.time()).get(name, [])
