"""The whole answer for one workload, which pages, REST and ``evaluate`` all show."""

from collections.abc import Iterable, Set

from msgspec import Struct
from msgspec.structs import replace

from quotas.engine.admission import PodAdmission, admit
from quotas.engine.decorators import Decorators
from quotas.engine.demand import demand_of
from quotas.engine.explanations import Explanation, explain, explain_planned
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_hints import retry_hint
from quotas.engine.start.advice_search import advise
from quotas.engine.start.advice_trials import AdviceTrials, StartScenario, Wait
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import AnyWorkload
from quotas.engine.start.results import Start
from quotas.engine.start.scheduler import start_of
from quotas.engine.status import SchedulerState, with_changes
from quotas.engine.workloads import Workload


class WorkloadAnswer(Struct, frozen=True):
    start: Start
    explanation: Explanation
    """The quota check alone. Its `remedy` and `suggestion` are those of the best advice."""
    advice: list[Advice]
    """The best first. Advice that takes another quota's min comes last."""


def answer(
    inputs: StartInputs,
    workload: AnyWorkload,
    ahead: Iterable[AnyWorkload] = (),
    *,
    start: Start | None = None,
    search: bool = True,
    visible: Set[str] | None = None,
) -> WorkloadAnswer:
    """Pass `start` if it is known already. A list of many workloads can skip the slow `search` for fixes.

    `visible` is the quotas of a user whose roles are on subtrees. The advice then reveals nothing outside them, but the
    caller must still redact the start and the explanation.
    """
    scenario = StartScenario(inputs, workload, tuple(ahead))
    start = start or start_of(inputs, workload, scenario.ahead)
    wait = Wait(scenario, start, visible, AdviceTrials())
    if isinstance(workload, Workload):
        explanation = explain(inputs.quotas, workload.pods)
    else:
        pod_sets = [(queued.pod, queued.count) for queued in wait.queued] or [(workload.pod_sets[0].pod, 0)]
        explanation = explain_planned(inputs.quotas, wait.state, pod_sets)
    if explanation.admission.admitted and start.waiting and not any(map(wait.blocker, ("quota", "budget", "borrowed"))):
        explanation = replace(explanation, summary=f"{explanation.summary} Quota is not what blocks it.")
    advice = advise(wait) if search else list(retry_hint(wait))
    if best := next((one for one in advice if not one.takes_guarantee), None):
        explanation = replace(explanation, remedy=best.message, suggestion=best.suggestion)
    return WorkloadAnswer(start, explanation, advice)


def check_budget(
    decorated: SchedulerState, decorators: Decorators, workload: AnyWorkload, start: Start | None = None
) -> PodAdmission:
    """The quota check with the decorators applied. `start` tells how many pods a DaemonSet has."""
    if isinstance(workload, Workload):
        return admit(decorated, *map(decorators.pod, workload.pods))
    pod_sets = [
        (decorators.pod(pods.pod), start.count if pods.per_node and start else pods.count) for pods in workload.pod_sets
    ]
    demand = [demand_of(replace(pod, node=""), count, decorated.config) for pod, count in pod_sets]
    state = with_changes(decorated, {}, demand)
    return explain_planned(decorated, state, pod_sets).admission
