"""The API server requests that evict pods, and that find out beforehand whether it would refuse."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec import field

from koordui.cluster.client import ApiClient
from koordui.cluster.connection import ApiError
from koordui.core.grouping import grouped
from koordui.core.kinds import ApiStruct, Metadata
from koordui.core.pods import POD, Pod
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.selectors import Selector
from koordui.core.wording import counted, listed

_ADVICE = "Try again later, or spare that workload."


class _BudgetSpec(ApiStruct):
    selector: Selector | None = None


class _BudgetStatus(ApiStruct):
    disruptions_allowed: int = 0


class _PodDisruptionBudget(ApiStruct):
    metadata: Metadata
    spec: _BudgetSpec = field(default_factory=_BudgetSpec)
    status: _BudgetStatus = field(default_factory=_BudgetStatus)


def evict(api: ApiClient, pod: Pod, dry_run: bool = False) -> None:
    """Evicts the pod with this UID, and never another one of its name."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    try:
        api.write("POST", f"{POD.path(pod.namespace, pod.name)}/eviction", eviction, dry_run=dry_run)
    except ApiError as error:
        # A disruption budget refuses with 429, and two budgets for one pod with 500. So can a webhook that guards pods.
        # Those statuses otherwise mean "try again", but nobody expects an eviction minutes after they asked for it.
        words = ("disruptionbudget", "deniedtherequest")
        if error.transient and any(word in str(error).lower().replace(" ", "") for word in words):
            raise ApiError(422, f"{str(error).rstrip('.')}. {_ADVICE}") from error
        raise


def refusals(api: ApiClient, pods: Sequence[Pod]) -> list[Problem]:
    """Why the API server would refuse to evict some of these pods. It evicts none."""
    refused: dict[str, str] = {}
    for pod in pods:
        try:
            evict(api, pod, dry_run=True)
        except ApiError as error:
            # A missing permission is the same for every pod.
            if error.transient or error.explained != str(error):
                raise
            refused[pod.key] = str(error)
    return list(_exceeded_budgets(api, pods, set(refused))) or [
        Problem("refused", key, "", f"The cluster would refuse to evict {key}: {reason}", (WHOLE_CLUSTER,))
        for key, reason in refused.items()
    ]


def _exceeded_budgets(api: ApiClient, pods: Sequence[Pod], refused: set[str]) -> Iterator[Problem]:
    """A dry run uses up nothing of a budget, so it cannot tell that a budget allows only some of the evictions."""
    running = (pod for pod in pods if pod.phase == "Running")
    for namespace, victims in grouped((pod.namespace, pod) for pod in running).items():
        pages = api.pages(f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets")
        for budget in (msgspec.json.decode(item, type=_PodDisruptionBudget) for page in pages for item in page.items):
            selector, allowed = budget.spec.selector, budget.status.disruptions_allowed
            keys = [pod.key for pod in victims if selector is not None and selector.matches(pod.labels)]
            # A budget that allows none can still let go of pods that are not ready. The dry run knows about those.
            if len(keys) > allowed and (allowed or refused.intersection(keys)):
                message = (
                    f"The PodDisruptionBudget {budget.metadata.key} allows {counted(allowed, 'eviction')} now, but "
                    f"the reclaim needs {len(keys):,}: {listed(keys)}. {_ADVICE}"
                )
                yield Problem("refused", "", "", message, (WHOLE_CLUSTER,))
