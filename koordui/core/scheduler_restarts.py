"""koord-scheduler reads its configuration only when it starts. This works out which text the running one has."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

from koordui.core.kinds import ApiStruct, Kind, Metadata, Time, epoch_seconds

MAX_TEXTS = 10


class SchedulerPod(Struct, frozen=True):
    name: str
    node: str
    started: dict[str, float]
    """By name, when each running container last started, in seconds since the epoch."""

    def holds(self, holder: str) -> bool:
        """A Lease's holder is a host name and a random suffix. On the host's network, that is the node's name."""
        host = holder.rpartition("_")[0] or holder
        return bool(host) and host in (self.name[:63].rstrip("-."), self.node, self.node.partition(".")[0])


class ConfigText(Struct, frozen=True):
    text: str | None
    """None if there was no ConfigMap."""
    written: float


class SchedulerConfigHistory(Struct, frozen=True, omit_defaults=True):
    texts: tuple[ConfigText, ...] = ()
    """Those that koordui has seen and that a running scheduler may still have, oldest first."""
    in_effect: str | None = None
    """The text that koordui uses. None if it knows of none."""
    restart: Literal["", "pending", "standby", "unseen"] = ""
    """``pending``: the leader has an earlier text. ``standby``: only another replica has. ``unseen``: the leader
    started before the first text that koordui saw was written."""

    def with_text(self, text: str | None, written: float | None, now: float) -> "SchedulerConfigHistory":
        """Adds the text that is stored now. `written` is the time that the ConfigMap itself gives for it."""
        last = self.texts[-1] if self.texts else None
        if text == (last.text if last else None):
            return self
        # Kubernetes records no time for a removal.
        if written is None or (last and written < last.written):
            written = now if last else 0
        texts = (*self.texts, ConfigText(text, written))
        if len(texts) > MAX_TEXTS:
            # A text that no scheduler is known to run goes first.
            unused = next(seen for seen in texts[1:] if seen.text != self.in_effect or seen is texts[-2])
            texts = tuple(seen for seen in texts if seen is not unused)
        return SchedulerConfigHistory(texts, self.in_effect, self.restart)

    def for_pods(self, pods: Iterable[SchedulerPod], container: str, holder: str) -> "SchedulerConfigHistory":
        """Without a known leader, the replica that started first counts. With none running, the next start does."""
        starts = [(pod, pod.started.get(container) or min(pod.started.values())) for pod in pods if pod.started]
        if not (self.texts and starts):
            return SchedulerConfigHistory(self.texts[-1:], self.texts[-1].text if self.texts else None)
        oldest = min(started for _, started in starts)
        leader = min((started for pod, started in starts if pod.holds(holder)), default=oldest)
        texts = self.texts[self._read_at(oldest) :]
        running, stored = self.texts[self._read_at(leader)], self.texts[-1]
        if running.written > leader:
            return SchedulerConfigHistory(texts, running.text, "unseen")
        if running.text != stored.text:
            return SchedulerConfigHistory(texts, running.text, "pending")
        behind = any(self.texts[self._read_at(started)].text != stored.text for _, started in starts)
        return SchedulerConfigHistory(texts, running.text, "standby" if behind else "")

    def _read_at(self, started: float) -> int:
        return max((index for index, seen in enumerate(self.texts) if seen.written <= started), default=0)


class _Running(ApiStruct):
    started_at: Time = None


class _ContainerState(ApiStruct):
    running: _Running = field(default_factory=_Running)


class _ContainerStatus(ApiStruct):
    name: str = ""
    state: _ContainerState = field(default_factory=_ContainerState)


class _SchedulerPodStatus(ApiStruct):
    container_statuses: list[_ContainerStatus] = []


class _SchedulerPodSpec(ApiStruct):
    node_name: str = ""
    host_network: bool = False


class _SchedulerPod(ApiStruct):
    metadata: Metadata
    spec: _SchedulerPodSpec = field(default_factory=_SchedulerPodSpec)
    status: _SchedulerPodStatus = field(default_factory=_SchedulerPodStatus)


def _pod_record(pod: _SchedulerPod) -> SchedulerPod:
    # A pod on a lost node reports its containers as running until someone removes it.
    statuses = () if pod.metadata.deletion_timestamp else pod.status.container_statuses
    started = {status.name: time for status in statuses if (time := epoch_seconds(status.state.running.started_at))}
    return SchedulerPod(pod.metadata.name, pod.spec.node_name if pod.spec.host_network else "", started)


SCHEDULER_POD = Kind("Pod", "v1", "pods", _SchedulerPod, SchedulerPod, _pod_record)
