"""Every quota's figures: sums from the leaves up, then runtime from the root down.

`compute` gives the `SchedulerState` that admission, explanations and previews all take.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.resources import Resources, add_to, max_resources, subtract, total
from quotas.engine.demand import Demand, cluster_total, sum_demand
from quotas.engine.records import BUILT_IN, DEFAULT, IGNORE_DEFAULT_TREE, ROOT, SYSTEM, Quota
from quotas.engine.shares import divide, scale_mins, step_of, to_steps
from quotas.engine.tree import QuotaTree, build_tree, tree_id


class QuotaStatus(Struct, gc=False):
    """The settled state of one quota, subtree included. Its lists may be shared, so do not modify them."""

    quota: Quota
    pods: int = 0
    pending: int = 0
    child_request: Resources = field(default_factory=dict)
    """What its own pods and its children ask for."""
    request: Resources = field(default_factory=dict)
    """`child_request`, or min where that is more and the quota does not lend."""
    limited: Resources = field(default_factory=dict)
    """`request` capped at max: what it asks of its parent."""
    used: Resources = field(default_factory=dict)
    non_preemptible_request: Resources = field(default_factory=dict)
    non_preemptible_used: Resources = field(default_factory=dict)
    allocated: Resources = field(default_factory=dict)
    """Empty without ``ElasticQuotaGuaranteeUsage``, as `guaranteed` is."""
    guaranteed: Resources = field(default_factory=dict)
    lends: bool = True
    weight: Resources = field(default_factory=dict)
    scaled_min: Resources = field(default_factory=dict)
    runtime: Resources = field(default_factory=dict)
    """Empty for built-in and detached quotas, and with ``enableRuntimeQuota`` off. A missing resource is unlimited."""


class SiblingPool(Struct, frozen=True):
    """What a set of siblings shares."""

    available: Resources
    resources: Collection[str]
    members: list[str]


class SchedulerState(Struct, frozen=True):
    setup: KoordinatorConfig
    tree: QuotaTree
    demand: list[Demand]
    total: Resources
    statuses: dict[str, QuotaStatus]
    """In the order of `tree.quotas`."""
    top_pools: dict[str, SiblingPool]
    """What the top-level quotas of each tree share, by tree id. The default tree's id is empty."""
    capped: Resources
    """Has a key for each resource that some quota caps."""
    exact_rounding: bool
    """Whether shares are rounded by largest remainder, as they are after v1.8."""

    def limit(self, figures: QuotaStatus) -> Resources:
        """What the scheduler holds a quota's use to."""
        return figures.runtime if self.setup.enable_runtime_quota else figures.quota.max

    def counted(self, name: str) -> Resources:
        """Has a key for each resource that a quota charges its own pods for."""
        return _counted(self.tree.quotas[name], self.capped)

    def top_pool(self, name: str) -> SiblingPool:
        """The pool at the top of the tree that a quota belongs to, unless it is detached."""
        return self.top_pools[tree_id(self.tree.quotas[name], self.setup)]

    def pool(self, name: str, figures: Mapping[str, QuotaStatus]) -> SiblingPool:
        """The pool that an attached quota draws from, given its parent's figures."""
        parent = self.tree.parents[name]
        if parent == ROOT:
            return self.top_pool(name)
        return SiblingPool(figures[parent].runtime, figures[parent].quota.max, self.tree.children[parent])

    def has_runtime(self, name: str) -> bool:
        return self.setup.enable_runtime_quota and name not in BUILT_IN and name not in self.tree.detached


def compute(
    quotas: Iterable[Quota],
    demand: Iterable[Demand],
    cluster: Resources,
    setup: KoordinatorConfig,
    like: SchedulerState | None = None,
) -> SchedulerState:
    """The state that a freshly started scheduler settles at. `cluster` is the sum of every `node_share`.

    `like` changes no result. Splits whose inputs are as in that state are copied from it, which saves time.
    """
    tree, demand = build_tree(quotas, setup), list(demand)
    figures = {name: QuotaStatus(quota) for name, quota in tree.quotas.items()}
    capped = {resource: 0 for quota in tree.quotas.values() for resource in quota.caps}
    _charge(figures, tree, demand, capped, setup)
    _sum_up(figures, tree, setup)
    tops = _tops(figures, tree, cluster, setup)
    state = SchedulerState(setup, tree, demand, cluster, figures, tops, capped, setup.release > (1, 8))
    if setup.enable_runtime_quota:
        _share_down(state, like if like and like.setup == setup else None)
    return state


