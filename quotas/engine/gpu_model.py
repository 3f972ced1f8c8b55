"""The ``gpu-model`` decorator, which counts GPUs by model against each quota's budgets.

It is always on, so it must be cheap. Unless a plug-in is on too, the reconciler does not run its hooks on every pod.
`with_models` and `with_budgets` give the same results from the sums of the GPU account.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from koordui.core.capabilities import Capability
from koordui.core.nodes import Node
from koordui.core.pods import Pod, PodRequest
from koordui.core.resources import GPU_MODEL_PREFIX, Resources, mask, total
from noderesources.engine.cards import CARD_NAMES, PER_CARD, cards_of, cards_of_pod
from noderesources.engine.records import GPU_MODEL
from quotas.engine.decorators import Decorator
from quotas.engine.demand import Demand
from quotas.engine.gpu_account import CardsByModel, GpuSums, model_of
from quotas.engine.records import BUDGETS, Quota, resource_annotation
from quotas.engine.status import QuotaStatus, SchedulerState


class GpuModel(Decorator):
    """Adds a resource for each model, counted in hundredths of a card as ``koordinator.sh/gpu`` is."""

    def decorate_node(self, node: Node) -> Node:
        if not (model := node.labels.get(GPU_MODEL)):
            return node
        return replace(node, allocatable=_with_model(node.allocatable, model, cards_of(node.allocatable)))

    def decorate_pod(self, pod: Pod, node_labels: Mapping[str, str]) -> Pod:
        asks_for_cards = pod.replaced or not CARD_NAMES.isdisjoint(pod.request.containers)
        if not (asks_for_cards and (model := model_of(pod, node_labels))):
            return pod

        def decorated(request: PodRequest) -> PodRequest:
            return request.rewritten(lambda amounts: _with_model(amounts, model, cards_of_pod(pod, amounts)))

        return replace(pod, request=decorated(pod.request), replaced=pod.replaced and decorated(pod.replaced))

    def decorate_quota(self, quota: Quota) -> Quota:
        caps = {GPU_MODEL_PREFIX + model: cards * PER_CARD for model, cards in budgets(quota).items()}
        return replace(quota, caps=quota.caps | caps) if caps else quota


def budgets(quota: Quota) -> Resources:
    """The budget for each GPU model, as an amount of cards. A malformed annotation sets no budgets."""
    text = quota.spec.annotations.get(BUDGETS)
    return resource_annotation(text) if text and BUDGETS not in quota.malformed else {}


def has_budgets(quotas: Iterable[Quota]) -> bool:
    return any(map(budgets, quotas))


def with_models(demand: Demand, gpus: GpuSums) -> Demand:
    """The sums of the same pods after `GpuModel.decorate_pod`."""
    if not (gpus.held or gpus.waiting):
        return demand
    request, used = _model_resources(gpus.held, gpus.waiting)
    non_preemptible_request, non_preemptible_used = _model_resources(
        gpus.non_preemptible_held, gpus.non_preemptible_waiting
    )
    return replace(
        demand,
        request=demand.request | request,
        used=demand.used | used,
        non_preemptible_request=demand.non_preemptible_request | non_preemptible_request,
        non_preemptible_used=demand.non_preemptible_used | non_preemptible_used,
    )


def changes_runtimes(state: SchedulerState) -> bool:
    """Whether the models' resources can take part in sharing. If so, `with_budgets` does not apply."""
    names = {name for quota in state.tree.quotas.values() for limits in (quota.min, quota.max) for name in limits}
    return state.config.guarantee_usage or any(name.startswith(GPU_MODEL_PREFIX) for name in names)


def with_budgets(
    state: SchedulerState, quotas: Mapping[str, Quota], sums: Mapping[str, GpuSums], demand: list[Demand]
) -> SchedulerState:
    """What `compute` gives for the objects that `GpuModel` has decorated, without computing the tree again.

    `quotas` are the decorated ones that have budgets, `sums` come from `subtree_gpus`, and `demand` from `with_models`.
    """
    capped = {resource: 0 for quota in quotas.values() for resource in quota.caps}
    counted = capped if state.config.scheduler.has(Capability.COUNTS_ONLY_MAX_KEYS) else None
    statuses = state.statuses | {name: _charged(state.statuses[name], gpus, counted) for name, gpus in sums.items()}
    statuses |= {name: replace(statuses[name], quota=quota) for name, quota in quotas.items()}
    tree = replace(state.tree, quotas={**state.tree.quotas, **quotas})
    return replace(state, tree=tree, demand=demand, statuses=statuses, capped=capped)


def _charged(status: QuotaStatus, gpus: GpuSums, counted: Resources | None) -> QuotaStatus:
    request, used = _model_resources(gpus.held, gpus.waiting, counted)
    if not request:
        return status
    charged = replace(
        status,
        child_request=status.child_request | request,
        request=status.request | request,
        limited=status.limited | request,
        used=status.used | used,
    )
    if gpus.non_preemptible_held or gpus.non_preemptible_waiting:
        request, used = _model_resources(gpus.non_preemptible_held, gpus.non_preemptible_waiting, counted)
        charged.non_preemptible_request = status.non_preemptible_request | request
        charged.non_preemptible_used = status.non_preemptible_used | used
    return charged


def _model_resources(
    held: CardsByModel, waiting: CardsByModel, counted: Resources | None = None
) -> tuple[Resources, Resources]:
    """What the pods request and what they use of the models' resources, or of those that are `counted`."""
    used = _as_resources(held, counted)
    return total((used, _as_resources(waiting, counted))) if waiting else used, used


def _as_resources(cards: CardsByModel, counted: Resources | None) -> Resources:
    amounts = {GPU_MODEL_PREFIX + model: amount * PER_CARD for model, amount in cards.items() if model}
    return amounts if counted is None else mask(amounts, counted)


def _with_model(resources: Resources, model: str, cards: int) -> Resources:
    return resources | _as_resources({model: cards}, None) if cards else resources
