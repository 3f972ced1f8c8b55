"""Finds and words what stops a pod, with the main cause first."""

from collections.abc import Mapping

from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER
from koordui.core.scheduler_profiles import scheduler_name
from koordui.core.wording import counted, listed
from noderesources.engine.scheduling.diagnosis import NodeDiagnosis
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.admission import PodAdmission
from quotas.engine.gangs import MIN_AVAILABLE, POD_GROUP_LABEL
from quotas.engine.start.budget_blockers import budget_blocker
from quotas.engine.start.claim_search import ClaimSearch, GangMinimum
from quotas.engine.start.claims import Claim, amounts_in_words, cards_first, holders_in_words
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import GangMembers, QueuedPods
from quotas.engine.start.results import Blocker
from quotas.engine.start.usage import QuotaUsage


def before_scheduling(queued: QueuedPods) -> list[Blocker]:
    """What keeps pods out of the scheduler's queue."""
    pod, found = queued.pod, []
    if refusal := queued.refusal:
        return [Blocker("webhook", refusal.message, mentions=refusal.mentions)]
    if queued.profile is None and not pod.node:
        message = (
            f"The schedulerName is {scheduler_name(pod)}, which koord-scheduler does not serve. Only a scheduler of "
            "that name can start such a pod, and it does not enforce quota."
        )
        found.append(Blocker("scheduler", message, certain=False))
    if pod.gated:
        message = f"The scheduling gates {listed(pod.gates)} hold the pod back until whoever set them removes them."
        if len(pod.gates) <= 1:
            gate = f"The scheduling gate {pod.gates[0]}" if pod.gates else "A scheduling gate"
            message = f"{gate} holds the pod back until whoever set it removes it."
        found.append(Blocker("gated", message))
    if queued.overdrawn:
        found.append(budget_blocker(queued.overdrawn))
    return found


def incomplete_gang(
    inputs: StartInputs, own: str, group: Mapping[str, GangMembers], running: Mapping[str, int]
) -> Blocker | None:
    """Why the scheduler does not even try the gang `own`. `running` counts the members that have a node."""
    for key in sorted(group, key=lambda key: key != own):
        members, (namespace, _, name) = group[key], key.partition("/")
        size = running[key] + sum(queued.count for queued in members.queued)
        gang = f"The gang {name}" if key == own else f"The gang must start together with {key}, which"
        if members.gang is None and "PodGroups" in inputs.missing:
            return Blocker("gang", "The gang needs a PodGroup, and koordui may not read PodGroups.", certain=False)
        if members.gang is None and key != own:
            message = f"{gang} does not exist."
        elif members.gang is None and members.queued[0].pod.labels.get(POD_GROUP_LABEL):
            message = f"The PodGroup {name} does not exist in namespace {namespace}, so the scheduler ignores its pods."
        elif members.gang is None:
            message = f"{gang} has no PodGroup, and its pods have no whole number in {MIN_AVAILABLE}."
        elif size < members.gang.min_member:
            message = f"{gang} needs {counted(members.gang.min_member, 'pod')} to start, but it has only {size:,}."
        else:
            continue
        # Another gang of the group can belong to another team.
        return Blocker("gang", message, mentions=() if key == own else (WHOLE_CLUSTER,))
    return None


def gang_too_large(key: str, needed: int, placed: int, own: bool) -> Blocker:
    gang = f"The gang {key.partition('/')[2]}" if own else f"The gang must start together with {key}, which"
    room = f"only {placed:,} can" if placed else "none can"
    message = f"{gang} needs {counted(needed, 'pod')} to start at once, but {room}."
    return Blocker("gang", message, mentions=() if own else (WHOLE_CLUSTER,))


