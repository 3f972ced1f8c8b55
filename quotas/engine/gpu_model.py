"""The ``gpu-model`` decorator, which counts GPUs by model against each quota's budgets."""

from collections.abc import Mapping

from msgspec.structs import replace

from koordui.core.nodes import Node
from koordui.core.pods import Pod, PodRequest
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, GPU_MODEL_PREFIX, Resources, with_current_names
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from noderesources.engine.records import GPU_MODEL
from quotas.engine.decorators import Decorator
from quotas.engine.records import BUDGETS, Quota, resource_annotation

_PER_CARD = 100


class GpuModel(Decorator):
    """Adds a resource for each model, counted in hundredths of a card as ``koordinator.sh/gpu`` is."""

    def decorate_node(self, node: Node) -> Node:
        model = node.labels.get(GPU_MODEL)
        return replace(node, allocatable=_with_model(with_current_names(node.allocatable), model)) if model else node

    def decorate_pod(self, pod: Pod, node_labels: Mapping[str, str]) -> Pod:
        model = (node_labels if pod.node else pod.node_selector).get(GPU_MODEL)
        if not model:
            return pod

        def decorated(request: PodRequest) -> PodRequest:
            return request.rewritten(lambda amounts: _with_model(amounts, model))

        return replace(pod, request=decorated(pod.request), replaced=pod.replaced and decorated(pod.replaced))

    def decorate_quota(self, quota: Quota) -> Quota:
        caps = {GPU_MODEL_PREFIX + model: cards * _PER_CARD for model, cards in budgets(quota).items()}
        return replace(quota, caps=quota.caps | caps) if caps else quota


def budgets(quota: Quota) -> Resources:
    """The budget for each GPU model, as an amount of cards. A malformed annotation sets no budgets."""
    return {} if BUDGETS in quota.malformed else resource_annotation(quota.spec.annotations.get(BUDGETS, ""))


def _with_model(resources: Resources, model: str) -> Resources:
    # These resources describe the same cards, so take the largest and not the sum.
    shares = (resources.get(name, 0) for name in (GPU, GPU_CORE, GPU_MEMORY_RATIO))
    share = max(resources.get(PLUGIN_GPU, 0) * _PER_CARD, *shares)
    if not share and resources.get(GPU_MEMORY):
        # Bytes do not say what part of a card they are, so each card they touch counts in full.
        share = resources.get(GPU_SHARED, UNIT) * _PER_CARD
    return resources | {GPU_MODEL_PREFIX + model: share} if share else resources
