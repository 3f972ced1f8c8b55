"""The quota engine's inputs, read from the database. A `Snapshot` reads the stored sums of pods, and no pods."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import pairwise

import msgspec
from django.conf import settings
from django.db.models import Case, Q, Subquery, When
from django.utils.functional import SimpleLazyObject
from msgspec.structs import replace

from koordui.accounts.access import quota_path
from koordui.cluster.models import ASSIGNED_PODS, PENDING_PODS, Cluster, ReconcilerStatus, WatchStatus
from koordui.cluster.watches import PODS, SCHEDULER
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.memo import Memo
from koordui.core.pods import Pod
from koordui.core.resources import Resources
from koordui.db.bulk import batches
from koordui.web.errors import RequestRefused
from noderesources.snapshot import node_snapshot
from noderesources.watches import RESERVATIONS
from quotas.engine import decorators as plugins
from quotas.engine import gpu_model
from quotas.engine.admission_inputs import AdmissionInputs
from quotas.engine.demand import Demand, DemandKey, PodSelection, demand_key
from quotas.engine.derivation import RuntimeShare, derive, derive_along
from quotas.engine.enforcement import Enforcement
from quotas.engine.gpu_account import GpuSums, subtree_gpus
from quotas.engine.records import BUDGETS, BUILT_IN, ROOT, Quota
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import QuotaStatus, SchedulerState, compute_in
from quotas.engine.tree import QuotaTree, build_tree, lineage, load_ancestors, tree_id
from quotas.engine.webhook import PodLocations
from quotas.engine.workloads import Workload, group_pods
from quotas.models import STATUS_JSON, Allocatable, ClusterTotals, PendingWorkload, PodRequestSum, RequestSums
from quotas.models import Quota as QuotaRow
from quotas.watches import COLOCATION_PROFILES, NAMESPACES, POD_GROUPS, PRIORITY_CLASSES, PROFILES, QUOTAS, STARTS

WorkloadKey = tuple[str, str, str]
"""The namespace, quota label and name that identify a `PendingWorkload` row."""

_KEYS_PER_QUERY = 50
"""The database looks up every combination of a query's namespaces and labels, so this must stay small."""
_POD_SELECTIONS = {"pending": PENDING_PODS, "assigned": ASSIGNED_PODS, None: Q()}
_UNCHECKED_IF_FORBIDDEN = {
    POD_GROUPS.name: "PodGroups",
    RESERVATIONS.name: "Reservations",
    NAMESPACES.name: "the labels of namespaces",
    SCHEDULER.name: "the scheduler's configuration",
}
_decode_sums = msgspec.json.Decoder(RequestSums).decode
_decode_status = msgspec.json.Decoder(QuotaStatus).decode

_decorated_quotas = Memo[Quota, Quota]()
_decoded_sums = Memo[str, RequestSums]()
_decoded_statuses = Memo[str, QuotaStatus]()
_decorated_sums = Memo[RequestSums, list[Demand]]()
_trees = Memo[tuple[list[Quota], KoordinatorConfig], QuotaTree]()
_states = Memo[object, SchedulerState]()


@cache
def decorators() -> plugins.Decorators:
    return plugins.load(settings.DECORATORS)


