"""Runs the engines on the present state of a cluster and on a change to it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from koordui.cli.evaluate import input_warnings
from koordui.cli.evaluate.drains import Drain, plan_drain, shrunk_nodes
from koordui.cli.evaluate.nodes import EvaluatedNode, evaluate_nodes
from koordui.cli.evaluate.objects import ObjectStore, is_budget_policy, is_used, is_workload, kind_of
from koordui.cli.evaluate.pending_pods import PendingPods, check_pending_pods, read_planned
from koordui.cli.evaluate.validation import bare_lists, kubectl_errors
from koordui.core.configmaps import ConfigMap
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.manifests import Manifest
from koordui.core.nodes import NODE, Node
from koordui.core.pods import POD, Pod
from koordui.core.problems import Invalid, Problem, ValidationResult
from noderesources.engine import preview as node_preview
from noderesources.engine.checks import policy_defects
from noderesources.engine.eviction import THRESHOLD_KEY, read_thresholds
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.policies import Policies, read_policies
from quotas.engine import decorators
from quotas.engine.assessment import ClusterChange, ClusterState, assess
from quotas.engine.defects import defects
from quotas.engine.demand import Demand, DemandKey, PodSelection, is_pending
from quotas.engine.derivation import RuntimeShare, derive
from quotas.engine.gpu_account import (
    ClusterAccount,
    GpuAccount,
    cluster_account,
    gpus_by_key,
    quota_accounts,
    subtree_gpus,
)
from quotas.engine.gpu_holes import holes
from quotas.engine.gpu_model import has_budgets
from quotas.engine.manifests import import_change
from quotas.engine.plan import ChangePlan, SpecChanges
from quotas.engine.preview import QuotaImpact, compare
from quotas.engine.profiles import with_profiles
from quotas.engine.records import ELASTIC_QUOTA, QUOTA_PROFILE, Quota, QuotaProfile
from quotas.engine.revoking import victims
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import AnyWorkload
from quotas.engine.status import SchedulerState, compute_from
from quotas.engine.typos import typos_in_quota, unread_metadata
from quotas.engine.upgrade import ReleaseDifferences, assess_upgrade
from quotas.engine.webhook import PodLocations
from quotas.engine.what_if import Effects, effects_of, in_drain_order, pending_pods, with_overuse_of
from quotas.engine.what_if_nodes import cordoned
from quotas.engine.workloads import Workload, group_pods


@dataclass(frozen=True)
class EvaluationInput:
    """The files and options of the command line."""

    present: list[Manifest]
    applied: list[Manifest]
    """Read with the types that kubectl gives unquoted values."""
    delete: Sequence[str]
    prune: bool
    gitops: bool
    options: Mapping[str, object]
    now: float
    explain: Sequence[str]
    decorators: Sequence[str]
    drain: Sequence[str] = ()
    delete_nodes: Sequence[str] = ()
    upgrade_to: str | None = None
    enforce_budgets: bool | None = None
    """With None, they are enforced if the state has koordui's policy."""


@dataclass(frozen=True)
class AcceptedChange:
    """What an accepted change does."""

    plan: ChangePlan
    quotas: QuotaImpact
    nodes: node_preview.NodesPreview
    upgrade: ReleaseDifferences | None = None
    """Set if the change is an upgrade of Koordinator."""
    drain: Drain | None = None
    """Set if the change is a what-if, which means that it drains, deletes or applies a Node."""
    effects: Effects | None = None
    """None if no pod can lose its place or gain one, and the change is no what-if."""


@dataclass
class Evaluation:
    """The state after the change, or the present one if there is no change or it is refused."""

    state: SchedulerState
    validation: ValidationResult
    change: AcceptedChange | None
    defects: list[Problem]
    nodes: dict[str, EvaluatedNode]
    node_notes: dict[str, list[str]]
    """With a change, this has only the nodes whose resources or notes it alters."""
    pending: PendingPods
    gpus: dict[str, GpuAccount]
    gpu_totals: ClusterAccount
    revoked: dict[str, list[Pod]]
    derivations: dict[str, dict[str, list[RuntimeShare]]]


@dataclass(frozen=True)
class _Cluster:
    """The objects of a cluster, and what the engines make of them."""

    objects: ObjectStore
    config: KoordinatorConfig
    node_inputs: list[NodeInputs]
    nodes: list[Node]
    quotas: list[Quota]
    state: SchedulerState


