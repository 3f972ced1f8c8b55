"""The one judgement of a change to quotas and node policies. The console, REST and ``evaluate`` all call `assess`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from koordui.core.configmaps import SLO_CONFIG, ConfigMap
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.problems import Invalid, Problem, ValidationResult, gitops_harm
from koordui.core.resources import Resources
from noderesources.engine import preview as node_preview
from noderesources.engine.checks import check_change, unread_keys
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies, read_policies
from quotas.engine.change import Change, Plan, plan_change
from quotas.engine.change_advice import advise
from quotas.engine.demand import cluster_total
from quotas.engine.figures import State, compute
from quotas.engine.preview import FetchPods, Preview, compare
from quotas.engine.profiles import with_profiles
from quotas.engine.records import BUILT_IN, Profile, Quota
from quotas.engine.rules import Occupied
from quotas.engine.spelling import spelling_in


@dataclass(frozen=True, kw_only=True)
class ClusterState:
    """The cluster as a change finds it. Each function is called only if the change needs its answer."""

    setup: KoordinatorConfig
    now: float
    quotas: Sequence[Quota]
    """Every stored quota, with those that share a name or are being deleted."""
    occupied: Occupied
    fetch: FetchPods
    figures: Callable[[], State]
    config: Callable[[], ConfigMap | None]
    """The ConfigMap that holds the policies."""
    policies: Callable[[], Policies]
    """The policies in force. For a stored one that koord-manager refuses, that is its last good version."""
    nodes: Callable[[], Iterable[NodeInputs]]
    profiles: Callable[[], Iterable[Profile]]
    """The top quota of a profile follows the size of its nodes. Both are read only if the change can move a node."""


@dataclass(frozen=True, kw_only=True)
class ClusterChange:
    quotas: Change = field(default_factory=dict)
    policies: Mapping[str, str | None] = field(default_factory=dict)
    """The new text of each ConfigMap key, or None to remove the key."""
    restored: Collection[str] = ()
    """The keys that get back a text that the cluster once had, as in a revert. Flaws in such a text are no errors."""
    through_gitops: bool = False
    """Whether Argo CD or Flux itself makes the change, so that editing what it manages is no harm."""


@dataclass(frozen=True)
class Assessment:
    """A refused change has only its verdict."""

    verdict: ValidationResult
    plan: Plan | None = None
    quotas: Preview | None = None
    """None if the change edits no quota, and moves no cluster total that a quota limits."""
    nodes: node_preview.NodesPreview | None = None
    """None if the change leaves the ConfigMap as it is."""


def assess(present: ClusterState, change: ClusterChange, baseline: State | None = None) -> Assessment:
    """Judges the whole change. What its policies do to the nodes' allocatable carries through to the quotas.

    A caller that has already put other new objects into `present`, such as nodes or scheduler settings, gives the
    figures from before that as `baseline`. The quota preview then starts from those, and is never None.
    """
    config = present.config() if change.policies else None
    stored = config.data if config else {}
    edits = {key: text for key, text in change.policies.items() if text != stored.get(key)}
    inputs = list(present.nodes()) if edits or baseline else []
    old_nodes = new_nodes = [node_inputs.node for node_inputs in inputs]

    final = {key: text for key, text in {**stored, **edits}.items() if text is not None}
    verdict, nodes = check_change(stored, final, old_nodes, change.restored), None
    if edits and not verdict.errors:
        old = present.policies()
        nodes = node_preview.preview_policies(inputs, old, read_policies(final, old), present.setup, present.now)
        new_nodes = node_preview.nodes_after(old_nodes, nodes.changes)

    live = [quota for quota in present.quotas if not quota.observed.deleting]
    profiles = _profiles(present, live) if baseline or (nodes and nodes.changes) else []
    try:
        plan = _plan(present, with_profiles(live, profiles, new_nodes) if profiles else live, change)
    except Invalid as refusal:
        verdict.errors += refusal.problems
    if verdict.errors:
        return Assessment(ValidationResult(verdict.errors, [], [*verdict.warnings, *spelling_in(change.quotas)]))
    if profiles:
        # The profile controller soon undoes an edit of the quotas that it keeps.
        plan = replace(plan, quotas=with_profiles(plan.quotas, profiles, new_nodes))

    quotas = None
    totals = _Totals.of(old_nodes, new_nodes) if nodes and nodes.changes else _Totals({}, {})
    if baseline or change.quotas or totals.limit_any(plan.quotas):
        before = present.figures()
        after = compute(plan.quotas, before.demand, totals.applied_to(before.total), present.setup, before)
        quotas = compare(baseline or before, after, present.fetch, present.now)
    if nodes:
        verdict.extend(nodes.validation)
    if quotas:
        verdict.extend(advise(plan, quotas))
    verdict.harms += _recreations(plan)
    if not change.through_gitops:
        verdict.harms += _managed(plan, config, edits)
    edited = {edit.name for edit in plan.edits}
    verdict.harms.sort(key=lambda harm: harm.object not in edited)
    return Assessment(verdict, plan, quotas, nodes)


def _profiles(present: ClusterState, live: list[Quota]) -> list[Profile]:
    """Those whose quota exists. Making the others is no effect of this change."""
    keys = {(quota.namespace, quota.name) for quota in live}
    return [profile for profile in present.profiles() if (profile.namespace, profile.quota_name) in keys]


def _plan(present: ClusterState, live: list[Quota], change: ClusterChange) -> Plan:
    """Raises Invalid."""
    if not change.quotas:
        return Plan([], [], live)
    message = "{} was deleted, but a finalizer still holds the object. Its name is free once it is gone."
    if terminating := [
        Problem("terminating", quota.name, "name", message.format(quota.name))
        for quota in present.quotas
        if quota.observed.deleting and (spec := change.quotas.get(quota.name)) and spec.namespace == quota.namespace
    ]:
        raise Invalid(terminating)
    return plan_change(live, change.quotas, present.occupied, present.setup)


@dataclass(frozen=True)
class _Totals:
    """The sum of the nodes before and after a change of policies."""

    before: Resources
    after: Resources

    @classmethod
    def of(cls, old: Iterable[Node], new: Iterable[Node]) -> "_Totals":
        return cls(cluster_total(old), cluster_total(new))

    def limit_any(self, quotas: Iterable[Quota]) -> bool:
        """Whether one of the quotas has a max for a resource whose total moves."""
        moved = {name for name in self.before | self.after if self.before.get(name) != self.after.get(name)}
        return bool(moved) and any(quota.name not in BUILT_IN and not moved.isdisjoint(quota.max) for quota in quotas)

    def applied_to(self, total: Resources) -> Resources:
        """Adds only the difference, as `total` may have been summed a moment earlier or later than the nodes were read.

        A resource that no node lists any more is absent, which the scheduler tells apart from zero.
        """
        kept = {name: amount for name, amount in total.items() if name in self.after or name not in self.before}
        return kept | {
            name: max(total.get(name, 0) + amount - self.before.get(name, 0), 0)
            for name, amount in self.after.items()
            if amount != self.before.get(name)
        }


def _recreations(plan: Plan) -> Iterator[Problem]:
    for edit in plan.edits:
        if edit.before and edit.after and edit.creates:
            message = (
                f"To change its namespace, {edit.name} is deleted and created again. In between its pods have no quota."
            )
            yield Problem("recreated", edit.name, "namespace", message)


def _managed(plan: Plan, config: ConfigMap | None, keys: Iterable[str]) -> list[Problem]:
    """One harm for each edited quota or policy that a GitOps tool would put back."""
    managed = [(edit.before.observed.gitops, edit.name) for edit in plan.edits if edit.before]
    if config:
        kinds = unread_keys(config.data) | {key: kind for kind, key in CONFIG_KEYS.items()}
        managed += ((config.gitops, kinds.get(key, SLO_CONFIG)) for key in keys)
    return [gitops_harm(tool, name) for tool, name in dict.fromkeys(managed) if tool]
