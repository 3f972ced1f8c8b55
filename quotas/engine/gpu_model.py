"""The ``gpu-model`` decorator, which counts GPUs by model against each quota's budgets."""

from collections.abc import Mapping

from msgspec.structs import replace

from koordui.core.nodes import Node
from koordui.core.pods import Pod, PodRequest
from koordui.core.resources import GPU_MODEL_PREFIX, Resources
from noderesources.engine.cards import CARD_NAMES, PER_CARD, cards_of, cards_of_pod
from noderesources.engine.records import GPU_MODEL
from quotas.engine.decorators import Decorator
from quotas.engine.gpu_account import model_of
from quotas.engine.records import BUDGETS, Quota, resource_annotation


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
    return {} if BUDGETS in quota.malformed else resource_annotation(quota.spec.annotations.get(BUDGETS, ""))


def _with_model(resources: Resources, model: str, cards: int) -> Resources:
    return resources | {GPU_MODEL_PREFIX + model: cards * PER_CARD} if cards else resources
