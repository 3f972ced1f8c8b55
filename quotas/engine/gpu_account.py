"""The GPU account: the cards that pods hold and wait for, by model, whatever resource name they ask with.

The scheduler charges a quota only for the names in its max, and treats each name as a resource of its own. So its
figures cannot say how many cards a team has.
"""

from collections.abc import Iterable, Mapping, Set

from msgspec import Struct

from koordui.core.constraints import NodeSelectorTerm
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod, request_of
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU_MODEL_PREFIX, add_to
from noderesources.engine.cards import PER_CARD, cards_of_pod
from noderesources.engine.records import GPU_MODEL
from quotas.engine.demand import DemandKey, demand_key, is_counted
from quotas.engine.records import BUILT_IN, ROOT, Quota
from quotas.engine.status import SchedulerState
from quotas.engine.tree import tree_id

CardsByModel = dict[str, int]
"""One card is `UNIT`. The key is a value of the Node label `GPU_MODEL`, or `UNKNOWN_MODEL`."""
UNKNOWN_MODEL = ""
"""The model of a node without the label, and of a pending pod that does not select exactly one model."""


class GpuSums(Struct, gc=False, omit_defaults=True):
    """The cards of some pods. A model with no cards is left out."""

    held: CardsByModel = {}
    """By pods on nodes."""
    waiting: CardsByModel = {}
    """What pending pods ask for."""
    non_preemptible_held: CardsByModel = {}
    non_preemptible_waiting: CardsByModel = {}


_NO_GPUS = GpuSums()


class ModelAccount(Struct, frozen=True, gc=False, array_like=True):
    model: str
    held: int = 0
    waiting: int = 0
    budget: int | None = None
    """None if the quota sets none for this model. An ancestor's budget limits it all the same."""

    @property
    def over_budget(self) -> bool:
        return self.budget is not None and self.held > self.budget


GpuAccount = list[ModelAccount]
"""In the order of `by_model`."""


class ClusterAccount(Struct, frozen=True):
    total: GpuAccount = []
    outside_quotas: GpuAccount = []
    """The part of `total` whose pods are charged to a built-in quota, or to none."""


def model_of(pod: Pod, node_labels: Mapping[str, str]) -> str:
    """The model of the pod's node or, for a pending pod, the only model that it can get."""
    if pod.node:
        return node_labels.get(GPU_MODEL, UNKNOWN_MODEL)
    if GPU_MODEL in pod.node_selector or pod.node_affinity is None:
        return pod.node_selector.get(GPU_MODEL, UNKNOWN_MODEL)
    models = {model for term in pod.node_affinity.node_selector_terms if term.valid for model in _models_of(term)}
    return models.pop() if len(models) == 1 else UNKNOWN_MODEL


def _models_of(term: NodeSelectorTerm) -> list[str]:
    """The models that the term accepts. If it does not list them, that is `UNKNOWN_MODEL`."""
    rules = [rule for rule in term.match_expressions if rule.key == GPU_MODEL]
    listed = next((rule.values for rule in rules if rule.operator == "In"), None)
    if listed is None:
        return [UNKNOWN_MODEL]
    return [model for model in listed if all(rule.accepts(model) for rule in rules)]


def sum_gpus(
    pods: Iterable[Pod], labels_by_node: Mapping[str, Mapping[str, str]], config: KoordinatorConfig, now: float
) -> GpuSums:
    sums = GpuSums()
    for pod in pods:
        if (cards := cards_of_pod(pod, request_of(pod, config))) and is_counted(pod, config, now):
            amount = {model_of(pod, labels_by_node.get(pod.node, {})): cards}
            add_to(sums.held if pod.node else sums.waiting, amount)
            if not pod.preemptible:
                add_to(sums.non_preemptible_held if pod.node else sums.non_preemptible_waiting, amount)
    return sums


def merge_gpus(parts: Iterable[GpuSums]) -> GpuSums:
    sums = GpuSums()
    for part in parts:
        add_to(sums.held, part.held)
        if part.waiting or part.non_preemptible_held:
            add_to(sums.waiting, part.waiting)
            add_to(sums.non_preemptible_held, part.non_preemptible_held)
            add_to(sums.non_preemptible_waiting, part.non_preemptible_waiting)
    return sums