def compute_from(
    quotas: Iterable[Quota], pods: Iterable[Pod], nodes: Iterable[Node], setup: KoordinatorConfig, now: float
) -> SchedulerState:
    """`compute`, for a caller that holds the pods and nodes themselves."""
    return compute(quotas, sum_demand(pods, setup, now), cluster_total(nodes), setup)


def recompute_lineage(
    state: SchedulerState, name: str, extra: Resources, edits: Mapping[str, Quota], resources: Collection[str]
) -> list[QuotaStatus]:
    """The figures of a quota and its ancestors, nearest first, had it `extra` more request and `edits` been made.

    It redoes only the splits on the way down to that quota, and of runtime only `resources`.
    An edit may change min, max and weight.
    """
    if name == ROOT:
        return [state.statuses[ROOT]]
    tree, lineage = state.tree, state.tree.lineage(name)
    fresh: dict[str, QuotaStatus] = {}
    for each in (name, *edits):
        while each not in fresh and each != ROOT:
            old = state.statuses[each]
            fresh[each] = replace(old, quota=edits.get(each, old.quota), runtime={})
            each = tree.parents.get(each, ROOT)
    fresh[name].child_request = total((fresh[name].child_request, extra))
    for each in sorted(fresh, key=tree.depths.__getitem__, reverse=True):
        new, old = fresh[each], state.statuses[each]
        _settle(new, state.setup)
        if parent := fresh.get(tree.parents.get(each, ROOT)):
            parent.child_request = total((parent.child_request, subtract(new.limited, old.limited)))
            parent.allocated = total((parent.allocated, subtract(new.guaranteed, old.guaranteed)))
    if state.has_runtime(name):
        for each in reversed(lineage):
            pool = state.pool(each, fresh)
            members = [fresh.get(member) or state.statuses[member] for member in pool.members]
            index = pool.members.index(each)
            for resource in filter(resources.__contains__, pool.resources):
                fresh[each].runtime[resource] = _share(pool, resource, members, state)[1][index]
    return [fresh[each] for each in lineage]


def _counted(quota: Quota, capped: Resources) -> Resources:
    return quota.max | capped if capped else quota.max


def _charge(
    figures: dict[str, QuotaStatus], tree: QuotaTree, demand: list[Demand], capped: Resources, setup: KoordinatorConfig
) -> None:
    for group in demand:
        name = tree.place((group.namespace, group.label)).quota
        if name is None:
            continue
        own = figures[name]
        counted = _counted(own.quota, capped)
        own.pods += group.pods
        own.pending += group.pending
        _add_counted(own.child_request, group.request, counted)
        _add_counted(own.used, group.used, counted)
        if group.non_preemptible_request:
            _add_counted(own.non_preemptible_request, group.non_preemptible_request, counted)
            _add_counted(own.non_preemptible_used, group.non_preemptible_used, counted)
        if setup.guarantee_usage:
            _add_counted(own.allocated, group.used, counted)


def _add_counted(target: Resources, more: Resources, counted: Resources) -> None:
    for resource, amount in more.items():
        if resource in counted:
            target[resource] = target.get(resource, 0) + amount


def _sum_up(figures: dict[str, QuotaStatus], tree: QuotaTree, setup: KoordinatorConfig) -> None:
    for name, own in reversed(figures.items()):
        _settle(own, setup)
        above = tree.parents.get(name)
        if above is None or (above == ROOT and tree_id(own.quota, setup)):
            continue
        parent = figures[above]
        parent.pods += own.pods
        parent.pending += own.pending
        add_to(parent.child_request, own.limited)
        add_to(parent.used, own.used)
        if own.non_preemptible_request:
            add_to(parent.non_preemptible_request, own.non_preemptible_request)
            add_to(parent.non_preemptible_used, own.non_preemptible_used)
        if own.guaranteed:
            add_to(parent.allocated, own.guaranteed)


