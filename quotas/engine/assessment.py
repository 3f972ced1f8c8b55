"""The one judgement of a change to quotas and node policies. The console, REST and ``evaluate`` all call `assess`."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from koordui.core.configmaps import SLO_CONFIG, ConfigMap
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.problems import WHOLE_CLUSTER, Invalid, Problem, ValidationResult, gitops_harm
from koordui.core.quantity import format_quantity
from koordui.core.resources import Resources, parse_resources
from koordui.core.wording import counted
from noderesources.engine import preview as node_preview
from noderesources.engine.checks import check_change, unread_keys
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies, read_policies
from quotas.engine import records
from quotas.engine.amounts import format_amounts
from quotas.engine.demand import DemandKey, cluster_total
from quotas.engine.plan import ChangePlan, SpecChanges, plan_change
from quotas.engine.preview import PodSelection, QuotaImpact, compare
from quotas.engine.profiles import with_profiles
from quotas.engine.records import BUILT_IN, DEFAULT, ROOT, Quota, QuotaProfile
from quotas.engine.status import SchedulerState, compute
from quotas.engine.typos import typos_in_quota, typos_in_specs
from quotas.engine.webhook import PodLocations, is_forced

Problems = Iterator[Problem]


def advise(plan: ChangePlan, preview: QuotaImpact) -> ValidationResult:
    """The harms of the preview, and the warnings. `preview` is that of `plan.quotas`."""
    state = preview.after
    written = {edit.name: edit.after for edit in plan.edits if edit.after and edit.name in state.tree.quotas}
    verdict = ValidationResult(harms=list(preview.harms))
    for quota in written.values():
        verdict.warnings += _max_above_parent(state, quota)
        for check in (_no_weight, typos_in_quota, _forced, _profile_owned):
            verdict.warnings += check(quota)
    verdict.warnings += _top_mins(state, written)
    verdict.warnings += _captures(preview)
    verdict.warnings += uncapped_gpus(state, written)
    verdict.warnings += _dips(plan)
    verdict.warnings += _namesakes(plan, state)
    verdict.warnings = list(dict.fromkeys(verdict.warnings))
    return verdict


def _max_above_parent(state: SchedulerState, quota: Quota) -> Problems:
    tree = state.tree
    for name in (quota.name, *tree.children.get(quota.name, ())):
        child, parent = tree.quotas[name], tree.quotas[tree.parents.get(name, ROOT)]
        for key, amount in child.max.items():
            if amount > parent.max.get(key, amount):
                own, above = format_amounts(key, amount, parent.max[key])
                message = (
                    f"The {key} max of {name} ({own}) is above that of {parent.name} ({above}), which binds first."
                )
                yield Problem("max_above_parent", name, f"max.{key}", message, (parent.name,))


def _no_weight(quota: Quota) -> Problems:
    if any(quota.shared_weight.values()):
        for key, amount in quota.max.items():
            if not quota.shared_weight.get(key) and amount > quota.min.get(key, 0):
                message = f"{quota.name} has no shared weight for {key}, so it can never borrow any. Give it one."
                yield Problem("no_shared_weight", quota.name, f"shared_weight.{key}", message)


def _forced(quota: Quota) -> Problems:
    if is_forced(quota) and not quota.is_root:
        message = (
            f"{quota.name} has the label {records.ALLOW_FORCE_UPDATE}, so its min is not checked against its parent "
            "or its children. If it overfills a parent, the webhook refuses edits of its siblings."
        )
        yield Problem("forced", quota.name, "min", message)


def _profile_owned(quota: Quota) -> Problems:
    if profile := quota.spec.labels.get(records.PROFILE):
        message = f"The min and max of {quota.name} follow the profile {profile}, and an edit of them is soon undone."
        yield Problem("profile_managed", quota.name, "", message)


def _top_mins(state: SchedulerState, written: dict[str, Quota]) -> Problems:
    """Says nothing without nodes: then the size of the cluster is unknown."""
    if not state.total:
        return
    pool = state.top_pools[""]
    mins = {name: state.tree.quotas[name].min for name in pool.members if name not in BUILT_IN}
    for key in pool.resources:
        promised, size = sum(least.get(key, 0) for least in mins.values()), state.total.get(key, 0)
        culprit = next((name for name in mins if name in written and mins[name].get(key)), None)
        if culprit and promised > size:
            total, have = format_amounts(key, promised, size)
            message = f"The top-level mins add up to {total} of {key}, and the cluster has {have}. Not all can be met."
            yield Problem("min_above_cluster", culprit, f"min.{key}", message, (WHOLE_CLUSTER,))


def _captures(preview: QuotaImpact) -> Problems:
    for remap in preview.reassignments:
        if remap.after and remap.after != DEFAULT and not remap.label:
            source = f", which are in {remap.before} now" if remap.before else ""
            message = f"{remap.after} would capture namespace {remap.namespace} and its {counted(remap.pods, 'pod')}"
            owner = remap.before or WHOLE_CLUSTER
            yield Problem("captures_namespace", remap.after, "namespaces", f"{message}{source}.", (owner,))


def uncapped_gpus(state: SchedulerState, written: dict[str, Quota]) -> Problems:
    for demand in state.demand if written else ():
        if quota := written.get(state.tree.place(demand.key).quota or ""):
            for key, amount in demand.request.items():
                if amount and "gpu" in key and key not in quota.max:
                    message = f"Pods of {quota.name} request {key}, which it neither counts nor limits. Give it a max."
                    yield Problem("uncapped_gpu", quota.name, f"max.{key}", message)


def _dips(plan: ChangePlan) -> Problems:
    """A quota whose min is, between two steps, below both the one it has and the one it gets."""
    first = {step.name: step.before for step in reversed(plan.steps)}
    last = {step.name: step.after for step in plan.steps}
    for step in plan.steps:
        start, end = first[step.name], last[step.name]
        if start and end and step.after and step.after is not end:
            was, interim, final = parse_resources(start.min), parse_resources(step.after.min), parse_resources(end.min)
            for key in sorted(was.keys() & final.keys()):
                if (low := interim.get(key, 0)) < min(was[key], final[key]):
                    message = (
                        f"For a moment the {key} min of {step.name} is {format_quantity(low, key)}, because a new parent can "
                        "grow only after the old one has shrunk. A later step restores it."
                    )
                    yield Problem("min_dips", step.name, f"min.{key}", message)


def _namesakes(plan: ChangePlan, state: SchedulerState) -> Problems:
    for edit in plan.edits:
        if edit.after is None and edit.name in state.tree.quotas:
            message = (
                f"Koordinator forgets the name {edit.name} when either of its quotas is deleted. "
                "Restart koord-manager and koord-scheduler afterwards."
            )
            yield Problem("restart_needed", edit.name, "", message)


class ClusterState(Protocol):
    """The cluster before a change. The methods can be slow, so `assess` calls only those that the change needs."""

    setup: KoordinatorConfig
    now: float
    quotas: list[Quota]
    """Every stored quota, including those that share a name or are being deleted."""
    pod_locations: PodLocations

    def pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> Iterable[Pod]:
        """The pending or the assigned pods with these namespaces and quota labels. Extra pods are ignored."""

    def scheduler_state(self) -> SchedulerState: ...

    def slo_config(self) -> ConfigMap | None:
        """The ConfigMap that holds the node policies."""

    def policies(self) -> Policies:
        """The policies in effect. If koord-manager rejects a stored policy, its last valid version is in effect."""

    def nodes(self) -> Iterable[NodeInputs]: ...

    def profiles(self) -> Iterable[QuotaProfile]: ...


@dataclass(frozen=True, kw_only=True)
class ClusterChange:
    quotas: SpecChanges = field(default_factory=dict)
    policies: Mapping[str, str | None] = field(default_factory=dict)
    """The new text of each ConfigMap key, or None to remove the key."""
    restored: Collection[str] = ()
    """The keys that get back a text that the cluster once had, as in a revert. Flaws in such a text are no errors."""
    through_gitops: bool = False
    """Whether Argo CD or Flux itself makes the change, so that editing what it manages is no harm."""


@dataclass(frozen=True)
class Assessment:
    """A refused change has only its verdict."""

    validation: ValidationResult
    plan: ChangePlan | None = None
    quotas: QuotaImpact | None = None
    """None if the change edits no quota, and moves no cluster total that a quota limits."""
    nodes: node_preview.NodesPreview | None = None
    """None if the change leaves the ConfigMap as it is."""


def assess(present: ClusterState, change: ClusterChange, baseline: SchedulerState | None = None) -> Assessment:
    """Judges the whole change. What its policies do to the nodes' allocatable carries through to the quotas.

    A caller that has already put other new objects into `present`, such as nodes or scheduler settings, gives the
    figures from before that as `baseline`. The quota preview then starts from those, and is never None.
    """
    config = present.slo_config() if change.policies else None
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
        return Assessment(ValidationResult(verdict.errors, [], [*verdict.warnings, *typos_in_specs(change.quotas)]))
    if profiles:
        # The profile controller soon undoes an edit of the quotas that it keeps.
        plan = replace(plan, quotas=with_profiles(plan.quotas, profiles, new_nodes))

    quotas = None
    totals = _Totals.of(old_nodes, new_nodes) if nodes and nodes.changes else _Totals({}, {})
    if baseline or change.quotas or totals.limit_any(plan.quotas):
        before = present.scheduler_state()
        after = compute(plan.quotas, before.demand, totals.applied_to(before.total), present.setup, before)
        quotas = compare(baseline or before, after, present.pods, present.now)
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


def _profiles(present: ClusterState, live: list[Quota]) -> list[QuotaProfile]:
    """Those whose quota exists. Making the others is no effect of this change."""
    keys = {(quota.namespace, quota.name) for quota in live}
    return [profile for profile in present.profiles() if (profile.namespace, profile.quota_name) in keys]


def _plan(present: ClusterState, live: list[Quota], change: ClusterChange) -> ChangePlan:
    """Raises Invalid."""
    if not change.quotas:
        return ChangePlan([], [], live)
    message = "{} was deleted, but a finalizer still holds the object. Its name is free once it is gone."
    if terminating := [
        Problem("terminating", quota.name, "name", message.format(quota.name))
        for quota in present.quotas
        if quota.observed.deleting and (spec := change.quotas.get(quota.name)) and spec.namespace == quota.namespace
    ]:
        raise Invalid(terminating)
    return plan_change(live, change.quotas, present.pod_locations, present.setup)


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


def _recreations(plan: ChangePlan) -> Iterator[Problem]:
    for edit in plan.edits:
        if edit.before and edit.after and edit.creates:
            message = (
                f"To change its namespace, {edit.name} is deleted and created again. In between its pods have no quota."
            )
            yield Problem("recreated", edit.name, "namespace", message)


def _managed(plan: ChangePlan, config: ConfigMap | None, keys: Iterable[str]) -> list[Problem]:
    """One harm for each edited quota or policy that a GitOps tool would put back."""
    managed = [(edit.before.observed.gitops, edit.name) for edit in plan.edits if edit.before]
    if config:
        kinds = unread_keys(config.data) | {key: kind for kind, key in CONFIG_KEYS.items()}
        managed += ((config.gitops, kinds.get(key, SLO_CONFIG)) for key in keys)
    return [gitops_harm(tool, name) for tool, name in dict.fromkeys(managed) if tool]
