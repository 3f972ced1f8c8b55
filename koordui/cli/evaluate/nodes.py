"""Each node as it settles, with what its figures do not tell: eviction, pinned cores and unhealthy GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass

from koordui.cli.evaluate.objects import Objects
from koordui.core.setup import KoordinatorConfig
from noderesources.engine.eviction import Eviction, eviction, read_thresholds
from noderesources.engine.gpus import Gpu, gpu_inventory, health_note
from noderesources.engine.inputs import Inputs
from noderesources.engine.pinning import Pinned, pinned_pods, pinning_note
from noderesources.engine.policies import read_policies
from noderesources.engine.records import DEVICE
from noderesources.engine.settle import Result, settle


@dataclass(frozen=True)
class SettledNode:
    result: Result
    eviction: Eviction | None
    pinned: list[Pinned]
    unhealthy: list[Gpu]

    @property
    def notes(self) -> list[str]:
        notes = [self.eviction.message if self.eviction else "", pinning_note(self.pinned, self.result)]
        return [*filter(None, notes), *map(health_note, self.unhealthy)]


def settle_nodes(
    objects: Objects, nodes: Iterable[Inputs], setup: KoordinatorConfig, now: float
) -> dict[str, SettledNode]:
    data, bound = objects.policy_data(), objects.pods_by_node()
    policies, thresholds = read_policies(data), read_thresholds(data)
    settled = {}
    for inputs in nodes:
        node, result = inputs.node, settle(inputs, policies, setup, now)
        settled[node.name] = SettledNode(
            result,
            eviction(inputs, thresholds, policies, now),
            pinned_pods(node, bound.get(node.name, ()), result),
            [card for card in gpu_inventory(inputs, objects.get(DEVICE, node.name)).cards if not card.healthy],
        )
    return settled
