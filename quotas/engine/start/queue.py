"""The scheduler's queue: the pods of each workload in sets of equal ones, and the gangs that they form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from koordui.core.scheduler_profiles import DEFAULT_PROFILE, SchedulerProfile, scheduler_name
from noderesources.engine.inputs import priority_of
from noderesources.engine.scheduling.diagnosis import NodeDiagnosis
from noderesources.engine.scheduling.simulation import Assignment
from quotas.engine.demand import is_pending
from quotas.engine.enforcement import NARROWED_LABEL
from quotas.engine.gangs import Gang, gang_name, gang_of
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.node_choices import NodeChoice
from quotas.engine.start.results import Blocker, BudgetShortfall
from quotas.engine.workloads import PlannedWorkload, Workload

AnyWorkload = Workload | PlannedWorkload


@dataclass(eq=False)
class QueuedPods:
    """Pods that the scheduler cannot tell apart, and what a simulation has done with them."""

    pod: Pod
    count: int
    profile: SchedulerProfile | None
    """None if their scheduler is neither koord-scheduler nor kube-scheduler."""
    existing: list[Pod] = field(default_factory=list)
    """Empty if the pods are only planned."""
    refusal: Problem | None = None
    nodes: frozenset[str] | None = None
    """For a DaemonSet, the nodes that still lack their pod."""
    after: list["QueuedPods"] = field(default_factory=list)
    """Their controller creates these pods only once all of those have a node."""
    assignments: list[Assignment] = field(default_factory=list)
    started: int = 0
    victims: list[Pod] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    diagnosis: NodeDiagnosis | None = None
    unchecked: list[str] = field(default_factory=list)
    may_preempt: bool = False
    """Whether timing decides if their gang, which cannot start, deletes pods beyond `victims`."""
    nominated: list[str] = field(default_factory=list)
    """The keys of other pending pods that hold room which these pods lack."""
    behind_gate: bool = False
    """Whether they have, or will get, koordui's gate for budgets. `pod` never has it."""
    choices: list[NodeChoice] | None = None
    """The groups of nodes that they can be narrowed to. None if they need no narrowing, or have had it."""
    chosen: list[NodeChoice] = field(default_factory=list)
    """One of the `choices` for each pod that may go."""
    overdrawn: list[BudgetShortfall] = field(default_factory=list)
    """The budgets that no longer have room for pods that are narrowed but still behind the gate."""
    one_model: bool = False
    """Whether `choices` has been cut down to the GPU model of their gang."""
    stays_gated: bool = False
    """Whether they are ready to go, but must wait for the rest of their gang."""

    def part(self, pods: list[Pod], overdrawn: Iterable[BudgetShortfall] = ()) -> "QueuedPods":
        """Some of the existing pods, before any of them is scheduled."""
        pod = replace(self.pod, name=pods[0].name, created=pods[0].created)
        part = QueuedPods(pod, len(pods), self.profile, pods, behind_gate=self.behind_gate, choices=self.choices)
        part.overdrawn += overdrawn
        return part

    def undo(self, started: int) -> None:
        """Forgets all but the first pods that have started."""
        del self.assignments[started:], self.chosen[started:]
        self.started = started

    @property
    def releasing(self) -> list[Pod]:
        """The existing pods whose gate is to be lifted."""
        if not self.behind_gate or self.overdrawn or self.stays_gated:
            return []
        return self.existing if self.choices is None else self.existing[: len(self.chosen)]

    @property
    def waiting(self) -> int:
        return self.count - self.started

    def uses(self, plugin: str) -> bool:
        return self.profile is not None and self.profile.enabled("preFilter", plugin)

    @cached_property
    def gang_key(self) -> str:
        """Empty unless the scheduler treats the pods as members of a gang."""
        return _key(self.pod) if gang_name(self.pod) and self.uses("Coscheduling") and not self.refusal else ""


@dataclass
class GangMembers:
    gang: Gang | None
    """None if neither a PodGroup nor its pods define the gang."""
    queued: list[QueuedPods]


def queued_pods(inputs: StartInputs, workload: AnyWorkload) -> list[QueuedPods]:
    if isinstance(workload, Workload):
        return _in_sets(inputs, workload.pods)
    entries: list[QueuedPods] = []
    after: list[QueuedPods] = []
    for pods in workload.pod_sets:
        after = list(entries) if pods.after_earlier else after
        if pods.count or pods.per_node:
            profile = _profile(inputs, pods.pod)
            nodes = frozenset[str]() if pods.per_node else None
            entries.append(QueuedPods(pods.pod, pods.count, profile, refusal=pods.refusal, nodes=nodes, after=after))
    return entries


