"""Assesses a whole change to quotas and node policies. The console, REST and ``evaluate`` all call `assess`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from msgspec.structs import replace

from koordui.core.capabilities import Capability, Release
from koordui.core.configmaps import ConfigMap
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.problems import MAX_PROBLEMS, WHOLE_CLUSTER, Invalid, Problem, ValidationResult, gitops_harm
from koordui.core.quantity import format_quantity
from koordui.core.resources import Resources, parse_resources
from koordui.core.wording import counted
from noderesources.engine import preview as node_preview
from noderesources.engine.checks import check_change, unread_keys
from noderesources.engine.config_map_webhook import refusals
from noderesources.engine.fields import CONFIG_KEYS
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies, read_policies
from quotas.engine import records
from quotas.engine.amounts import format_amounts
from quotas.engine.demand import Demand, DemandKey, PodSelection, cluster_total, demand_key, is_pending
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.gpu_holes import holes_in_max
from quotas.engine.ordering import PlanStep
from quotas.engine.plan import ChangePlan, SpecChanges, plan_change
from quotas.engine.preview import QuotaImpact, compare
from quotas.engine.profiles import with_profiles
from quotas.engine.records import BUILT_IN, DEFAULT, ROOT, Quota, QuotaProfile
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start_preview import StartImpact, compare_starts
from quotas.engine.status import SchedulerState, compute
from quotas.engine.tree import with_descendants
from quotas.engine.typos import typos_in_quota, typos_in_specs
from quotas.engine.webhook import PodLocations, is_forced
from quotas.engine.workloads import Workload


class ClusterState(Protocol):
    """The cluster before a change. The methods can be slow, so `assess` calls only those that the change needs."""

    config: KoordinatorConfig
    now: float
    quotas: list[Quota]
    """Every stored quota, including those that share a name or are being deleted."""
    pod_locations: PodLocations
    enforces_budgets: bool

    def pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> Iterable[Pod]:
        """The pending or the assigned pods with these namespaces and quota labels. Extra pods are ignored."""

    def demand(self) -> Iterable[Demand]:
        """The sums of the pods. They are quicker to get than `scheduler_state`."""

    def scheduler_state(self) -> SchedulerState: ...

    def start_inputs(self, state: SchedulerState) -> StartInputs | None:
        """The present nodes, with `state` for the quotas. None if they are not known yet."""

    def starting_workloads(self) -> Iterable[Workload]:
        """The pending workloads that have pods which start without the change. Extra ones only take time."""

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
    """The keys that are restored to a text that the cluster once had. Flaws in such a text are not errors."""
    through_gitops: bool = False
    """Whether Argo CD or Flux itself makes the change, in which case editing what it manages is not harmful."""


@dataclass(frozen=True)
class Assessment:
    """The result of `assess`. A refused change has only `validation`."""

    validation: ValidationResult
    plan: ChangePlan | None = None
    quotas: QuotaImpact | None = None
    """None if the change edits no quota, alters no cluster total that a quota limits, and affects no pending pod."""
    nodes: node_preview.NodesPreview | None = None
    """None if the change leaves the ConfigMap as it is."""


def assess(
    present: ClusterState,
    change: ClusterChange,
    baseline: SchedulerState | None = None,
    baseline_inputs: Callable[[SchedulerState], StartInputs | None] | None = None,
    nodes: node_preview.NodesPreview | None = None,
) -> Assessment:
    """Validates and previews the change. If its policies alter the nodes' allocatable, the quotas see that too.

    A caller that has already put other new objects into `present`, such as nodes or scheduler settings, passes the
    state from before that as `baseline`. The impact on quotas is then measured from there, and is never None. If those
    objects can affect whether pods start, `baseline_inputs` takes the place of `present.start_inputs` for that state.
    If they alter what koord-manager computes, and the change edits no policy, `nodes` is that effect.
    """
    config_map = present.slo_config() if change.policies else None
    stored = config_map.data if config_map else {}
    edits = {key: text for key, text in change.policies.items() if text != stored.get(key)}
    inputs = list(present.nodes()) if edits or baseline else []
    old_nodes = new_nodes = [node_inputs.node for node_inputs in inputs]

    final = {key: text for key, text in {**stored, **edits}.items() if text is not None}
    result = check_change(stored, final, old_nodes, present.config.manager, change.restored)
    if present.config.config_map_webhook and not result.errors:
        result.errors += islice(refusals(stored, final, old_nodes, present.config.manager), MAX_PROBLEMS)
    if edits and not result.errors:
        old = present.policies()
        new = read_policies(final, present.config.manager, old)
        nodes = node_preview.preview_policies(inputs, old, new, present.config, present.now)
    if nodes:
        new_nodes = node_preview.nodes_after(old_nodes, nodes.changes)

    live = [quota for quota in present.quotas if not quota.observed.deleting]
    profiles = _profiles_with_quota(present, live) if baseline or (nodes and nodes.changes) else []
    try:
        plan = _plan(present, with_profiles(live, profiles, new_nodes) if profiles else live, change)
    except Invalid as refusal:
        result.errors += refusal.problems
    if result.errors:
        return Assessment(ValidationResult(result.errors, [], [*result.warnings, *typos_in_specs(change.quotas)]))
    if profiles:
        # The profile controller soon undoes an edit of the quotas that it manages.
        plan = replace(plan, quotas=with_profiles(plan.quotas, profiles, new_nodes))

    quotas = None
    totals = _total_changes(old_nodes, new_nodes) if nodes and nodes.changes else {}
    limited = (quota for quota in plan.quotas if quota.name not in BUILT_IN and totals.keys() & quota.max.keys())
    affects_quotas = bool(baseline or change.quotas or (totals and any(limited)))
    resized = [(old, new) for old, new in zip(old_nodes, new_nodes, strict=True) if old.allocatable != new.allocatable]
    by_nodes = _pods_affected_by_nodes(present, resized, everything=baseline_inputs is not None)
    if affects_quotas or by_nodes:
        before = present.scheduler_state()
        after = compute(plan.quotas, before.demand, _new_total(before.total, totals), present.config, before)
        quotas = compare(baseline or before, after, present.pods, present.now)
        more_pods = [*by_nodes, *_pods_affected_by_budgets(present, plan, before, after)]
        starts = _starts(present, baseline or before, quotas, more_pods, [new for _, new in resized], baseline_inputs)
        quotas = replace(quotas, starts=starts) if affects_quotas or starts.started or starts.stalled else None
    if nodes:
        result.extend(nodes.validation)
    if quotas:
        result.extend(harms_and_warnings(plan, quotas))
    result.harms += _recreation_harms(plan)
    if not change.through_gitops:
        result.harms += _gitops_harms(plan, config_map, edits)
    edited = {edit.name for edit in plan.edits}
    result.harms.sort(key=lambda harm: harm.object not in edited)
    return Assessment(result, plan, quotas, nodes)


def _pods_affected_by_nodes(present: ClusterState, resized: list[tuple[Node, Node]], everything: bool) -> list[Pod]:
    """The pending pods that request a resource of which some node offers another amount after the change."""
    resources = {
        resource
        for old, new in resized
        for resource in old.allocatable.keys() | new.allocatable.keys()
        if old.allocatable.get(resource) != new.allocatable.get(resource)
    }
    keys = {
        sums.key
        for sums in (present.demand() if resources or everything else ())
        if sums.pending and (everything or any(sums.request.get(name) != sums.used.get(name) for name in resources))
    }
    pods = present.pods(sorted(keys), "pending") if keys else ()
    return [pod for pod in pods if is_pending(pod) and demand_key(pod) in keys]


def _pods_affected_by_budgets(
    present: ClusterState, plan: ChangePlan, before: SchedulerState, after: SchedulerState
) -> list[Pod]:
    """The pods behind koordui's gate, below each edited quota. A move also matters to all that share an ancestor."""
    if not present.enforces_budgets:
        return []
    keys: set[DemandKey] = set()
    for tree in (before.tree, after.tree):
        tops = (
            name if before.tree.parents.get(name) == after.tree.parents.get(name) else tree.lineage(name)[-1]
            for edit in plan.edits
            if (name := edit.name) in tree.quotas
        )
        below = set(with_descendants(tops, tree.children))
        keys.update(sums.key for sums in after.demand if sums.pending and tree.place(sums.key).quota in below)
    pods = present.pods(sorted(keys), "pending") if keys else ()
    return [pod for pod in pods if is_pending(pod) and demand_key(pod) in keys and BUDGET_GATE in pod.gates]