class _AppliedCluster(ClusterState):
    """What `assess` starts from: the applied nodes, pods and settings, with the quotas and policies still unchanged."""

    def __init__(self, before: _Cluster, applied: _Cluster, now: float) -> None:
        self.before, self.applied, self.all_pods = before, applied, applied.objects.all(POD)
        self.config, self.now, self.quotas = applied.config, now, applied.quotas
        self.enforces_budgets = applied.objects.enforced is not None
        labels, namespaces = {pod.quota_label for pod in self.all_pods}, {pod.namespace for pod in self.all_pods}
        self.pod_locations = PodLocations(labels, namespaces)

    def pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> list[Pod]:
        return self.all_pods

    def demand(self) -> list[Demand]:
        return self.applied.state.demand

    def scheduler_state(self) -> SchedulerState:
        return self.applied.state

    def start_inputs(self, state: SchedulerState) -> StartInputs:
        return self.applied.objects.start_inputs(state, self.applied.nodes, self.now)

    def starting_workloads(self) -> list[Workload]:
        return group_pods(filter(is_pending, self.all_pods))

    def slo_config(self) -> ConfigMap | None:
        return self.before.objects.policy_config_map()

    def policies(self) -> Policies:
        return read_policies(self.before.objects.policy_data(), self.config.manager)

    def nodes(self) -> list[NodeInputs]:
        return self.applied.node_inputs

    def profiles(self) -> list[QuotaProfile]:
        return _profiles(self.applied.objects, self.before.quotas)


def evaluate(given: EvaluationInput) -> Evaluation:
    """Raises Invalid if the input cannot be read. A refused change is not an exception: see `validation.errors`."""
    objects, now = ObjectStore(given.present, later=given.applied), given.now
    chain, decorated = decorators.load(given.decorators), None
    if any(map(is_budget_policy, given.present)) if given.enforce_budgets is None else given.enforce_budgets:
        objects.enforced = chain
    cluster = before = _load_cluster(objects, objects.all(ELASTIC_QUOTA), given)
    validation, change = ValidationResult(), None
    validation.warnings += input_warnings.skipped(given.present, given.applied, objects.config_maps)
    if given.delete or given.prune or given.applied or given.drain or given.delete_nodes:
        cluster, change = _apply_change(given, cluster, validation)
        if change and (given.drain or given.delete_nodes or any(manifest.is_a(NODE) for manifest in given.applied)):
            cluster, change = _drain(given, before, cluster, change, validation)
    elif given.upgrade_to is not None:
        cluster, change = _upgrade(cluster, cluster.config.upgraded(given.upgrade_to), now, validation)
    validation.warnings += bare_lists(given.applied)
    validation.warnings += input_warnings.about_installation(cluster.objects)
    validation.warnings += unread_metadata(filter(is_used, given.applied))
    validation.warnings += input_warnings.missing_pods(objects, change.plan if change else None)

    state, pods, config = cluster.state, cluster.objects.all(POD), cluster.config
    manifests = list(filter(is_workload, given.applied))
    created = cluster.objects.by_key(POD).keys() - objects.by_key(POD).keys()
    if change:
        created.update(change.drain.evicted if change.drain else ())
        change = _with_effects(change, before, cluster, manifests, created, now, validation)
    pending = check_pending_pods(cluster.objects, state, cluster.nodes, now, manifests, given.explain, created)
    if chain.requested or has_budgets(cluster.quotas):
        decorated = chain.compute(cluster.quotas, pods, cluster.nodes, config, now)
        pending.check_budgets(chain, decorated)
    gpus = gpus_by_key(pods, cluster.nodes, config, now)
    validation.warnings += chain.problems
    workloads = [*pending.applied, *pending.existing]
    validation.warnings += input_warnings.missing_nodes(cluster.objects, workloads)
    validation.warnings += dict.fromkeys(problem for workload in workloads for problem in workload.warnings())
    nodes, reported = evaluate_nodes(cluster.objects, cluster.node_inputs, config, now), set(validation.warnings)
    return Evaluation(
        state=state,
        validation=validation,
        change=change,
        defects=[problem for problem in _defects(given, cluster) if problem not in reported],
        nodes=nodes,
        node_notes=_node_notes(nodes, before, change, now),
        pending=pending,
        gpus=quota_accounts(state, subtree_gpus(state, gpus), decorated),
        gpu_totals=cluster_account(state, gpus),
        revoked=victims(state, pods, now) if config.revoking else {},
        derivations={name: derive(state, name) for name in given.explain if name in state.statuses},
    )


def _defects(given: EvaluationInput, cluster: _Cluster) -> Iterator[Problem]:
    """What is wrong with the resulting state, whether or not the change caused it."""
    state, policy_data = cluster.state, cluster.objects.policy_data()
    yield from defects(cluster.quotas, cluster.config)
    if approximation := cluster.config.approximation:
        yield Problem("unknown_release", "", "version", approximation)
    yield from policy_defects(policy_data, cluster.config.manager)
    yield from input_warnings.unchecked_parents(state)
    yield from (hole.problem for hole in holes(state, cluster.objects.scheduler_profiles(state.config.scheduler)))
    yield from unread_metadata(_unchanged_quotas(given, state))
    yield from (problem for quota in cluster.quotas for problem in typos_in_quota(quota))
    if error := read_thresholds(policy_data).error:
        yield Problem("malformed", cluster.objects.locations.policies.name, f"data.{THRESHOLD_KEY}", error)