def queue_rank(inputs: StartInputs, pod: Pod, exists: bool) -> tuple[bool, int, float]:
    """Pods that exist come first, by priority and then by age."""
    return not exists, -priority_of(pod, inputs.quotas.config), pod.created or 0


def in_queue_order(inputs: StartInputs, entries: Iterable[QueuedPods]) -> Iterator[list[QueuedPods]]:
    """By `queue_rank`, but the members of a gang group come together.

    Pods that koordui has yet to narrow reach the scheduler after the others. A gang that it has begun with is the first
    of them.
    """

    def rank(queued: QueuedPods) -> tuple[bool, int, float]:
        return queue_rank(inputs, queued.pod, bool(queued.existing))

    def unit(queued: QueuedPods) -> object:
        gang = _gang(inputs, queued.gang_key, [queued]) if queued.gang_key else None
        return gang.group if gang else queued.gang_key or queued

    units = grouped((unit(queued), queued) for queued in sorted(entries, key=rank)).values()
    return iter(sorted(units, key=_stage))


def _stage(members: list[QueuedPods]) -> int:
    if not all(queued.existing for queued in members):
        return 3
    if all(queued.choices is None for queued in members):
        return 0
    return 1 if any(NARROWED_LABEL in queued.pod.labels for queued in members) else 2


def gang_group(inputs: StartInputs, entries: list[QueuedPods]) -> dict[str, GangMembers]:
    """The gangs that must start with these pods, by key, with all their pending pods, including other workloads'."""
    given = grouped((queued.gang_key, queued) for queued in entries)
    first = _gang(inputs, entries[0].gang_key, entries)
    keys = first.group if first else (entries[0].gang_key,)
    members = {key: given.get(key, []) for key in keys}
    if not first or len(keys) > 1 or sum(queued.count for queued in entries) < first.min_member:
        known = {pod.key for queued in entries for pod in queued.existing}
        namespaces = {key.partition("/")[0] for key in keys}
        demands = [demand.key for demand in inputs.quotas.demand if demand.pending and demand.namespace in namespaces]
        pending = inputs.fetch(demands, "pending") if demands else ()
        others = [pod for pod in pending if is_pending(pod) and pod.key not in known and _key(pod) in members]
        for queued in _in_sets(inputs, others):
            members[_key(queued.pod)].append(queued)
    return {key: GangMembers(_gang(inputs, key, queued), queued) for key, queued in members.items()}


def running_members(inputs: StartInputs, key: str) -> list[Pod]:
    namespace, _, name = key.partition("/")
    return [pod for pod in inputs.nodes.pods.in_namespaces([namespace], name) if _key(pod) == key]


def _key(pod: Pod) -> str:
    return f"{pod.namespace}/{gang_name(pod)}"


def _gang(inputs: StartInputs, key: str, members: list[QueuedPods]) -> Gang | None:
    """The first member that defines the gang decides its settings."""
    pods = [queued.pod for queued in members] or running_members(inputs, key)
    profile = next((queued.profile for queued in members if queued.profile), None)
    policy = (profile or next(iter(inputs.nodes.profiles.values()))).coscheduling.default_match_policy
    return next(filter(None, (gang_of(key, pod, inputs.pod_groups, policy) for pod in (*pods, None))), None)


def _profile(inputs: StartInputs, pod: Pod) -> SchedulerProfile | None:
    name = scheduler_name(pod)
    return inputs.nodes.profiles.get(name) or (DEFAULT_PROFILE if name == DEFAULT_PROFILE.name else None)


_PER_POD_LABELS = (
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/job-completion-index",
    "training.kubeflow.org/replica-index",
)


def _in_sets(inputs: StartInputs, pods: Iterable[Pod]) -> list[QueuedPods]:
    """The scheduler skips a pod that is being deleted."""
    sets = grouped((shape_of(pod), pod) for pod in pods if pod.deleted is None)
    return [QueuedPods(equal[0], len(equal), _profile(inputs, equal[0]), equal) for equal in sets.values()]


def shape_of(pod: Pod) -> bytes:
    """It is the same for pods that the scheduler cannot tell apart."""
    labels = {key: value for key, value in pod.labels.items() if key not in _PER_POD_LABELS}
    return msgspec.json.encode(replace(pod, name="", uid="", labels=labels, created=None, unscheduled=""))
