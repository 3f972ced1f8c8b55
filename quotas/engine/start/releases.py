"""Which pods may pass koordui's gate for budgets now, and how their node selection is narrowed first.

The pods hold all the state. A pod is first narrowed and labelled, and from then on it counts against its
budgets. Only a later call, which sees that on every pod of the gang, lets them go.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.pods import Pod
from quotas.engine.admission import Shortfall
from quotas.engine.enforcement import BUDGET_GATE, NARROWED_LABEL, enforced_caps
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.node_choices import additions, narrowed
from quotas.engine.start.queue import QueuedPods
from quotas.engine.start.results import Start
from quotas.engine.start.scheduler import scheduled_units, start_pending
from quotas.engine.status import SchedulerState
from quotas.engine.workloads import Workload, group_pods


class Narrowing(Struct, frozen=True):
    """What to add to one gated pod, in one patch."""

    pod: Pod
    node_selector: dict[str, str]
    absent: tuple[str, ...]
    """The node labels for which every term of the required node affinity gets ``DoesNotExist``."""
    labels: dict[str, str]

    @property
    def narrowed(self) -> Pod:
        """The pod after the patch. It still has the gate."""
        return replace(narrowed(self.pod, self.node_selector, self.absent), labels=self.pod.labels | self.labels)


class GateRelease(Struct, frozen=True):
    """Pods that go together: one pod, or the members of a gang group."""

    pods: tuple[Pod, ...]
    narrowings: tuple[Narrowing, ...] = ()
    """Lift the gates of `pods` only if this is empty. Otherwise make these patches, and ask again."""


def releases(inputs: StartInputs, pending: Iterable[Pod], only: Iterable[Workload] | None = None) -> list[GateRelease]:
    """In the order of the queue. `inputs` must have `enforcement`, and `pending` must be every pending pod.

    Read `pending` before the sums in `inputs`. Otherwise a pod that is bound in between is in neither. With `only`,
    no other workload is decided on, but all the pending pods still count against their budgets.
    """
    pods = tuple(pending)
    if not any(BUDGET_GATE in pod.gates for pod in pods):
        return []
    # Stamps must rise even if the clock does not, because pods keep their budget in the order of their stamps.
    stamps = (stamp for pod in pods if (stamp := pod.labels.get(NARROWED_LABEL, "")).isdecimal() and len(stamp) < 20)
    labels = {NARROWED_LABEL: str(max(int(inputs.now * 1000), max(map(int, stamps), default=0) + 1))}
    units = scheduled_units(inputs.with_pending(pods), group_pods(pods) if only is None else only)
    return [release for unit in units for release in _releases_of(unit, labels)]


def _releases_of(unit: list[QueuedPods], labels: dict[str, str]) -> Iterator[GateRelease]:
    pods = tuple(pod for queued in unit for pod in queued.releasing)
    narrowings = {
        pod.key: Narrowing(pod, *additions(pod, choice.group.labels), labels)
        for queued in unit
        for pod, choice in zip(queued.releasing, queued.chosen, strict=False)
    }
    if not unit[0].gang_key:
        yield from (GateRelease((pod,), (narrowings[pod.key],) if narrowings else ()) for pod in pods)
    elif pods:
        yield GateRelease(pods, tuple(narrowings.values()))


class EnforcementPreview(Struct, frozen=True):
    over: list[Shortfall]
    """The budgets that running pods exceed already. Enforcement ends no pod, so these stay exceeded for now."""
    waiting: list[tuple[Workload, Start]]
    """The pending workloads that would wait for a budget if their pods were created again, and so got the gate."""


def preview_enforcement(
    inputs: StartInputs, decorated: SchedulerState | None, pending: Iterable[Pod]
) -> EnforcementPreview:
    """What switching enforcement on would mean. `inputs` must have `enforcement`."""
    if decorated is None:
        return EnforcementPreview([], [])
    over = [
        Shortfall("budget", name, resource, limit, used, 0)
        for name, status in decorated.statuses.items()
        for resource, limit in sorted(enforced_caps(status.quota).items())
        if (used := status.used.get(resource, 0)) > limit
    ]
    pods = tuple(map(inputs.as_created, pending))
    starts = start_pending(inputs.with_pending(pods), group_pods(pods))
    return EnforcementPreview(over, [(workload, start) for workload, start in starts if start.cause == "budget"])