def _starts(
    present: ClusterState,
    before: SchedulerState,
    impact: QuotaImpact,
    more_pods: list[Pod],
    resized: list[Node],
    baseline_inputs: Callable[[SchedulerState], StartInputs | None] | None,
) -> StartImpact:
    """Reads the nodes only if the result can change for some pending pod."""
    affected = {pod.key: pod for pod in (*impact.contenders, *more_pods)}
    if not affected or (inputs := present.start_inputs(impact.after)) is None:
        return StartImpact()
    old = (baseline_inputs and baseline_inputs(before)) or replace(inputs, quotas=before)
    new = replace(inputs, nodes=inputs.nodes.with_nodes(resized)) if resized else inputs
    admitted = {change.pod for change in impact.admitted}
    return compare_starts(old, new, affected.values(), present.starting_workloads(), admitted)


def _profiles_with_quota(present: ClusterState, live: list[Quota]) -> list[QuotaProfile]:
    """The controller will create the quotas of the other profiles, but that is not an effect of this change."""
    keys = {(quota.namespace, quota.name) for quota in live}
    return [profile for profile in present.profiles() if (profile.namespace, profile.quota_name) in keys]


def _plan(present: ClusterState, live: list[Quota], change: ClusterChange) -> ChangePlan:
    """Raises Invalid."""
    if not change.quotas:
        return ChangePlan([], [], live)
    message = "{} was deleted, but a finalizer still holds the object. You can reuse the name once the object is gone."
    if terminating := [
        Problem("terminating", quota.name, "name", message.format(quota.name))
        for quota in present.quotas
        if quota.observed.deleting and (spec := change.quotas.get(quota.name)) and spec.namespace == quota.namespace
    ]:
        raise Invalid(terminating)
    return plan_change(live, change.quotas, present.pod_locations, present.config)


