"""What is wrong with the quotas as they are stored. The webhook can be bypassed, so any rule may be broken."""

from collections.abc import Iterable, Iterator

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.wording import listed
from quotas.engine.records import ROOT, Quota
from quotas.engine.tree import cycle_members
from quotas.engine.webhook import PodLocations, QuotaTopology, WebhookRules, cycle, malformed


def defects(quotas: Iterable[Quota], setup: KoordinatorConfig) -> list[Problem]:
    """Orphans, cycles, duplicate names, malformed annotations and broken rules, by quota. A change can repair each."""
    topology = QuotaTopology(quotas)
    rules = WebhookRules(topology, PodLocations(), setup)
    problems = [*_duplicates(topology), *(cycle(topology.quotas[name]) for name in cycle_members(topology.parents))]
    for quota in topology.quotas.values():
        problems += _annotations(quota)
        problems += rules.own_values(quota)
        problems += rules.namespaces(quota)
        problems += rules.under_parent(quota)
        if quota.name != ROOT and topology.children[quota.name]:
            problems += rules.children_min(quota)
    return sorted(dict.fromkeys(problems), key=lambda problem: (problem.object, problem.code, problem.field))


def _duplicates(topology: QuotaTopology) -> Iterator[Problem]:
    for name, twins in topology.twins.items():
        keys = sorted(f"{twin.namespace}/{name}" for twin in twins)
        message = (
            f"{len(keys)} quotas are named {name} ({listed(keys)}), and the scheduler follows whichever was written "
            f"last. Keep one and delete the rest, naming each with its namespace, as in {keys[-1]}."
        )
        yield Problem("duplicate_name", name, "name", message, (WHOLE_CLUSTER,))


def _annotations(quota: Quota) -> Iterator[Problem]:
    yield from (malformed(quota, key) for key in quota.malformed)
    for key in quota.observed.malformed:
        message = (
            f"Koordinator's own annotation {key} on {quota.name} does not parse, so its figures there are stale. "
            "Save the quota, even unchanged, to remove the annotation."
        )
        yield Problem("malformed_status", quota.name, "", message)