def _node_notes(
    nodes: dict[str, EvaluatedNode], before: _Cluster, change: AcceptedChange | None, now: float
) -> dict[str, list[str]]:
    noted = {name: notes for name, node in nodes.items() if (notes := node.notes)}
    if change is None or not noted:
        return noted
    unchanged = noted.keys() - {node.name for node in change.nodes.changes}
    old_inputs = (inputs for inputs in before.node_inputs if inputs.node.name in unchanged)
    earlier = evaluate_nodes(before.objects, old_inputs, before.config, now)
    return {name: notes for name, notes in noted.items() if name not in earlier or earlier[name].notes != notes}


def _unchanged_quotas(given: EvaluationInput, state: SchedulerState) -> Iterator[Manifest]:
    """The manifests of the present quotas that the change neither replaces nor deletes."""
    kept = state.tree.quotas.keys() - {manifest.name for manifest in given.applied if manifest.is_a(ELASTIC_QUOTA)}
    return (manifest for manifest in given.present if manifest.is_a(ELASTIC_QUOTA) and manifest.name in kept)


def _profiles(objects: ObjectStore, quotas: list[Quota]) -> list[QuotaProfile]:
    """Without nodes the size of a tree is unknown, so its top quota stays as it is stored."""
    names = set() if objects.all(NODE) else {quota.name for quota in quotas}
    return [profile for profile in objects.all(QUOTA_PROFILE) if profile.quota_name not in names]


def _load_cluster(objects: ObjectStore, stored: list[Quota], given: EvaluationInput) -> _Cluster:
    config, nodes = objects.config(given.options), objects.all(NODE)
    quotas = with_profiles(stored, _profiles(objects, stored), nodes)
    state = compute_from(quotas, objects.all(POD), nodes, config, given.now)
    return _Cluster(objects, config, objects.node_inputs(), nodes, quotas, state)


def _apply_change(
    given: EvaluationInput, before: _Cluster, validation: ValidationResult
) -> tuple[_Cluster, AcceptedChange | None]:
    """Adds what it finds to `validation`. If the change is refused, it returns `before`."""
    cluster, baseline, baseline_inputs = before, before.state, None
    if others := [manifest for manifest in given.applied if not manifest.is_a(ELASTIC_QUOTA)]:
        cluster = _load_cluster(ObjectStore(others, before.objects), before.quotas, given)
        # Both sides count the same pods, so that only quotas, nodes and settings cause differences.
        baseline = compute_from(before.quotas, cluster.objects.all(POD), before.nodes, before.config, given.now)
    config_maps = before.objects.config_maps
    if any(kind_of(manifest, config_maps) not in (None, POD) for manifest in others):
        same_pods = ObjectStore([manifest for manifest in others if manifest.is_a(POD)], before.objects)
        baseline_inputs = partial(same_pods.start_inputs, nodes=before.nodes, now=given.now)
    old, new = before.objects.policy_data(), cluster.objects.policy_data()
    change = ClusterChange(
        quotas=_quota_change(given, cluster, validation),
        policies=dict.fromkeys(old) | new,
        through_gitops=given.gitops,
    )
    if refusals := kubectl_errors(given.applied, config_maps):
        validation.errors += refusals
        return before, None
    assessment = assess(_AppliedCluster(before, cluster, given.now), change, baseline, baseline_inputs)
    plan, quotas, nodes = assessment.plan, assessment.quotas, assessment.nodes or node_preview.NodesPreview()
    if validation.errors or plan is None or quotas is None:
        validation.errors += assessment.validation.errors
        validation.warnings += [] if plan else assessment.validation.warnings
        return before, None
    validation.extend(assessment.validation)
    input_warnings.explain_dropped_keys(validation, cluster.objects.locations.policies.name, old, new)
    new_nodes = node_preview.nodes_after(cluster.nodes, nodes.changes)
    after = replace(cluster, nodes=new_nodes, quotas=plan.quotas, state=quotas.after)
    return after, AcceptedChange(plan, quotas, nodes)