def total_after(total: Resources, old: Iterable[Node], new: Iterable[Node]) -> Resources:
    """The cluster total once the `new` nodes have taken the place of the `old` ones."""
    return _new_total(total, _total_changes(old, new))


def _total_changes(old: Iterable[Node], new: Iterable[Node]) -> dict[str, int | None]:
    """How much each cluster total changes. None for a resource that no node lists any more."""
    before, after = cluster_total(old), cluster_total(new)
    changed = (name for name in before | after if before.get(name) != after.get(name))
    return {name: after[name] - before.get(name, 0) if name in after else None for name in changed}


def _new_total(total: Resources, changes: dict[str, int | None]) -> Resources:
    """Adds only the differences, as `total` may have been summed a moment earlier or later than the nodes were read.

    A resource that no node lists any more is left out, because the scheduler treats that differently from zero.
    """
    kept = {name: amount for name, amount in total.items() if name not in changes}
    return kept | {name: max(total.get(name, 0) + change, 0) for name, change in changes.items() if change is not None}


def _recreation_harms(plan: ChangePlan) -> Iterator[Problem]:
    for edit in plan.edits:
        if edit.before and edit.after and edit.creates:
            message = (
                f"To change its namespace, {edit.name} must be deleted and created again. "
                "In between, its pods have no quota."
            )
            yield Problem("recreated", edit.name, "namespace", message)


def _gitops_harms(plan: ChangePlan, config_map: ConfigMap | None, keys: Iterable[str]) -> list[Problem]:
    """One harm for each edited quota or policy that a GitOps tool would restore."""
    managed = [(edit.before.observed.gitops, edit.name) for edit in plan.edits if edit.before]
    if config_map:
        kinds = unread_keys(config_map.data) | {key: kind for kind, key in CONFIG_KEYS.items()}
        managed += ((config_map.gitops, kinds.get(key, config_map.name)) for key in keys)
    return [gitops_harm(tool, name) for tool, name in dict.fromkeys(managed) if tool]


def harms_and_warnings(plan: ChangePlan, impact: QuotaImpact) -> ValidationResult:
    """The harms and warnings of a valid quota change. `impact` must be that of `plan.quotas`."""
    state = impact.after
    written = {edit.name: edit.after for edit in plan.edits if edit.after and edit.name in state.tree.quotas}
    warnings: list[Problem] = []
    for quota in written.values():
        warnings += _max_above_parent(state, quota)
        warnings += unread_annotations(quota, state.config.manager)
        for check in (_missing_weights, typos_in_quota, _label_warnings):
            warnings += check(quota)
    warnings += _min_above_cluster(state, written)
    warnings += _captured_namespaces(impact)
    warnings += (hole.problem for hole in holes_in_max(state, written))
    warnings += _temporarily_lower_mins(plan.steps)
    warnings += _deleted_duplicates(plan, state)
    return ValidationResult(harms=list(impact.harms), warnings=list(dict.fromkeys(warnings)))


def _max_above_parent(state: SchedulerState, quota: Quota) -> Iterator[Problem]:
    tree = state.tree
    for name in (quota.name, *tree.children.get(quota.name, ())):
        child, parent = tree.quotas[name], tree.quotas[tree.parents.get(name, ROOT)]
        for resource, amount in child.max.items():
            if amount > parent.max.get(resource, amount):
                child_max, parent_max = format_amounts(resource, amount, parent.max[resource])
                message = (
                    f"The {resource} max of {name} ({child_max}) is above the max of its parent {parent.name} "
                    f"({parent_max}), so the parent's max is the real limit."
                )
                yield Problem("max_above_parent", name, f"max.{resource}", message, (parent.name,))