def subtree_gpus(state: SchedulerState, by_key: Mapping[DemandKey, GpuSums]) -> dict[str, GpuSums]:
    """The cards of each quota and its descendants. A quota with none is left out. Do not modify the results."""
    tree, sums = state.tree, {}
    parts = grouped((tree.place(key).quota, gpus) for key, gpus in by_key.items() if gpus.held or gpus.waiting)
    for name in reversed(tree.quotas) if parts else ():
        if found := parts.get(name):
            sums[name] = found[0] if len(found) == 1 else merge_gpus(found)
            parent = tree.parents.get(name)
            # As in the scheduler, the root sums up only the default tree.
            if parent and not (parent == ROOT and tree_id(tree.quotas[name], state.config)):
                parts.setdefault(parent, []).append(sums[name])
    return sums


def gpus_by_key(
    pods: Iterable[Pod], nodes: Iterable[Node], config: KoordinatorConfig, now: float
) -> dict[DemandKey, GpuSums]:
    """For a caller that has the pods and nodes instead of their sums."""
    labels = {node.name: node.labels for node in nodes}
    by_key = grouped((demand_key(pod), pod) for pod in pods)
    return {key: sum_gpus(members, labels, config, now) for key, members in by_key.items()}


def quota_accounts(
    state: SchedulerState, sums: Mapping[str, GpuSums], decorated: SchedulerState | None
) -> dict[str, GpuAccount]:
    """The account of each quota whose subtree has cards or a budget. `sums` come from `subtree_gpus`."""
    quotas = decorated.tree.quotas if decorated and decorated.capped else {}
    budgets = {name: found for name, quota in quotas.items() if name in state.statuses and (found := _budgets(quota))}
    models = {name: set(found) for name, found in budgets.items()}
    # A quota lists the models that are budgeted below it, so that every account has all its ancestors above it.
    for name in state.tree.with_ancestors(budgets):
        if (parent := state.tree.parents.get(name, ROOT)) != ROOT:
            models.setdefault(parent, set()).update(models[name])
    return {
        name: account_of(sums.get(name, _NO_GPUS), budgets.get(name), models.get(name, ()))
        for name in sums.keys() | models.keys()
    }


def _budgets(quota: Quota) -> CardsByModel:
    caps = (item for item in quota.caps.items() if item[0].startswith(GPU_MODEL_PREFIX))
    # An annotation can name the model "", which no node has.
    return {model: cap // PER_CARD for name, cap in caps if (model := name.removeprefix(GPU_MODEL_PREFIX))}


def cluster_account(state: SchedulerState, by_key: Mapping[DemandKey, GpuSums]) -> ClusterAccount:
    used = {key: gpus for key, gpus in by_key.items() if gpus.held or gpus.waiting}
    outside = (gpus for key, gpus in used.items() if state.tree.place(key).quota in (None, *BUILT_IN))
    return ClusterAccount(account_of(merge_gpus(used.values())), account_of(merge_gpus(outside)))


def account_of(sums: GpuSums, budgets: CardsByModel | None = None, models: Iterable[str] = ()) -> GpuAccount:
    """It also lists `models`, even if they have no cards."""
    return [
        ModelAccount(model, sums.held.get(model, 0), sums.waiting.get(model, 0), (budgets or {}).get(model))
        for model in by_model({*sums.held, *sums.waiting, *models})
    ]


def total_account(accounts: Iterable[GpuAccount]) -> GpuAccount:
    """Adds up accounts that do not overlap. Budgets do not add up, so the result has none."""
    rows = [row for account in accounts for row in account]
    return account_of(merge_gpus(GpuSums({row.model: row.held}, {row.model: row.waiting}) for row in rows))


def by_model(models: Set[str]) -> list[str]:
    """Sorts by name, with `UNKNOWN_MODEL` last."""
    names = sorted(models)
    return [*names[1:], UNKNOWN_MODEL] if names and names[0] == UNKNOWN_MODEL else names


def account_json(account: GpuAccount) -> list[dict[str, object]]:
    """For REST and ``evaluate``. The amounts are numbers of cards."""
    return [
        {
            "model": row.model,
            "held": row.held / UNIT,
            "waiting": row.waiting / UNIT,
            "budget": None if row.budget is None else row.budget / UNIT,
        }
        for row in account
    ]


def totals_json(totals: ClusterAccount) -> dict[str, object]:
    return {"total": account_json(totals.total), "outside_quotas": account_json(totals.outside_quotas)}