def _drain(
    given: EvaluationInput, before: _Cluster, applied: _Cluster, change: AcceptedChange, validation: ValidationResult
) -> tuple[_Cluster, AcceptedChange | None]:
    """In the resulting state, the evicted pods have been created again, and are pending."""
    try:
        drain = plan_drain(before.objects, applied.objects, given.drain, given.delete_nodes)
    except Invalid as error:
        validation.errors += error.problems
        validation.harms.clear()
        return before, None
    validation.warnings += shrunk_nodes(before.objects, applied.objects, drain)
    if not (drain.nodes or drain.evicted):
        return applied, replace(change, drain=drain)
    objects = drain.made_in(applied.objects, applied.objects.start_inputs(applied.state, [], given.now).replacement)
    # These have the allocatable that a changed policy gives them.
    kept = (node for node in applied.nodes if objects.get(NODE, node.name))
    nodes = [cordoned(node) if node.name in drain.nodes else node for node in kept]
    quotas = with_profiles(applied.quotas, _profiles(applied.objects, applied.quotas), nodes)
    state = compute_from(quotas, objects.all(POD), nodes, applied.config, given.now)
    others = [pod for pod in objects.all(POD) if pod.key not in drain.evicted]
    impact = compare(before.state, state, lambda *_: others, given.now)
    validation.harms[:] = with_overuse_of(impact, validation.harms)
    after = _Cluster(objects, applied.config, objects.node_inputs(), nodes, quotas, state)
    return after, replace(change, quotas=impact, drain=drain)


def _with_effects(
    change: AcceptedChange,
    before: _Cluster,
    after: _Cluster,
    manifests: list[Manifest],
    created: Collection[str],
    now: float,
    validation: ValidationResult,
) -> AcceptedChange:
    """Follows the pods until the cluster comes to rest. Only a what-if adds what it finds to `validation`."""
    pending = list(filter(is_pending, after.objects.all(POD)))
    if not (change.drain or pending or manifests or after.config.revoking):
        return change
    old, new = (side.objects.start_inputs(side.state, side.nodes, now) for side in (before, after))
    pending = [new.as_created(pod) if pod.key in created else pod for pod in pending]
    admission, evicted = after.objects.admission_inputs(after.state), change.drain.evicted if change.drain else {}
    queue: list[AnyWorkload] = [
        *group_pods(pod for pod in pending if pod.key not in evicted),
        *in_drain_order(pod for pod in pending if pod.key in evicted),
        *(read_planned(manifest, admission) for manifest in manifests),
    ]
    effects, _ = effects_of(old, group_pods(pending_pods(old)), new.with_pending(tuple(pending)), queue, evicted)
    if not change.drain:
        return replace(change, effects=effects)
    validation.warnings += (*effects.warnings, *(unfit.problem for unfit in effects.unfit))
    if not (change.drain.nodes or evicted):
        # What an applied workload displaces does not set the exit status, whether or not a Node comes with it.
        validation.warnings += effects.harms
        return replace(change, effects=effects)
    validation.harms += effects.harms
    return replace(change, quotas=structs.replace(change.quotas, starts=effects.starts), effects=effects)


def _upgrade(
    before: _Cluster, config: KoordinatorConfig, now: float, validation: ValidationResult
) -> tuple[_Cluster, AcceptedChange]:
    """Adds what it finds to `validation`."""
    objects = before.objects.upgraded(before.config.scheduler, config.scheduler)
    state = compute_from(before.quotas, objects.all(POD), before.nodes, config, now)
    cluster = replace(before, objects=objects, config=config, state=state)
    impact = assess_upgrade(_AppliedCluster(before, before, now), _AppliedCluster(before, cluster, now))
    validation.extend(impact.assessment.validation)
    if config.scheduler.computed_as not in before.config.upgrades:
        message = (
            f"koordui takes this cluster to run {before.config.version} already. If it runs an older release, add "
            "Koordinator's Deployments to the files, or give the release with --set version=VERSION."
        )
        validation.warnings.append(Problem("same_release", "", "", message))
    nodes = node_preview.nodes_after(cluster.nodes, impact.nodes.changes)
    after = replace(cluster, nodes=nodes, quotas=impact.plan.quotas, state=impact.quotas.after)
    return after, AcceptedChange(impact.plan, impact.quotas, impact.nodes, impact.differences)


def _quota_change(given: EvaluationInput, cluster: _Cluster, validation: ValidationResult) -> SpecChanges:
    present = [quota for quota in cluster.quotas if not quota.observed.deleting]
    try:
        change = import_change(present, given.applied, cluster.config.manager, prune=given.prune)
    except Invalid as error:
        if any(problem.code != "duplicate_name" for problem in error.problems):
            raise
        validation.errors += error.problems
        return {}
    # --prune must not delete the quota that an applied profile manages.
    for profile in (manifest.read(QUOTA_PROFILE) for manifest in given.applied if manifest.is_a(QUOTA_PROFILE)):
        change.pop(f"{profile.namespace}/{profile.quota_name}", None)
    written = {manifest.name for manifest in given.applied if manifest.is_a(ELASTIC_QUOTA)}
    for name in sorted(written.intersection(given.delete)):
        validation.errors.append(Problem("contradiction", name, "", f"The change both applies and deletes {name}."))
    return dict.fromkeys(name for name in given.delete if name not in written) | change