def _missing_weights(quota: Quota) -> Iterator[Problem]:
    if any(quota.shared_weight.values()):
        for resource, amount in quota.max.items():
            if not quota.shared_weight.get(resource) and amount > quota.min.get(resource, 0):
                message = f"{quota.name} has no shared weight for {resource}, so it can never borrow any. Add a weight."
                yield Problem("no_shared_weight", quota.name, f"shared_weight.{resource}", message)


def _label_warnings(quota: Quota) -> Iterator[Problem]:
    if is_forced(quota) and not quota.is_root:
        message = (
            f"{quota.name} has the label {records.ALLOW_FORCE_UPDATE}, so its min is not checked against its parent "
            "or its children. If it and its siblings exceed their parent's min, the webhook refuses edits of the "
            "siblings."
        )
        yield Problem("forced", quota.name, "min", message)
    if profile := quota.spec.labels.get(records.PROFILE):
        message = (
            f"The ElasticQuotaProfile {profile} sets the min and max of {quota.name}, so Koordinator will soon undo "
            "any edit of them."
        )
        yield Problem("profile_managed", quota.name, "", message)


def unread_annotations(quota: Quota, manager: Release) -> Iterator[Problem]:
    for key, needed in ((records.STRICT_KEYS, Capability.STRICT_MAX), (records.ADMISSION, Capability.QUOTA_ADMISSION)):
        if quota.spec.annotations.get(key) and not manager.has(needed):
            message = manager.ignores(f"the annotation {key} of {quota.name}", needed)
            yield Problem("unread_annotation", quota.name, records.FIELD_NAMES[key], message)


def _min_above_cluster(state: SchedulerState, written: dict[str, Quota]) -> Iterator[Problem]:
    # Without nodes, the size of the cluster is unknown.
    if not state.total:
        return
    pool = state.top_pools[""]
    mins = {name: state.tree.quotas[name].min for name in pool.members if name not in BUILT_IN}
    for resource in pool.resources:
        assigned, size = sum(amounts.get(resource, 0) for amounts in mins.values()), state.total.get(resource, 0)
        # The warning goes on the edited quota with the largest min, which is the likeliest cause.
        amount, edited = max(((mins[name].get(resource, 0), name) for name in mins if name in written), default=(0, ""))
        if amount and assigned > size:
            assigned_text, size_text = format_amounts(resource, assigned, size)
            message = (
                f"The {resource} mins of the top-level quotas add up to {assigned_text}, but the cluster has only "
                f"{size_text}, so they cannot all be met."
            )
            yield Problem("min_above_cluster", edited, f"min.{resource}", message, (WHOLE_CLUSTER,))


def _captured_namespaces(impact: QuotaImpact) -> Iterator[Problem]:
    for moved in impact.reassignments:
        if moved.after and moved.after != DEFAULT and not moved.label:
            source = f" from {moved.before}" if moved.before else ""
            pods = counted(moved.pods, "pod")
            message = f"{moved.after} would take over namespace {moved.namespace} and its {pods}{source}."
            yield Problem("captures_namespace", moved.after, "namespaces", message, (moved.before or WHOLE_CLUSTER,))


def _temporarily_lower_mins(steps: list[PlanStep]) -> Iterator[Problem]:
    """Warns about each min that is, between two steps, below both its old and its new value."""
    first = {step.name: step.before for step in reversed(steps)}
    last = {step.name: step.after for step in steps}
    for step in steps:
        start, end = first[step.name], last[step.name]
        if start and end and step.after and step.after is not end:
            old, interim, new = parse_resources(start.min), parse_resources(step.after.min), parse_resources(end.min)
            for resource in sorted(old.keys() & new.keys()):
                if (low := interim.get(resource, 0)) < min(old[resource], new[resource]):
                    message = (
                        f"The {resource} min of {step.name} drops to {format_quantity(low, resource)} for a moment, "
                        "because the new parent can grow only after the old one has shrunk. A later step raises it "
                        "again."
                    )
                    yield Problem("min_dips", step.name, f"min.{resource}", message)


def _deleted_duplicates(plan: ChangePlan, state: SchedulerState) -> Iterator[Problem]:
    for edit in plan.edits:
        if edit.after is None and edit.name in state.tree.quotas:
            message = (
                f"When one of the quotas named {edit.name} is deleted, Koordinator forgets the other too. "
                "Restart koord-manager and koord-scheduler afterwards."
            )
            yield Problem("restart_needed", edit.name, "", message)
