"""Sums up what a run through the queue did with one workload, with its notes and what is unchecked."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.scheduler_profiles import scheduler_name
from koordui.core.wording import counted, listed
from noderesources.engine.records import GPU_MODEL
from quotas.engine.gangs import (
    GANG_ANNOTATION,
    MIN_AVAILABLE,
    gang_name,
)
from quotas.engine.records import BUILT_IN
from quotas.engine.start.cycle import SchedulingCycle
from quotas.engine.start.queue import (
    AnyWorkload,
    QueuedPods,
)
from quotas.engine.start.results import Blocker, Start
from quotas.engine.workloads import PlannedWorkload

_ROLLING_UPDATE = (
    "In a rolling update, the old pods keep their budget until they end. With no budget to spare, a Deployment "
    "needs a maxUnavailable of at least 1, or the strategy Recreate."
)


def report(cycle: SchedulingCycle, workload: AnyWorkload, entries: list[QueuedPods], replaced: Iterable[Pod]) -> Start:
    """`replaced` has the existing pods that the run took to be gone, of any workload."""
    blocked = [queued for queued in entries if queued.waiting]
    # The pods that hold a gang back explain it better than those that only wait for them.
    blocked.sort(key=lambda queued: not queued.refusal and [found.code for found in queued.blockers] == ["gang"])
    by_code: dict[str, Blocker] = {}
    for blocker in (blocker for queued in blocked for blocker in queued.blockers):
        by_code.setdefault(blocker.code, blocker)
    # The members of a gang share one blocker.
    if owed := {id(one): one for queued in blocked for one in queued.blockers if one.claims}.values():
        mentions = tuple(dict.fromkeys(name for one in owed for name in one.mentions))
        claims = tuple(claim for one in owed for claim in one.claims)
        by_code["borrowed"] = replace(by_code["borrowed"], mentions=mentions, claims=claims)
    own_unchecked, own_notes = [], []
    if isinstance(workload, PlannedWorkload):
        own_unchecked, own_notes = workload.unchecked, workload.notes
    return Start(
        count=sum(queued.count for queued in entries),
        pods=sum(queued.started for queued in entries),
        blockers=list(by_code.values()),
        refused=any(queued.refusal for queued in entries),
        victims=[pod.key for queued in entries for pod in queued.victims],
        unchecked=list(
            dict.fromkeys((*own_unchecked, *(name for queued in entries for name in _unchecked(cycle, queued))))
        ),
        notes=list(dict.fromkeys((*own_notes, *_notes(cycle, workload, entries, replaced)))),
        diagnosis=next(filter(None, (queued.diagnosis for queued in blocked)), None),
        oversized=sum(queued.waiting for queued in blocked if queued.diagnosis and queued.diagnosis.never_fits),
        held=sum(len(queued.existing) for queued in entries if queued.behind_gate),
        releasing=sum(len(queued.releasing) for queued in entries),
    )


def _unchecked(cycle: SchedulingCycle, queued: QueuedPods) -> Iterator[str]:
    if queued.pod.node:
        yield "the kubelet's admission"
    elif queued.profile is None:
        yield f"the scheduler {scheduler_name(queued.pod)}"
    elif not queued.refusal:
        yield from (*cycle.simulation.unchecked(queued.pod), *queued.unchecked)
        yield from (kind for kind in cycle.inputs.missing if kind != "PodGroups" or queued.gang_key)
        for resource in cycle.usage.sometimes_limited(queued.pod) if queued.uses("ElasticQuota") else ():
            yield f"whether Koordinator {cycle.inputs.quotas.config.version} limits {resource} in this quota"


def _notes(
    cycle: SchedulingCycle, workload: AnyWorkload, entries: list[QueuedPods], replaced: Iterable[Pod]
) -> Iterator[Problem]:
    for queued in entries:
        pod, quota = queued.pod, cycle.usage.quota_of(queued.pod)
        if pod.node:
            message = f"The nodeName is set, so no scheduler checks these pods. They go straight to {pod.node}."
            if cycle.inputs.hides_nodes:
                message += " To check that it exists and has room, you need a role on the whole cluster."
            yield Problem("node_name", "", "nodeName", message)
        elif not (queued.uses("ElasticQuota") or queued.refusal or quota is None or quota in BUILT_IN):
            message = (
                f"These pods go to {scheduler_name(pod)}, which does not enforce quota. They can start even if "
                "they do not fit, and then they count as used."
            )
            enforcing = (
                name
                for name, profile in cycle.inputs.nodes.profiles.items()
                if profile.enabled("preFilter", "ElasticQuota")
            )
            remedy = next((f" To enforce their quota, set schedulerName: {name}." for name in enforcing), "")
            yield Problem("other_scheduler", "", "schedulerName", message + remedy)
        if MIN_AVAILABLE in pod.annotations and not gang_name(pod):
            message = (
                f"The pods have {MIN_AVAILABLE} but name no gang, so they start one by one. Add {GANG_ANNOTATION}."
            )
            yield Problem("gang_minimum", "", "annotations", message)
        if queued.existing and not queued.behind_gate and cycle.budgets.escapes(pod):
            message = "These pods did not get koordui's gate when they were created, so no budget holds them back."
            yield Problem("not_gated", "", "", message)
        if queued.existing and "pod-template-hash" in pod.labels and any(one.budgets for one in queued.blockers):
            yield Problem("rolling_update", "", "", _ROLLING_UPDATE)
        if queued.one_model and queued.waiting:
            message = "koordui gives all the pods of a gang the same GPU model, including those that join it later."
            yield Problem("gang_model", "", "", message)
        if queued.victims and not queued.started:
            message = "The scheduler would preempt pods of lower priority, although these pods then still wait."
            yield Problem("preempts_in_vain", "", "", message)
        elif queued.may_preempt:
            message = (
                "While the gang retries, the scheduler may delete pods of lower priority from the nodes that it "
                "tries, although that does not start the gang."
            )
            yield Problem("may_preempt_in_vain", "", "", message)
        if queued.nominated:
            message = (
                "The scheduler keeps room free for pending pods that it has nominated for a node, even while their "
                f"quota refuses them. That room counts as taken here. The pods are {listed(queued.nominated)}."
            )
            yield Problem("nominated_pods", "", "", message, mentions=(WHOLE_CLUSTER,))
    if models := {choice.model for queued in entries for choice in queued.chosen if choice.model}:
        message = f"Budgets are enforced, so koordui chooses the GPU model. As things stand, it takes {listed(models)}."
        if any(queued.chosen and GPU_MODEL not in queued.pod.node_selector for queued in entries):
            yield Problem("narrowed", "", "nodeSelector", message)
    if isinstance(workload, PlannedWorkload) and (count := sum(map(workload.owns, replaced))):
        message = f"This workload already has {counted(count, 'pod')}. The answer assumes that they are gone."
        if workload.kind == "Deployment" and any(queued.behind_gate for queued in entries):
            message += f" {_ROLLING_UPDATE}"
        yield Problem("replaces_pods", "", "", message)
