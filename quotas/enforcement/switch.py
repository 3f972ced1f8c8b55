"""Previews and makes a cluster's switch of enforced budgets. The worker does the rest."""

import time
from heapq import nsmallest

from django.utils import timezone
from msgspec import Struct, structs

from koordui.changes.submit import WAIT_SECONDS
from koordui.cluster.models import Cluster
from koordui.cluster.thread_limits import request_thread_limit
from koordui.cluster.watches import PODS
from koordui.cluster.workqueue import enqueue
from koordui.core.problems import Problem, ValidationResult
from koordui.core.resources import format_fields
from koordui.core.wording import counted, listed
from quotas.enforcement.gates import gated_pods
from quotas.enforcement.models import EnforcementStatus
from quotas.enforcement.tasks import request_pass
from quotas.engine.enforcement import POLICY_NAME, budgeted_keys, enforced_caps
from quotas.engine.start.releases import preview_enforcement
from quotas.snapshot import Snapshot, pending_pods
from quotas.watches import QUOTA_RESULTS, QUOTAS

FIELD = "enforce_budgets"
MAX_ROWS = 50


class BudgetRow(Struct):
    quota: str
    resource: str
    budget: int
    used: int

    @property
    def exceeded(self) -> bool:
        return self.used > self.budget


class BudgetsPreview(Struct):
    """The budgets that would be enforced. ``quotas/parts/budgets_preview.html`` shows it."""

    budgets: int
    first: list[BudgetRow]
    """The first few of them, starting with those that are exceeded."""

    def presented(self) -> dict[str, object]:
        """The preview as REST returns it."""
        rows = [structs.asdict(row) | format_fields(row, row.resource, "budget", "used") for row in self.first]
        return {"budgets": self.budgets, "first": rows}


def has_leftovers(cluster: Cluster) -> bool:
    """Whether enforcement is off, and switching it off again would still do something."""
    status = EnforcementStatus.of(cluster)
    if cluster.enforce_budgets or status.switched_off:
        return status.removal_fails
    return status.policy_found or bool(gated_pods(PODS.rows(cluster)))


def _problem(code: str, cluster: Cluster, message: str) -> Problem:
    return Problem(code, cluster.name, FIELD, message)


def _checked_status(cluster: Cluster) -> EnforcementStatus:
    """Have the worker look for the API and the permissions. The web process cannot call the API server."""
    request_pass(EnforcementStatus.of(cluster), check_wanted=True)
    unanswered = EnforcementStatus.objects.filter(cluster=cluster, check_wanted=True)
    deadline = time.monotonic() + WAIT_SECONDS
    with request_thread_limit(cluster.pk) as may_wait:
        while may_wait and unanswered.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
    return EnforcementStatus.of(cluster)


def _refusal(cluster: Cluster) -> Problem | None:
    if not (cluster.synced and cluster.mirror_fresh):
        return _problem("not_synced", cluster, f"koordui's copy of {cluster} is not up to date. Try again once it is.")
    status = _checked_status(cluster)
    if status.supported is None:
        cause = status.policy_error or "Check that its control worker is running, and try again."
        return _problem("not_checked", cluster, f"koordui does not know yet whether it can enforce budgets. {cause}")
    if not status.supported:
        return _problem("unsupported", cluster, f"{status.unsupported_reason} Until then, budgets are only reported.")
    # Adopting a policy is always possible, because until then nothing releases the pods that it gates.
    if (cluster.frozen or cluster.held) and not status.policy_found:
        code, state, remedy = ("frozen", "frozen", "Unfreeze") if cluster.frozen else ("held", "on hold", "Resume")
        message = f"Cluster {cluster} is {state}, and enforcing budgets creates a policy in it. {remedy} it first."
        return _problem(code, cluster, message)
    return None


