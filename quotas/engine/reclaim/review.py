"""Checks a given set of victims, and says what their eviction does. A preview and the apply worker both call it."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.wording import counted, listed
from quotas.engine.gangs import gang_name
from quotas.engine.reclaim.candidates import Candidates
from quotas.engine.reclaim.search import MAX_VICTIMS
from quotas.engine.reclaim.trials import Trial, Trials, refusal, workload_id


class StartedWorkload(Struct, frozen=True):
    workload: str
    """``namespace/Kind/name``."""
    pods: list[str]
    """Its owed pods that start."""
    waiting: int
    """How many of its pods still wait afterwards."""


class Loss(Struct, frozen=True):
    """What one holder loses of one resource."""

    quota: str
    resource: str
    before: int
    after: int
    min: int


class Reclaim(Struct, frozen=True):
    started: list[StartedWorkload]
    outcome: str
    losses: list[Loss]
    fewest: bool
    """Whether every smaller set of borrowed pods was tried. If not, it is only known that no victim can be spared."""
    certain: bool
    """False if other pods can take the room first, or the start depends on something that koordui does not check."""
    harms: list[Problem]
    warnings: list[Problem]


def require_justified(trials: Trials, victims: Sequence[Pod]) -> Trial:
    """Raises Invalid unless the victims are all borrowed, their eviction starts owed pods, and each is needed."""
    entitlements, quota = trials.entitlements, trials.goal.quota
    if len(victims) > MAX_VICTIMS:
        raise refusal("too_many", f"One reclaim can evict at most {MAX_VICTIMS} pods.")
    if protected := [pod.key for pod in victims if not entitlements.is_evictable(pod)]:
        raise refusal("not_preemptible", f"Only running, preemptible pods can be evicted, and not {listed(protected)}.")
    holders = set(entitlements.holders())
    if own := [pod.key for pod in victims if entitlements.quota_of(pod) not in holders or not entitlements.taken(pod)]:
        raise refusal("not_borrowed", f"Nothing that {quota} is owed is borrowed by {listed(own)}.")
    if below := entitlements.below_min(victims):
        raise refusal("below_min", f"These evictions would leave less than the min to {listed(below)}.")
    proved = trials.prove(victims)
    if not proved.owed:
        raise refusal("would_not_start", f"These evictions would not start any pod that {quota} is owed.")
    trials.add_competitors(proved.run)
    score = min(len(proved.owed), trials.most)
    for pod in victims:
        rest = [other for other in victims if other is not pod]
        if trials.score(rest) >= score and len(trials.prove(rest).owed) >= score:
            raise refusal("needless", f"As many owed pods of {quota} would start without evicting {pod.key}.")
    return proved


def review(trials: Trials, victims: Sequence[Pod]) -> Reclaim:
    """Raises Invalid as `require_justified` does."""
    proved, entitlements = require_justified(trials, victims), trials.entitlements
    owed = {pod.key for pod in proved.owed}
    helped = [one for one in trials.explain(victims) if any(pod.key in owed for pod in one.workload.pods)]
    started = [
        StartedWorkload(workload_id(pods[0]), [pod.key for pod in pods if pod.key in owed], one.start.waiting)
        for one in helped
        for pods in [one.workload.pods]
    ]
    rivals = trials.rivals(victims, proved)
    unchecked = sorted({name for outcome in helped for name in outcome.start.unchecked})
    verb = "may start" if rivals or unchecked else "starts" if len(owed) == 1 else "start"
    outcome = f"Evicting {counted(len(victims), 'pod')} makes room, and {counted(len(owed), 'pod')} of "
    outcome += f"{trials.goal.quota} {verb}."
    outcome += f" koordui does not check {', '.join(unchecked)}." if unchecked else ""
    lost = entitlements.by_subtree(victims)
    taken = sorted({(entitlements.quota_of(pod), resource) for pod in victims for resource in entitlements.taken(pod)})
    losses = [
        Loss(name, resource, held, held - lost[name][resource], entitlements.min(name, resource))
        for name, resource in taken
        for held in [entitlements.held(name, resource)]
    ]
    smaller = Candidates(trials).all_sets(len(victims) - 1) if len(victims) > 1 else []
    fewest = smaller is not None and all(trials.score(other) < min(len(owed), trials.most) for other in smaller)
    harms = list(_harms(trials, victims, rivals, [key for one in helped for key in one.start.victims]))
    return Reclaim(started, outcome, losses, fewest, not (rivals or unchecked), harms, list(_warnings(trials, proved)))


def _problem(code: str, message: str) -> Problem:
    return Problem(code, "", "", message, (WHOLE_CLUSTER,))


def _harms(trials: Trials, victims: Sequence[Pod], rivals: list[str], preempted: list[str]) -> Iterator[Problem]:
    entitlements = trials.entitlements
    holders = listed({entitlements.quota_of(pod) for pod in victims})
    message = f"This evicts {counted(len(victims), 'pod')} of {holders}. Unsaved work is lost, and it cannot be undone."
    yield _problem("evicts", message)
    if gangs := {workload_id(pod) for pod in victims if gang_name(pod)}:
        message = f"It takes pods from a gang, whose other pods may then fail or wait: {listed(gangs)}."
        yield _problem("breaks_gang", message)
    if bare := [pod.key for pod in victims if not pod.owner]:
        yield _problem("not_recreated", f"No controller will create a replacement for {listed(bare)}.")
    if within := entitlements.within_runtime(victims):
        message = (
            f"It takes pods that are beyond the min of {listed(within)}, but within the runtime. "
            "The scheduler would not revoke those, and the quota admits their replacements."
        )
        yield _problem("within_runtime", message)
    if rivals:
        message = (
            f"Waiting or recreated pods of {listed(rivals)} may get the room, if the scheduler happens to try them "
            "first. Then the evictions are in vain. To be sure, scale down or suspend those workloads instead."
        )
        yield _problem("may_be_taken", message)
    if preempted:
        yield _problem("preempts", f"The scheduler then also preempts pods of lower priority: {listed(preempted)}.")


def _warnings(trials: Trials, proved: Trial) -> Iterator[Problem]:
    if (config := trials.inputs.quotas.config).revoking:
        message = (
            "Revoking is on, so the scheduler may evict other pods as well, from a quota that stays over its runtime "
            f"for {config.delay_evict_time}."
        )
        yield _problem("revoking", message)
    if (left := trials.most - len(proved.owed)) > 0:
        yield _problem("still_owed", f"This leaves {counted(left, 'owed pod')} waiting.")
    if others := set(map(workload_id, proved.others)):
        yield _problem("others_start", f"Other pods start too, of {listed(others)}.")
