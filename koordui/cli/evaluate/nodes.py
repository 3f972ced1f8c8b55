"""Calculates each node's resources, and notes eviction risk, pinned cores and unhealthy GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass

from koordui.cli.evaluate.objects import ObjectStore
from koordui.core.koordinator_config import KoordinatorConfig
from noderesources.engine.calculation import NodeValues, calculate_node
from noderesources.engine.cpu_pinning import PinnedPod, pinned_pods, pinning_note
from noderesources.engine.eviction import EvictionRisk, eviction_risk, read_thresholds
from noderesources.engine.gpus import GpuCard, gpu_inventory, health_note
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import read_policies
from noderesources.engine.records import DEVICE


@dataclass(frozen=True)
class EvaluatedNode:
    values: NodeValues
    eviction: EvictionRisk | None
    pinned: list[PinnedPod]
    unhealthy: list[GpuCard]

    @property
    def notes(self) -> list[str]:
        notes = [self.eviction.message if self.eviction else "", pinning_note(self.pinned, self.values)]
        return [*filter(None, notes), *map(health_note, self.unhealthy)]


def evaluate_nodes(
    objects: ObjectStore, nodes: Iterable[NodeInputs], config: KoordinatorConfig, now: float
) -> dict[str, EvaluatedNode]:
    data, pods_by_node = objects.policy_data(), objects.pods_by_node()
    policies, thresholds = read_policies(data, config.manager), read_thresholds(data)
    evaluated = {}
    for inputs in nodes:
        node, values = inputs.node, calculate_node(inputs, policies, config, now)
        evaluated[node.name] = EvaluatedNode(
            values,
            eviction_risk(inputs, thresholds, policies, now),
            pinned_pods(node, pods_by_node.get(node.name, ()), values),
            [
                card
                for card in gpu_inventory(inputs, objects.get(DEVICE, node.name), config.manager).cards
                if not card.healthy
            ],
        )
    return evaluated