class Snapshot:
    """A cluster's quotas, pod requests and allocatable. Threads share what it holds, so do not modify any of it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._config = cluster, cluster.config
        self._quotas_by_key = QUOTAS.shared_records(cluster)
        self.quotas = list(self._quotas_by_key.values())
        """Every stored quota, including those that share a name or are being deleted."""
        sums = PodRequestSum.objects.filter(cluster=cluster).order_by("namespace", "quota_label")
        self._sums_by_row = _decoded_sums.get_many(cluster.pk, dict(sums.values_list("pk", "sums")), _decode_sums)
        self._sums = self._sums_by_row.values()
        totals = ClusterTotals.objects.filter(cluster=cluster)
        self._allocatable: Allocatable = totals.values_list("allocatable", flat=True).first() or Allocatable()

    @property
    def demand(self) -> list[Demand]:
        return [demand for sums in self._sums for demand in sums.plain]

    @cached_property
    def state(self) -> SchedulerState:
        """What the scheduler computes. It includes every quota in the mirror, even those that have no row yet."""
        return self._compute("plain", self.quotas, self.demand, self._allocatable.plain)

    @cached_property
    def gpus_by_key(self) -> dict[DemandKey, GpuSums]:
        """Only the keys whose pods hold or wait for cards."""
        return {sums.plain[0].key: sums.gpus for sums in self._sums if sums.gpus.held or sums.gpus.waiting}

    @cached_property
    def gpus_by_quota(self) -> dict[str, GpuSums]:
        """The cards of each quota's subtree."""
        return subtree_gpus(self.state, self.gpus_by_key)

    @cached_property
    def decorated(self) -> SchedulerState | None:
        """The same with decorators applied. None if no quota has a budget and the settings name no decorator."""
        chain, cluster_id = decorators(), self._cluster.pk
        if not chain.has_plug_ins and not gpu_model.has_budgets(self.quotas):
            return self.state if chain.requested else None
        demands = self._decorated_demand
        if not chain.has_plug_ins and not gpu_model.changes_runtimes(self.state):
            budgeted = {
                name: quota for name, quota in self.state.tree.quotas.items() if BUDGETS in quota.spec.annotations
            }
            capped = _decorated_quotas.get_many(cluster_id, budgeted, chain.quota)
            state = gpu_model.with_budgets(self.state, capped, self.gpus_by_quota, demands)
            return replace(state, total=self._allocatable.decorated)
        quotas = list(_decorated_quotas.get_many(cluster_id, self._quotas_by_key, chain.quota).values())
        if (quotas, demands, self._allocatable.decorated) == (self.quotas, self.state.demand, self._allocatable.plain):
            return self.state
        return self._compute("decorated", quotas, demands, self._allocatable.decorated)

    @cached_property
    def decorated_keys(self) -> dict[DemandKey, list[DemandKey]]:
        """For the pods that decorators change, maps their namespace and quota label to those they have afterwards."""
        changed = (sums for sums in self._sums if sums.plain and sums.decorated)
        return {sums.plain[0].key: [demand.key for demand in sums.after_decorators] for sums in changed}

    @cached_property
    def start_inputs(self) -> StartInputs:
        """What decides whether pods start."""
        cluster = self._cluster
        return StartInputs(
            quotas=self.state,
            nodes=node_snapshot(cluster, self._namespace_labels),
            pod_groups=POD_GROUPS.shared_records(cluster),
            fetch=partial(pods_of, cluster),
            now=cluster.clock,
            missing=tuple(words for name, words in _UNCHECKED_IF_FORBIDDEN.items() if name in self.forbidden),
            nominated=tuple(_pods_where(cluster, PENDING_PODS, Q(record__contains='"nominated_node":"'))),
            enforcement=self._enforcement if cluster.enforce_budgets else None,
        )

    @property
    def enforced_inputs(self) -> StartInputs:
        """`start_inputs` as they are once budgets are enforced."""
        return replace(self.start_inputs, enforcement=self._enforcement)

    @cached_property
    def _enforcement(self) -> Enforcement:
        """It has the pods by model even if no quota has a budget, because a preview may add the first one."""
        return Enforcement(decorators(), self._decorated_demand)

    @cached_property
    def _decorated_demand(self) -> list[Demand]:
        by_row = _decorated_sums.get_many(self._cluster.pk, self._sums_by_row, lambda sums: sums.after_decorators)
        return [demand for row in by_row.values() for demand in row]

    @cached_property
    def admission_inputs(self) -> AdmissionInputs:
        """What decides how the API server and its webhooks rewrite or refuse a new pod."""
        cluster = self._cluster
        return AdmissionInputs(
            state=self.state,
            colocation_profiles=list(COLOCATION_PROFILES.shared_records(cluster).values()),
            priority_classes=None if PRIORITY_CLASSES.name in self.forbidden else PRIORITY_CLASSES.records(cluster),
            namespace_labels=self._namespace_labels,
            quota_profiles=list(PROFILES.shared_records(cluster).values()),
        )

    @cached_property
    def forbidden(self) -> set[str]:
        """The names of the watched resources that koordui may not read. One whose CRD is absent is only empty."""
        statuses = WatchStatus.objects.filter(cluster=self._cluster, state=WatchStatus.State.FORBIDDEN)
        return set(statuses.values_list("resource", flat=True))

    @cached_property
    def _namespace_labels(self) -> dict[str, dict[str, str]]:
        return {name: namespace.labels for name, namespace in NAMESPACES.shared_records(self._cluster).items()}

    def _compute(self, variant: str, quotas: list[Quota], demands: list[Demand], total: Resources) -> SchedulerState:
        # In control mode, batch and mid resources change all the time. That matters only if a quota limits them.
        limited = {resource for quota in quotas if quota.name not in BUILT_IN for resource in quota.max}
        inputs = quotas, demands, {resource: total.get(resource) for resource in limited}, self._config
        key, config = (self._cluster.pk, variant), self._config
        tree = _trees.get(key, (quotas, config), lambda given: build_tree(*given))
        similar = _states.latest(key) or _states.latest((self._cluster.pk, "plain"))
        state = _states.get(key, inputs, lambda _: compute_in(tree, demands, total, config, similar))
        return replace(state, total=total)


