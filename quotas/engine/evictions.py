"""Whether a change to a pod is an eviction, and what is known about its cause.

Whoever evicts a pod first gives it the condition ``DisruptionTarget``. The watch then brings an event with the deletion
timestamp before the one that says DELETED, even with a grace period of zero, so the latter is never needed.

A preemption says so in the condition. Revoking does not: it calls the Eviction API, which leaves the same condition
whoever calls it, and it creates no Event. So a revocation can only be inferred from the `Circumstances`.
"""

import re
from typing import Literal

from msgspec import Struct

from koordui.core.gojson import parse_duration
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Disruption, Pod, request_of
from koordui.core.resources import Resources
from koordui.core.units import by_importance, humanize
from quotas.engine.amounts import excess_over
from quotas.engine.status import QuotaStatus

Cause = Literal["preemption", "probable_revocation", "reclaim", "eviction_api", "node", "other"]
CAUSES: dict[str, str] = {
    "preemption": "Preempted",
    "probable_revocation": "Probably revoked",
    "reclaim": "Reclaimed",
    "eviction_api": "Eviction API",
    "node": "Node problem",
    "other": "Other",
}

BY_SCHEDULER = "PreemptionByScheduler"
BY_EVICTION_API = "EvictionByEvictionAPI"
_BY_KUBELET = "TerminationByKubelet"
_BY_POD_GC = "DeletionByPodGC"
_NODE_PROBLEMS = {
    _BY_KUBELET: "The kubelet stopped it. It does that if the node is short of memory or disk, is shutting down, "
    "or needs room for a critical pod.",
    _BY_POD_GC: "Kubernetes deleted it, because its node no longer existed.",
    "DeletionByTaintManager": "Kubernetes deleted it, because its node had a NoExecute taint that it did not tolerate. "
    "A node gets such a taint when it is not ready or cannot be reached.",
    "DeletionByDeviceTaintManager": "Kubernetes deleted it, because one of its devices had a NoExecute taint.",
}
_STALE_MARK_SECONDS = 120
"""Kubernetes takes the condition for a failed attempt if the pod is not deleted within this time."""
_NOTICED_WITHIN_SECONDS = 15
"""koordui's numbers count as up to date while they are at most this old, so it may notice overuse this late."""
_TRIGGER_POD = re.compile(r", triggerPod: ([a-z0-9-]+/[a-z0-9.-]+)\Z")


class Circumstances(Struct, frozen=True, omit_defaults=True):
    """The state of the cluster when a pod was evicted through the Eviction API."""

    revoking: bool = False
    overuse: Resources = {}
    """How far the pod's quota was over its runtime, in the resources that the pod held."""
    due: bool = False
    """Whether the quota had been over its runtime for ``delayEvictTime``."""
    preemptible: bool = True
    cordoned: bool = False
    """Whether the pod's node was cordoned."""


def is_eviction(old: Pod | None, new: Pod) -> bool:
    """True for at most one change in a pod's life: the one with which a marked pod begins to end."""
    if not (mark := new.disruption):
        return False
    # The record of an earlier release has no UID.
    before = old if old and old.uid in ("", new.uid) and old.created == new.created else None
    if before and (before.finished or before.deleted is not None):
        return False
    if mark.reason in (_BY_KUBELET, _BY_POD_GC) and new.finished:
        return True
    # A drain also evicts pods that had already finished.
    if new.deleted is None or new.finished:
        return False
    return mark.time is None or abs(new.deleted - new.grace - mark.time) <= _STALE_MARK_SECONDS


def circumstances_of(
    pod: Pod, status: QuotaStatus | None, over_for: float, cordoned: bool, config: KoordinatorConfig
) -> Circumstances:
    """`status` is that of the pod's quota, which has been over its runtime for `over_for` seconds."""
    held = request_of(pod, config) if pod.node else {}
    excess = excess_over(status.used, status.runtime) if status else {}
    overuse = {resource: amount for resource, amount in excess.items() if held.get(resource)}
    due = over_for + _NOTICED_WITHIN_SECONDS >= (parse_duration(config.delay_evict_time) or 0) / 1e9
    return Circumstances(config.revoking, overuse, bool(overuse) and due, pod.preemptible, cordoned)


def cause_of(mark: Disruption, circumstances: Circumstances | None) -> Cause:
    if mark.reason == BY_EVICTION_API:
        return "eviction_api" if _against_revoking(circumstances) else "probable_revocation"
    if mark.reason == BY_SCHEDULER:
        return "preemption"
    return "node" if mark.reason in _NODE_PROBLEMS else "other"


def _against_revoking(circumstances: Circumstances | None) -> str:
    """What speaks against a revocation, as a clause. It is empty if nothing does."""
    if circumstances is None:
        return "koordui was not up to date at that moment"
    if circumstances.cordoned:
        return "its node was cordoned, as a node is during a drain"
    if not circumstances.revoking:
        return "revoking was off"
    if not circumstances.preemptible:
        return "it was non-preemptible"
    if not circumstances.overuse:
        return "koordui saw no overuse that evicting it would have reduced"
    return "" if circumstances.due else "koordui had not seen the overuse last as long as the scheduler waits"


def preemptor_in(mark: Disruption) -> str:
    """The key of the pod that preempted the marked one. Only Koordinator's job preemption names it."""
    named = mark.reason == BY_SCHEDULER and _TRIGGER_POD.search(mark.message)
    return named[1] if named else ""


def explain(cause: str, mark: Disruption, circumstances: Circumstances | None, for_pod: str, for_quota: str) -> str:
    """Why a pod was evicted, in koordui's own words. It names only `for_pod` and `for_quota`, which may be empty."""
    if cause == "preemption":
        if not for_pod:
            return "The scheduler preempted it to make room for work with a higher priority."
        of_quota = f" of the quota {for_quota}" if for_quota else ""
        return f"The scheduler preempted it to make room for the pod {for_pod}{of_quota}, which had a higher priority."
    if cause == "reclaim":
        owed = f"the quota {for_quota}" if for_quota else "another quota"
        return f"Someone evicted it with koordui's reclaim, because it held what {owed} was owed."
    if cause == "node":
        return _NODE_PROBLEMS[mark.reason]
    if cause == "other":
        return "It was marked as disrupted and then deleted, for a reason that koordui does not know."
    overuse = circumstances.overuse if circumstances else {}
    amounts = " and ".join(f"{humanize(overuse[name], name)} of {name}" for name in by_importance(overuse))
    how = f"It was evicted through the Eviction API{amounts and f' while its quota was over its runtime by {amounts}'}."
    callers = "Kubernetes does not record who did it, and drains, deschedulers and koordlet all use that API."
    if cause == "probable_revocation":
        return f"{how} Revoking was on, so the scheduler probably did it. {callers}"
    return f"{how} {callers} This is not counted as a revocation, because {_against_revoking(circumstances)}."