def preview_on(cluster: Cluster) -> tuple[ValidationResult, BudgetsPreview | None]:
    """There is no preview if the switch would be refused."""
    if refusal := _refusal(cluster):
        return ValidationResult(errors=[refusal]), None
    snapshot, result = Snapshot(cluster), ValidationResult()
    state = snapshot.decorated
    if state is None or not (keys := budgeted_keys(state)).gpu_pods:
        message = "No quota has a budget yet. Once one has, its new GPU pods start only while koordui is running."
        return ValidationResult(warnings=[_problem("no_budgets", cluster, message)]), BudgetsPreview(0, [])
    rows = [
        BudgetRow(name, resource, cap, state.statuses[name].used.get(resource, 0))
        for name, quota in state.tree.quotas.items()
        for resource, cap in enforced_caps(quota).items()
    ]
    pods = "pods" if keys.all_pods else "GPU pods"
    message = (
        f"New {pods} of {listed({row.quota for row in rows})}, and of any quota below, will wait until koordui "
        "releases them. While koordui is down, none of them starts."
    )
    result.harms.append(_problem("pods_depend_on_koordui", cluster, message))
    effect = preview_enforcement(snapshot.enforced_inputs, state, pending_pods(cluster))
    if over := {shortfall.quota for shortfall in effect.over}:
        message = (
            f"A budget is already exceeded in {listed(over)}. No running pod is evicted, but new pods get no more of "
            "that resource until enough have ended."
        )
        result.warnings.append(_problem("over_budget", cluster, message))
    if waiting := effect.waiting:
        names = listed(f"{workload.name} in {workload.pods[0].namespace}" for workload, _ in waiting)
        message = (
            f"{counted(len(waiting), 'pending workload')} would wait for a budget if created again: {names}. "
            "A pod that already exists cannot be gated, so it can still start."
        )
        result.warnings.append(_problem("already_pending", cluster, message))
    return result, BudgetsPreview(len(rows), nsmallest(MAX_ROWS, rows, lambda row: (not row.exceeded, row.quota)))


def preview_off(cluster: Cluster) -> ValidationResult:
    """Switching off is never refused."""
    result = ValidationResult()
    if pods := gated_pods(PODS.rows(cluster)):
        message = (
            f"koordui will lift its gate from {counted(len(pods), 'pod')}, which can then start beyond any budget: "
            f"{listed(pod.key for pod in pods)}."
        )
        result.harms.append(_problem("gates_lifted", cluster, message))
    status = EnforcementStatus.of(cluster)
    if status.removal_fails:
        message = (
            f"koordui will stop trying to delete the policy {POLICY_NAME}. "
            "Unless you delete it, it goes on gating pods."
        )
        result.harms.append(_problem("policy_abandoned", cluster, message))
    elif status.policy_found and not cluster.enforce_budgets:
        message = f"Another koordui may use the policy {POLICY_NAME}. If one does, stop enforcing there instead."
        result.harms.append(_problem("policy_unmanaged", cluster, message))
    if status.supported is False:
        result.warnings.append(_problem("unsupported", cluster, status.unsupported_reason))
    return result


def writes_on_resume(cluster: Cluster) -> list[Problem]:
    if not cluster.enforce_budgets or EnforcementStatus.of(cluster).policy_is_current:
        return []
    message = (
        f"koordui will write the admission policy {POLICY_NAME}, which gates new GPU pods of quotas with a budget."
    )
    return [_problem("policy_write", cluster, message)]


def switch(cluster: Cluster, on: bool) -> None:
    """Call it in the transaction that sets `enforce_budgets`."""
    status = EnforcementStatus.of(cluster)
    gives_up = not on and status.removal_fails
    request_pass(
        status,
        switched_off=None if on else timezone.now(),
        policy_removed=timezone.now() if gives_up else None,
        policy_found=status.policy_found and not gives_up,
        keys=None,
        keys_digest="",
        policy_error="",
        policy_checked=None,
        worked=timezone.now(),
    )
    enqueue(cluster, QUOTAS.name)
    enqueue(cluster, QUOTA_RESULTS)