class Diagnoser:
    """Explains why the next pod cannot start, in the present state of a simulation."""

    def __init__(self, inputs: StartInputs, simulation: NodeSimulation, usage: QuotaUsage) -> None:
        self.inputs, self.simulation, self.usage = inputs, simulation, usage
        self._claims = ClaimSearch(simulation, usage, inputs.now)

    def blockers(
        self, queued: QueuedPods, gang: GangMinimum | None = None
    ) -> tuple[list[Blocker], NodeDiagnosis | None]:
        """Pass `gang` if the pod is needed for the minimum of its gang."""
        pod = queued.pod
        if pod.node:
            rejections = filter(None, [self.simulation.kubelet_rejection(pod)])
            return [Blocker(one.code, one.message, 0, one.resources, (WHOLE_CLUSTER,)) for one in rejections], None
        if queued.nodes is None and self.simulation.can_place(pod):
            diagnosis = NodeDiagnosis(len(self.inputs.nodes.infos))
        else:
            diagnosis = self.simulation.diagnose(pod, queued.nodes)
        by_nodes = _node_blockers(diagnosis)
        if by_nodes and queued.started and not diagnosis.never_fits:
            first = "the first pod has" if queued.started == 1 else f"the first {queued.started:,} pods have"
            message = by_nodes[0].message
            by_nodes[0] = replace(by_nodes[0], message=f"Once {first} a node, {message[0].lower()}{message[1:]}")
        admission = self.usage.admission(pod) if queued.uses("ElasticQuota") else None
        if admission is None or admission.admitted:
            found = by_nodes
        elif diagnosis.never_fits or not self._exceeds_a_setting(pod, admission):
            # A runtime is low because the cluster is full, so full nodes are the nearer cause.
            found = [*by_nodes, _quota_blocker(admission)]
        else:
            found = [_quota_blocker(admission), *by_nodes]
        if not diagnosis.never_fits and (claim := self._claims.claim(queued, gang)):
            found = [_borrowed_blocker(claim, self.inputs.quotas.config), *found]
        return found, diagnosis if by_nodes else None

    def _exceeds_a_setting(self, pod: Pod, admission: PodAdmission) -> bool:
        """Whether a max or a min is too low, however large the cluster is."""
        maxes = self.usage.lineage(pod)[0].quota.max
        return not admission.shortfalls or any(
            short.check != "runtime" or short.need > maxes.get(short.resource, short.need)
            for short in admission.shortfalls
        )


def _borrowed_blocker(claim: Claim, config: KoordinatorConfig) -> Blocker:
    subject = "The gang is" if claim.together else "The pod is"
    message = (
        f"{subject} within the min of {claim.quota}, which is owed {amounts_in_words(claim.amounts)} for "
        f"{'it' if claim.together or claim.pods == 1 else f'{claim.pods:,} such pods'}. "
        f"{holders_in_words(claim.holders, config)}"
    )
    holders = sorted({holder.quota or WHOLE_CLUSTER for holder in claim.holders})
    return Blocker("borrowed", message, 0, tuple(cards_first(claim.amounts)), (claim.quota, *holders), claims=(claim,))


def _quota_blocker(admission: PodAdmission) -> Blocker:
    resources = tuple(dict.fromkeys(short.resource for short in admission.shortfalls))
    quotas = tuple(dict.fromkeys((admission.quota or "", *(short.quota for short in admission.shortfalls))))
    return Blocker("quota", admission.reason, resources=resources, mentions=quotas)


def _node_blockers(diagnosis: NodeDiagnosis) -> list[Blocker]:
    """After any main cause comes the filter that rejects the last nodes, which are the closest to taking the pod."""
    if not diagnosis.nodes:
        return [Blocker("resources", "koordui sees no nodes.", mentions=(WHOLE_CLUSTER,), certain=False)]
    if all(step.remaining for step in diagnosis.filters):
        return []
    steps = [step for step in reversed(diagnosis.filters) if step.rejected]
    steps.sort(key=lambda step: not step.main)
    return [Blocker(step.code, step.message, step.rejected, step.resources, (WHOLE_CLUSTER,)) for step in steps]
