"""Enforced budgets: which new pods get koordui's scheduling gate, and the marks that it leaves on them.

`quotas.engine.start.releases` decides when the gate is lifted.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.pods import Pod
from koordui.core.resources import GPU_MODEL_PREFIX, Resources
from noderesources.engine.cards import cards_of
from quotas.engine.decorators import Decorators
from quotas.engine.demand import Demand
from quotas.engine.records import DEFAULT, ROOT, SYSTEM, Quota
from quotas.engine.status import SchedulerState
from quotas.engine.tree import QuotaTree, with_descendants

POLICY_NAME = "koordui-budgets"
"""Of the MutatingAdmissionPolicy that adds the gate, and of its binding."""
BUDGET_GATE = "koordui/budget"
NARROWED_LABEL = "koordui/narrowed"
"""A pending pod with this label counts against its budgets. The value is when it got it, in ms since the epoch."""
EXEMPT_NAMESPACES = ("koordinator-system", "kube-system")
"""The cluster must be able to start these pods while koordui is away."""


class Enforcement(Struct, frozen=True):
    """What the start engine needs to keep pods within the caps that decorators set."""

    decorators: Decorators
    demand: list[Demand]
    """The sums of the decorated pods."""
    pending: tuple[Pod, ...] | None = None
    """Every pending pod. With None, they are fetched when they are needed."""


class Keys(Struct, frozen=True):
    """Pods with one of these quota labels, and pods without a quota label in one of these namespaces."""

    labels: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    inverted: bool = False
    """Whether it means all the other pods. That is needed when the default quota has a cap."""

    def __bool__(self) -> bool:
        return bool(self.inverted or self.labels or self.namespaces)


class BudgetedKeys(Struct, frozen=True):
    """The new pods that get the gate, unless they have a nodeName or are in one of `EXEMPT_NAMESPACES`."""

    gpu_pods: Keys = Keys()
    """These get it if they ask for a GPU."""
    all_pods: Keys = Keys()
    """These get it whatever they ask for, because a plug-in caps something other than a GPU model."""


def budgeted_keys(decorated: SchedulerState | None) -> BudgetedKeys:
    if decorated is None:
        return BudgetedKeys()
    tree = decorated.tree
    capped = {name: caps for name, quota in tree.quotas.items() if quota.caps and (caps := enforced_caps(quota))}
    by_plugins = [name for name, caps in capped.items() if not _only_models(caps)]
    return BudgetedKeys(_keys_below(tree, capped), _keys_below(tree, by_plugins))


def _keys_below(tree: QuotaTree, tops: Iterable[str]) -> Keys:
    below = set(with_descendants(tops, tree.children))
    inverted = tree.fallback in below
    labels = (name for name in tree.quotas if (name in below) != inverted)
    namespaces = (name for name, placement in tree.by_namespace.items() if (placement.quota in below) != inverted)
    return Keys(tuple(sorted(labels)), tuple(sorted(namespaces)), inverted)


def enforced_caps(decorated: Quota) -> Resources:
    """A plug-in may cap every quota that it is given, but the system's pods are never held back.

    The default quota has every pod that belongs to no team, such as koordui's own and its database's. If those got the
    gate, nothing could lift it after a restart. So only its GPU budgets are enforced.
    """
    if decorated.name == DEFAULT:
        return {resource: cap for resource, cap in decorated.caps.items() if resource.startswith(GPU_MODEL_PREFIX)}
    return {} if decorated.name in (ROOT, SYSTEM) else decorated.caps


def gets_gate(pod: Pod, capped: Collection[str]) -> bool:
    """The rule of `budgeted_keys` for one new pod, whose quota and ancestors cap these resources."""
    if not capped or pod.node or pod.namespace in EXEMPT_NAMESPACES:
        return False
    return not _only_models(capped) or bool(cards_of(pod.request.containers))


def as_created(pod: Pod, tree: QuotaTree, decorators: Decorators) -> Pod:
    """The pod as the policy leaves it when it is created."""
    lineage = tree.lineage(quota) if (quota := tree.quota_of(pod)) else []
    capped = {resource for name in lineage for resource in enforced_caps(decorators.quota(tree.quotas[name]))}
    pod = replace(pod, labels={key: value for key, value in pod.labels.items() if key != NARROWED_LABEL})
    if BUDGET_GATE in pod.gates or not gets_gate(pod, capped):
        return pod
    return replace(pod, gated=True, gates=(*pod.gates, BUDGET_GATE))


def _only_models(resources: Iterable[str]) -> bool:
    return all(resource.startswith(GPU_MODEL_PREFIX) for resource in resources)


def without_gate(pod: Pod) -> Pod:
    if BUDGET_GATE not in pod.gates:
        return pod
    gates = tuple(gate for gate in pod.gates if gate != BUDGET_GATE)
    return replace(pod, gated=bool(gates), gates=gates)
