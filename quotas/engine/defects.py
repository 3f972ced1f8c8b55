"""Finds what is wrong with the stored quotas. The webhook can be bypassed, so any of its rules may be broken."""

from collections.abc import Iterable, Iterator

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import WHOLE_CLUSTER, Problem
from koordui.core.wording import listed
from quotas.engine.records import ROOT, Quota
from quotas.engine.tree import cycle_members
from quotas.engine.webhook import PodLocations, QuotaTopology, WebhookRules, cycle_error, malformed_annotation


def defects(quotas: Iterable[Quota], config: KoordinatorConfig) -> list[Problem]:
    """Missing parents, cycles, duplicate names, malformed annotations and broken rules, sorted by quota."""
    topology = QuotaTopology(quotas)
    rules = WebhookRules(topology, PodLocations(), config)
    problems = [
        *_duplicate_names(topology),
        *(cycle_error(topology.quotas[name]) for name in cycle_members(topology.parents)),
    ]
    for quota in topology.quotas.values():
        problems += _malformed_annotations(quota)
        problems += rules.own_values(quota)
        problems += rules.namespaces(quota)
        problems += rules.under_parent(quota)
        if quota.name != ROOT and topology.children[quota.name]:
            problems += rules.children_min(quota)
    return sorted(dict.fromkeys(problems), key=lambda problem: (problem.object, problem.code, problem.field))


def _duplicate_names(topology: QuotaTopology) -> Iterator[Problem]:
    for name, duplicates in topology.duplicates.items():
        keys = sorted(f"{quota.namespace}/{name}" for quota in duplicates)
        message = (
            f"{len(keys)} quotas are named {name} ({listed(keys)}), and the scheduler follows whichever was written "
            f"last. Keep one and delete the rest. To delete one, give its namespace too, as in {keys[-1]}."
        )
        yield Problem("duplicate_name", name, "name", message, (WHOLE_CLUSTER,))


def _malformed_annotations(quota: Quota) -> Iterator[Problem]:
    yield from (malformed_annotation(quota, key) for key in quota.malformed)
    for key in quota.observed.malformed:
        message = (
            f"The annotation {key}, which Koordinator writes on {quota.name}, cannot be parsed, so the value that "
            f"Koordinator reports there is out of date. "
            "To remove the annotation, save the quota, even with no changes."
        )
        yield Problem("malformed_status", quota.name, "", message)
