"""What has become of the pods that were waiting when a `WorkloadLink` was made."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from koordui.core.pods import Pod
from koordui.core.wording import counted
from quotas.forms.pending import WorkloadLink
from quotas.scope import QuotaScope

_PodState = Literal["started", "scheduled", "failed", "waiting", "deleted"]
_STATES: dict[_PodState, tuple[str, str]] = {
    "started": ("ok", "Started"),
    "scheduled": ("info", "Scheduled, not running yet"),
    "failed": ("bad", "Failed"),
    "waiting": ("warn", "Pending"),
    "deleted": ("", "No longer exists"),
}


class FollowedPod(Struct, frozen=True):
    name: str
    state: _PodState
    node: str = ""

    @property
    def badge(self) -> tuple[str, str]:
        """Its tone and its text."""
        return _STATES[self.state]


class FollowedPods(Struct, frozen=True):
    pods: list[FollowedPod]
    waiting: int
    """How many pods were waiting. It is more than `pods` has if the link could not name them all."""

    @property
    def on_nodes(self) -> int:
        return sum(bool(pod.node) for pod in self.pods)

    @property
    def outcome(self) -> tuple[str, str, str]:
        """A tone, a heading and a sentence or two, for when the workload is no longer in the pending list."""
        counts, one = Counter(pod.state for pod in self.pods), self.waiting == 1
        subject, have = ("Its pod", "has") if one else ("Its pods", "have")
        if self.waiting > len(self.pods):
            subject = "The pods that this page follows"
        if counts["waiting"]:
            return (
                "info",
                "Still pending",
                "koordui is checking the pods again, or their quota or gang has changed.",
            )
        if counts["deleted"] == len(self.pods):
            return "", f"{subject} {have} been deleted", "koordui cannot tell whether a deleted pod ran first."
        if counts["failed"]:
            return "bad", f"{counted(counts['failed'], 'pod')} failed", "The pod's status and events say why."
        if counts["deleted"]:
            heading = f"{self.on_nodes:,} of {len(self.pods):,} pods got a node"
            return "info", heading, "The rest were deleted, and none is pending now."
        if counts["scheduled"]:
            return "info", f"{subject} {have} been scheduled", "Not all the containers are running yet."
        return "ok", f"{subject} {have} started", "This workload has no pending pods now."


def follow(scope: QuotaScope, link: WorkloadLink) -> FollowedPods:
    """A pod that the user may not see counts as one that does not exist."""
    names = link.pod_names
    ids = scope.pods().filter(key__in=[f"{link.namespace}/{name}" for name in names]).values_list("pk", flat=True)
    found = {details.pod.name: details.pod for details in scope.pod_details(list(ids))}
    pods = [_followed(found[name]) if name in found else FollowedPod(name, "deleted") for name in names]
    return FollowedPods(pods, max(link.waiting, len(pods)))


def _followed(pod: Pod) -> FollowedPod:
    if pod.phase == "Failed":
        return FollowedPod(pod.name, "failed", pod.node)
    if not pod.node:
        return FollowedPod(pod.name, "waiting")
    return FollowedPod(pod.name, "started" if pod.phase in ("Running", "Succeeded") else "scheduled", pod.node)
