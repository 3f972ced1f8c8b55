"""What would change in a cluster under a newer release of Koordinator, with the same objects."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Struct

from koordui.core.capabilities import KNOWN_RELEASES, SCHEDULER_CAPABILITIES, Capability
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Problem
from noderesources.engine.checks import policy_differences
from noderesources.engine.policies import read_policies
from noderesources.engine.preview import NodesPreview, preview_release
from quotas.engine.assessment import Assessment, ClusterChange, ClusterState, assess
from quotas.engine.plan import ChangePlan
from quotas.engine.preview import QuotaImpact
from quotas.engine.webhook import QuotaTopology, WebhookRules


class OptionChange(Struct, frozen=True):
    """A feature gate or scheduler argument that has another effect after the upgrade."""

    name: str
    before: bool
    after: bool
    message: str


class BehaviourChange(Struct, frozen=True):
    release: str
    """The release that brings the change."""
    message: str


class ReleaseDifferences(Struct, frozen=True):
    """What an upgrade changes besides amounts and pods. REST and ``evaluate`` return it as it is."""

    scheduler_version: str
    manager_version: str
    to: str
    policies: list[Problem]
    """The stored policies and settings that koord-manager reads differently."""
    refused_edits: list[Problem]
    """Why the webhook would refuse to edit quotas that it accepts now."""
    options: list[OptionChange]
    behaviours: list[BehaviourChange]


@dataclass(frozen=True)
class UpgradeImpact:
    differences: ReleaseDifferences
    assessment: Assessment
    plan: ChangePlan
    """It has no steps. Its quotas include what the profile controller makes of the new allocatable."""
    quotas: QuotaImpact
    nodes: NodesPreview


def assess_upgrade(present: ClusterState, upgraded: ClusterState) -> UpgradeImpact:
    """`upgraded` has the same objects as `present`, and the configuration from `KoordinatorConfig.upgraded`."""
    old, new = present.config, upgraded.config
    data = config_map.data if (config_map := present.slo_config()) else {}
    # An upgrade restarts koord-manager, which then forgets the last valid version of a policy that it refuses.
    old_policies, new_policies = present.policies(), read_policies(data, new.manager)
    nodes = preview_release(present.nodes(), old_policies, new_policies, old, new, present.now)
    assessment = assess(upgraded, ClusterChange(), present.scheduler_state(), present.start_inputs, nodes)
    assert assessment.plan and assessment.quotas

    policies = policy_differences(data, old_policies, new_policies)
    assessment.validation.harms[:0] = policies.harms
    if old.approximation:
        assessment.validation.warnings.insert(0, Problem("unknown_release", "", "", old.approximation))
    differences = ReleaseDifferences(
        scheduler_version=old.scheduler.version,
        manager_version=old.manager.version,
        to=new.version,
        policies=[*policies.harms, *policies.warnings],
        refused_edits=list(_refused_edits(present, new)),
        options=list(_option_changes(old, new)),
        behaviours=_behaviour_changes(old, new),
    )
    return UpgradeImpact(differences, assessment, assessment.plan, assessment.quotas, nodes)


def _refused_edits(present: ClusterState, new: KoordinatorConfig) -> Iterator[Problem]:
    """The webhook checks the whole quota on any edit of its limits, parent or namespaces."""
    topology = QuotaTopology(quota for quota in present.quotas if not quota.observed.deleting)
    old_rules, new_rules = (WebhookRules(topology, present.pod_locations, config) for config in (present.config, new))
    for _, quota in sorted(topology.quotas.items()):
        problems = list(new_rules.write(quota, quota, quota.namespaces))
        if problems and not any(old_rules.write(quota, quota, quota.namespaces)):
            yield from problems


def _option_changes(old: KoordinatorConfig, new: KoordinatorConfig) -> Iterator[OptionChange]:
    before, defaults = old.in_effect.options(), KoordinatorConfig(version=new.version).options()
    for name, after in new.in_effect.options().items():
        if isinstance(after, bool) and after != before[name]:
            now, then = ("off", "on") if after else ("on", "off")
            message = f"{name} is {now} now, and is {then} by default in {new.version}."
            if after != defaults[name]:
                message = f"{name} is set to {then}. That has no effect now, and takes effect in {new.version}."
            yield OptionChange(name, before[name], after, message)


def _behaviour_changes(old: KoordinatorConfig, new: KoordinatorConfig) -> list[BehaviourChange]:
    changes = []
    for capability in Capability:
        present = old.scheduler if capability in SCHEDULER_CAPABILITIES else old.manager
        if present.has(capability) == new.scheduler.has(capability):
            continue
        if new.scheduler.has(capability):
            changes.append(BehaviourChange(capability.since, capability.description))
        else:
            changes.append(BehaviourChange(capability.until, capability.ending))
    return sorted(changes, key=lambda change: KNOWN_RELEASES.index(change.release))