def derivation(cluster: Cluster, row: QuotaRow) -> dict[str, list[RuntimeShare]]:
    """Explains the runtime in a quota's row, from the rows of its ancestors and of their siblings."""
    if not row.runtime:
        return {}
    path = [*row.ancestors, row.name]
    rows = QuotaRow.objects.filter(cluster=cluster, parent__in=[ROOT, *row.ancestors])
    totals = Subquery(ClusterTotals.objects.filter(cluster=cluster).values("available"))
    # One statement reads both, so that no pass can come between them.
    found = list(rows.values_list("name", STATUS_JSON, Case(When(name=row.name, then=totals))))
    statuses = _decoded_statuses.get_many(cluster.pk, {name: text for name, text, _ in found}, _decode_status)
    by_tree: dict[str, Resources] = next((shared for *_, shared in found if shared), {})
    available = by_tree.get(tree_id(row.record, cluster.config))
    if available is not None and _is_path(path, statuses):
        return derive_along(path, statuses, available, cluster.config)
    # The rows are not enough if the reconciler has not run since an upgrade, or is just writing them.
    state = Snapshot(cluster).state
    return derive(state, row.name) if row.name in state.statuses else {}


def _is_path(names: list[str], statuses: dict[str, QuotaStatus]) -> bool:
    """Whether each of these quotas has a runtime, and is the child of the one before it."""
    return all(
        name in statuses and statuses[name].runtime and statuses[name].quota.parent == parent
        for parent, name in pairwise([ROOT, *names])
    )


def pods_of(cluster: Cluster, keys: Collection[DemandKey], selection: PodSelection) -> Iterator[Pod]:
    """The unfinished pods with these namespaces and quota labels: either the pending ones or those on a node."""
    return (PODS.decode(record) for _, _, record in pod_records(cluster, keys, selection))


def release_dependent_pods(cluster: Cluster) -> Iterator[Pod]:
    """The few unfinished pods that releases can count differently. The database finds them without decoding any."""
    marked = Q()
    for field in ("without_pod_level", "replaced", "deleted"):
        marked |= Q(record__contains=f'"{field}":')
    return _pods_where(cluster, marked, Q(finished=False))


def pending_pods(cluster: Cluster) -> list[Pod]:
    return list(_pods_where(cluster, PENDING_PODS))


def terminating_pods(cluster: Cluster) -> Iterator[Pod]:
    """The unfinished pods on nodes that are being deleted. This reads every pod, but only once it is iterated."""
    candidates = _pods_where(cluster, ASSIGNED_PODS, Q(record__contains='"deleted":'))
    yield from (pod for pod in candidates if pod.deleted is not None)


