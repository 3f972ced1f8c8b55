"""The ``gpu-model`` decorator, which counts GPUs by model against each quota's budgets."""

from collections.abc import Mapping

from msgspec.structs import replace

from koordui.core.nodes import Node
from koordui.core.pods import Pod, PodRequest
from koordui.core.quantity import UNIT
from koordui.core.resources import GPU, GPU_MODEL_PREFIX, Resources, with_current_names
from quotas.engine.decorators import Decorator
from quotas.engine.records import BUDGETS, Quota, resource_annotation

MODEL_LABEL = "node.koordinator.sh/gpu-model"
_PER_CARD = 100
_GPU_SHARE_RESOURCES = (GPU, "koordinator.sh/gpu-core", "koordinator.sh/gpu-memory-ratio")


class GpuModel(Decorator):
    """Adds a resource for each model, counted in hundredths of a card as ``koordinator.sh/gpu`` is."""

    def decorate_node(self, node: Node) -> Node:
        model = node.labels.get(MODEL_LABEL)
        return replace(node, allocatable=_with_model(with_current_names(node.allocatable), model)) if model else node

    def decorate_pod(self, pod: Pod, node_labels: Mapping[str, str]) -> Pod:
        model = (node_labels if pod.node else pod.node_selector).get(MODEL_LABEL)
        if not model:
            return pod

        def decorated(request: PodRequest) -> PodRequest:
            return replace(request, containers=_with_model(request.containers, model))

        return replace(pod, request=decorated(pod.request), replaced=pod.replaced and decorated(pod.replaced))

    def decorate_quota(self, quota: Quota) -> Quota:
        caps = {GPU_MODEL_PREFIX + model: cards * _PER_CARD for model, cards in budgets(quota).items()}
        return replace(quota, caps=quota.caps | caps) if caps else quota


def budgets(quota: Quota) -> Resources:
    """The budget for each GPU model, as an amount of cards. A malformed annotation sets no budgets."""
    return {} if BUDGETS in quota.malformed else resource_annotation(quota.spec.annotations.get(BUDGETS, ""))


def _with_model(resources: Resources, model: str) -> Resources:
    # These resources describe the same cards, so take the largest and not the sum.
    share = max(
        resources.get("nvidia.com/gpu", 0) * _PER_CARD, *(resources.get(name, 0) for name in _GPU_SHARE_RESOURCES)
    )
    if not share and resources.get("koordinator.sh/gpu-memory"):
        # Bytes do not say what part of a card they are, so each card they touch counts in full.
        share = resources.get("koordinator.sh/gpu.shared", UNIT) * _PER_CARD
    return resources | {GPU_MODEL_PREFIX + model: share} if share else resources
