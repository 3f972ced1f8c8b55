"""Runs the engines over a present state and a change to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from koordui.cli.evaluate import input_warnings
from koordui.cli.evaluate.nodes import SettledNode, settle_nodes
from koordui.cli.evaluate.objects import ObjectStore, is_used, is_workload
from koordui.cli.evaluate.pending_pods import PendingPods, check_pending_pods
from koordui.cli.evaluate.pod_warnings import Caveats, unchecked_parents
from koordui.cli.evaluate.validation import bare_lists
from koordui.core.configmaps import CONFIG_MAP, SLO_CONFIG, ConfigMap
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
from quotas.engine.assessment import ClusterChange, ClusterState, assess, uncapped_gpus
from quotas.engine.defects import defects
from quotas.engine.demand import DemandKey
from quotas.engine.derivation import RuntimeShare, derive
from quotas.engine.manifests import import_change
from quotas.engine.plan import ChangePlan, SpecChanges
from quotas.engine.preview import PodSelection, QuotaImpact
from quotas.engine.profiles import with_profiles
from quotas.engine.records import BUILT_IN, ELASTIC_QUOTA, QUOTA_PROFILE, Quota, QuotaProfile
from quotas.engine.revoking import victims
from quotas.engine.status import SchedulerState, compute_from
from quotas.engine.typos import typos_in_quota, unread_metadata
from quotas.engine.webhook import PodLocations


@dataclass(frozen=True)
class EvaluationInput:
    present: list[Manifest]
    applied: list[Manifest]
    refusals: list[Problem]
    """What kubectl or the API server would refuse in the applied files."""
    delete: Sequence[str]
    prune: bool
    gitops: bool
    options: Mapping[str, object]
    now: float
    explain: Sequence[str]
    decorators: Sequence[str]


@dataclass(frozen=True)
class AcceptedChange:
    """What an accepted change does."""

    plan: ChangePlan
    quotas: QuotaImpact
    nodes: node_preview.NodesPreview


@dataclass
class Evaluation:
    """The state after the change, or the present one if there is no change or it is refused."""

    state: SchedulerState
    verdict: ValidationResult
    effect: AcceptedChange | None
    defects: list[Problem]
    nodes: dict[str, SettledNode]
    node_notes: dict[str, list[str]]
    """With a change, only of the nodes whose figures or notes it alters."""
    waiting: PendingPods
    revoked: dict[str, list[Pod]]
    derivations: dict[str, dict[str, list[RuntimeShare]]]


@dataclass(frozen=True)
class _Cluster:
    objects: ObjectStore
    setup: KoordinatorConfig
    inputs: list[NodeInputs]
    nodes: list[Node]
    quotas: list[Quota]
    state: SchedulerState


class _AppliedCluster(ClusterState):
    """What `assess` starts from: the applied nodes, pods and settings, with the quotas and policies still unchanged."""

    def __init__(self, before: _Cluster, applied: _Cluster, now: float) -> None:
        self.before, self.applied, self.all_pods = before, applied, applied.objects.all(POD)
        self.setup, self.now, self.quotas = applied.setup, now, applied.quotas
        self.pod_locations = PodLocations(
            {pod.quota_label for pod in self.all_pods}, {pod.namespace for pod in self.all_pods}
        )

    def pods(self, keys: Sequence[DemandKey], selection: PodSelection) -> list[Pod]:
        return self.all_pods

    def scheduler_state(self) -> SchedulerState:
        return self.applied.state

    def slo_config(self) -> ConfigMap | None:
        return self.before.objects.get(CONFIG_MAP, SLO_CONFIG)

    def policies(self) -> Policies:
        return read_policies(self.before.objects.policy_data())

    def nodes(self) -> list[NodeInputs]:
        return self.applied.inputs

    def profiles(self) -> list[QuotaProfile]:
        return _profiles(self.applied.objects, self.before.quotas)


def evaluate(request: EvaluationInput) -> Evaluation:
    """Raises Invalid for input that cannot be read. A refused change is a result, with its errors in the verdict."""
    objects, now = ObjectStore(request.present), request.now
    world = before = _world(objects, objects.all(ELASTIC_QUOTA), request)
    verdict, effect = ValidationResult(warnings=list(input_warnings.skipped(request.present, request.applied))), None
    if request.delete or request.prune or request.applied:
        world, effect = _change(request, world, verdict)
    verdict.warnings += bare_lists(request.applied)
    verdict.warnings += unread_metadata(filter(is_used, request.applied))
    verdict.warnings += input_warnings.missing_pods(objects, effect.plan if effect else None)

    state, pods, data = world.state, world.objects.all(POD), world.objects.policy_data()
    waiting = check_pending_pods(state, pods, now, list(filter(is_workload, request.applied)), request.explain)
    verdict.warnings += waiting.check_budgets(request.decorators, world.quotas, pods, world.nodes, world.setup, now)
    caveats = Caveats.of(state, world.objects, [*request.present, *request.applied])
    verdict.warnings += dict.fromkeys(
        problem for group in (*waiting.workloads, *waiting.groups) for problem in caveats.amend(group)
    )
    found = [*defects(world.quotas, world.setup), *policy_defects(data), *unchecked_parents(state)]
    found += dict.fromkeys(uncapped_gpus(state, {n: q for n, q in state.tree.quotas.items() if n not in BUILT_IN}))
    found += unread_metadata(_kept_quotas(request, state))
    found += (problem for quota in world.quotas for problem in typos_in_quota(quota))
    if error := read_thresholds(data).error:
        found.append(Problem("malformed", SLO_CONFIG, f"data.{THRESHOLD_KEY}", error))
    nodes, said = settle_nodes(world.objects, world.inputs, world.setup, now), set(verdict.warnings)
    return Evaluation(
        state=state,
        verdict=verdict,
        effect=effect,
        defects=[problem for problem in found if problem not in said],
        nodes=nodes,
        node_notes=_node_notes(nodes, before, effect, now),
        waiting=waiting,
        revoked=victims(state, pods, now) if world.setup.revoking else {},
        derivations={name: derive(state, name) for name in request.explain if name in state.statuses},
    )


def _node_notes(
    nodes: dict[str, SettledNode], before: _Cluster, effect: AcceptedChange | None, now: float
) -> dict[str, list[str]]:
    noted = {name: notes for name, node in nodes.items() if (notes := node.notes)}
    if effect is None or not noted:
        return noted
    moved = {change.name for change in effect.nodes.changes}
    unmoved = (inputs for inputs in before.inputs if inputs.node.name in noted and inputs.node.name not in moved)
    earlier = settle_nodes(before.objects, unmoved, before.setup, now)
    return {name: notes for name, notes in noted.items() if name not in earlier or earlier[name].notes != notes}


def _kept_quotas(request: EvaluationInput, state: SchedulerState) -> Iterator[Manifest]:
    """The manifests of the present quotas that the change neither replaces nor deletes."""
    kept = state.tree.quotas.keys() - {manifest.name for manifest in request.applied if manifest.is_a(ELASTIC_QUOTA)}
    return (manifest for manifest in request.present if manifest.is_a(ELASTIC_QUOTA) and manifest.name in kept)


def _profiles(objects: ObjectStore, quotas: list[Quota]) -> list[QuotaProfile]:
    """Without nodes the size of a tree is unknown, so its stored top quota stands."""
    names = set() if objects.all(NODE) else {quota.name for quota in quotas}
    return [profile for profile in objects.all(QUOTA_PROFILE) if profile.quota_name not in names]


def _world(objects: ObjectStore, stored: list[Quota], request: EvaluationInput) -> _Cluster:
    setup, nodes = objects.setup(request.options), objects.all(NODE)
    quotas = with_profiles(stored, _profiles(objects, stored), nodes)
    state = compute_from(quotas, objects.all(POD), nodes, setup, request.now)
    return _Cluster(objects, setup, objects.node_inputs(), nodes, quotas, state)


def _change(
    request: EvaluationInput, before: _Cluster, verdict: ValidationResult
) -> tuple[_Cluster, AcceptedChange | None]:
    """Adds to `verdict`, and gives `before` back if the change is refused."""
    world, baseline = before, before.state
    if others := [manifest for manifest in request.applied if not manifest.is_a(ELASTIC_QUOTA)]:
        world = _world(ObjectStore(others, before.objects), before.quotas, request)
        # Both sides count the same pods, so that what moves is the doing of quotas, nodes and settings.
        baseline = compute_from(before.quotas, world.objects.all(POD), before.nodes, before.setup, request.now)
    old, new = before.objects.policy_data(), world.objects.policy_data()
    change = ClusterChange(
        quotas=_quota_change(request, [quota for quota in world.quotas if not quota.observed.deleting], verdict),
        policies=dict.fromkeys(old) | new,
        through_gitops=request.gitops,
    )
    if request.refusals:
        verdict.errors += request.refusals
        return before, None
    assessment = assess(_AppliedCluster(before, world, request.now), change, baseline)
    plan, quotas, nodes = assessment.plan, assessment.quotas, assessment.nodes or node_preview.NodesPreview()
    if verdict.errors or plan is None or quotas is None:
        verdict.errors += assessment.validation.errors
        verdict.warnings += [] if plan else assessment.validation.warnings
        return before, None
    verdict.extend(assessment.validation)
    input_warnings.explain_dropped_keys(verdict, old, new)
    moved = node_preview.nodes_after(world.nodes, nodes.changes)
    return replace(world, nodes=moved, quotas=plan.quotas, state=quotas.after), AcceptedChange(plan, quotas, nodes)


def _quota_change(request: EvaluationInput, present: list[Quota], verdict: ValidationResult) -> SpecChanges:
    try:
        change = import_change(present, request.applied, prune=request.prune)
    except Invalid as error:
        if any(problem.code != "duplicate_name" for problem in error.problems):
            raise
        verdict.errors += error.problems
        return {}
    # An applied profile stands for the quota that its controller keeps.
    for profile in (each.read(QUOTA_PROFILE) for each in request.applied if each.is_a(QUOTA_PROFILE)):
        change.pop(f"{profile.namespace}/{profile.quota_name}", None)
    written = {manifest.name for manifest in request.applied if manifest.is_a(ELASTIC_QUOTA)}
    for name in sorted(written.intersection(request.delete)):
        verdict.errors.append(Problem("contradiction", name, "", f"The change both applies and deletes {name}."))
    return dict.fromkeys(name for name in request.delete if name not in written) | change