def _pods_where(cluster: Cluster, *conditions: Q) -> Iterator[Pod]:
    return map(PODS.decode, PODS.rows(cluster).filter(*conditions).values_list("record", flat=True))


def workload_key(workload: Workload) -> WorkloadKey:
    return *demand_key(workload.pods[0]), workload.name


def pending_workloads(cluster: Cluster, keys: Collection[WorkloadKey]) -> list[Workload]:
    """The pods of those of these workloads that are still pending."""
    pods = pods_of(cluster, {key[:2] for key in keys}, "pending") if keys else ()
    return [workload for workload in group_pods(pods) if workload_key(workload) in keys]


def starting_workloads(cluster: Cluster) -> list[Workload]:
    """The pending workloads that have pods which start, and so take room before any later workload."""
    rows = PendingWorkload.objects.filter(cluster=cluster, starting__gt=0)
    return pending_workloads(cluster, set(rows.values_list("namespace", "quota_label", "name")))


def knows_starts(cluster: Cluster) -> bool:
    """False until this release has read the whole cluster once. Earlier releases stored too little of each pod."""
    return cluster.synced or ReconcilerStatus.objects.filter(cluster=cluster, reconciler=STARTS).exists()


def require_known_starts(cluster: Cluster) -> None:
    """Refuses the request until `knows_starts`."""
    if not knows_starts(cluster):
        message = "koordui is still reading this cluster, so it cannot tell yet. Try again when it has finished."
        raise RequestRefused.because(409, "not_synced", message)


def pod_records(
    cluster: Cluster, keys: Collection[DemandKey], selection: PodSelection | None = None
) -> Iterator[tuple[str, str, str]]:
    """The namespace, quota label and undecoded record of each pod. With no `selection`, finished pods are included."""
    pods = PODS.rows(cluster).filter(_POD_SELECTIONS[selection]).values_list("namespace", "quota_label", "record")
    # Pending pods are few and have an index of their own, so one query serves any number of keys.
    for batch in batches(sorted(set(keys)), len(keys) if selection == "pending" else _KEYS_PER_QUERY):
        wanted, candidates = set(batch), pods
        if len(batch) <= _KEYS_PER_QUERY:
            namespaces, labels = map(set, zip(*batch, strict=True))
            candidates = pods.filter(namespace__in=namespaces, quota_label__in=labels)
        yield from (row for row in candidates.iterator() if row[:2] in wanted)


def pod_locations(cluster: Cluster) -> PodLocations:
    """Which quota labels and namespaces have pods. Few of the webhook's rules ask, so each is read on first use."""
    sums = PodRequestSum.objects.filter(cluster=cluster)
    return PodLocations(
        quota_labels=SimpleLazyObject(lambda: set(sums.values_list("quota_label", flat=True))),
        namespaces=SimpleLazyObject(lambda: set(sums.values_list("namespace", flat=True))),
    )


def exclude_terminating(quotas: Iterable[Quota]) -> list[Quota]:
    """Koordinator and koordui both treat a deleted quota as gone, even while a finalizer keeps its object."""
    return [quota for quota in quotas if not quota.observed.deleting]


def quotas_by_name(cluster: Cluster, names: Iterable[str]) -> dict[str, list[Quota]]:
    """The quotas with each name, sorted by namespace. If several share a name, the first one counts."""
    # No quota has such a name, and PostgreSQL refuses to look for one.
    named = QUOTAS.named(cluster, (name for name in names if name.isprintable()))
    by_namespace = sorted(exclude_terminating(named), key=lambda quota: quota.namespace)
    return grouped((quota.name, quota) for quota in by_namespace)


def paths(cluster: Cluster, names: Iterable[str]) -> dict[str, str]:
    """The path of each of these quotas that exists. This reads only their ancestors, with one query for each level."""

    def read_parents(names: Iterable[str]) -> dict[str, str]:
        return {name: quotas[0].parent for name, quotas in quotas_by_name(cluster, names).items()}

    existing = read_parents(set(names) - {ROOT})
    parents = load_ancestors(existing, read_parents)
    return {name: quota_path(reversed(lineage(name, parents))) for name in existing}