def _settle(own: QuotaStatus, setup: KoordinatorConfig) -> None:
    """Derive what a quota asks of its parent from what is asked of it."""
    quota = own.quota
    # The scheduler first looks at a built-in quota's min when a pod is charged to it.
    built_in = quota.name in BUILT_IN
    own.lends = quota.allow_lent and not setup.guarantee_usage
    own.weight = quota.shared_weight if any(quota.shared_weight.values()) else quota.max
    own.scaled_min = {} if built_in else quota.min
    own.request = own.child_request
    if not own.lends and (not built_in or any(own.request.values())):
        own.request = max_resources(own.request, quota.min)
    if setup.guarantee_usage and (not built_in or any(own.allocated.values())):
        own.guaranteed = max_resources(own.allocated, quota.min)
    own.limited = own.request
    for resource, ceiling in quota.max.items():
        if own.request.get(resource, ceiling) > ceiling:
            own.limited = own.limited | {resource: ceiling}


def _tops(
    figures: dict[str, QuotaStatus], tree: QuotaTree, cluster: Resources, setup: KoordinatorConfig
) -> dict[str, SiblingPool]:
    totals = {"": subtract(cluster, total((figures[DEFAULT].used, figures[SYSTEM].used)))}
    resources: dict[str, set[str]] = {"": set()}
    for name, quota in tree.quotas.items():
        if name in BUILT_IN:
            continue
        key = tree_id(quota, setup)
        resources.setdefault(key, set()).update(quota.max)
        if key and quota.is_root and key not in totals:
            totals[key] = quota.observed.total
            if quota.spec.labels.get(IGNORE_DEFAULT_TREE) != "true":
                totals[""] = subtract(totals[""], quota.observed.total)
    tops = {key: SiblingPool(totals.get(key, {}), sorted(names), []) for key, names in resources.items()}
    for name in tree.children[ROOT]:
        tops[tree_id(tree.quotas[name], setup)].members.append(name)
    return tops


def _share_down(state: SchedulerState, like: SchedulerState | None) -> None:
    figures, tree = state.statuses, state.tree
    for pool in state.top_pools.values():
        _share_pool(pool, state)
    for name, own in figures.items():
        if name in tree.children and state.has_runtime(name) and not (like and _copy_split(name, state, like)):
            _share_pool(SiblingPool(own.runtime, own.quota.max, tree.children[name]), state)
    # The built-in quotas compete for a share, which the scheduler then throws away.
    figures[DEFAULT].runtime, figures[SYSTEM].runtime = {}, {}


def _copy_split(parent: str, state: SchedulerState, like: SchedulerState) -> bool:
    """Give a parent's children the runtimes that they have in `like`, if nothing that decides those differs."""
    children = state.tree.children[parent]
    if like.tree.children.get(parent) != children or not like.has_runtime(parent):
        return False
    own, old = state.statuses[parent], like.statuses[parent]
    if own.runtime != old.runtime or own.quota.max != old.quota.max:
        return False
    pairs = [(state.statuses[name], like.statuses[name]) for name in children]
    if any(_claim(new) != _claim(was) for new, was in pairs):
        return False
    for new, was in pairs:
        new.runtime, new.scaled_min = was.runtime, was.scaled_min
    return True


def _claim(own: QuotaStatus) -> tuple[object, ...]:
    return own.limited, own.quota.min, own.weight, own.guaranteed, own.lends


def _share_pool(pool: SiblingPool, state: SchedulerState) -> None:
    members = [state.statuses[name] for name in pool.members]
    mins = [member.scaled_min for member in members]
    for resource in pool.resources:
        scaled, runtimes = _share(pool, resource, members, state)
        for member, written, floor, runtime in zip(members, mins, scaled, runtimes, strict=True):
            member.runtime[resource] = runtime
            if written.get(resource, floor) != floor:
                member.scaled_min = member.scaled_min | {resource: floor}


def _share(
    pool: SiblingPool, resource: str, members: list[QuotaStatus], state: SchedulerState
) -> tuple[list[int], list[int]]:
    """The scaled min and the runtime of each member."""
    setup, step = state.setup, step_of(resource)
    mins = [0 if member.quota.name in BUILT_IN else member.quota.min.get(resource, 0) for member in members]
    if setup.enable_min_quota_scale and resource in pool.available:
        mins = scale_mins(mins, pool.available[resource], step)
    floors = mins
    if setup.guarantee_usage:
        floors = [max(low, member.guaranteed.get(resource, 0)) for low, member in zip(mins, members, strict=True)]
    runtimes = divide(
        -(-pool.available.get(resource, 0) // step),
        to_steps([member.limited.get(resource, 0) for member in members], step),
        to_steps(floors, step),
        to_steps([member.weight.get(resource, 0) for member in members], step),
        [member.lends for member in members],
        exact=state.exact_rounding,
    )
    return mins, [count * step for count in runtimes]
