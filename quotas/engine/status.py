"""Computes every quota's status: request and used from the leaves up, then runtime from the root down.

`compute` returns the `SchedulerState` that admission, explanations and previews all start from.
"""

from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from koordui.core.capabilities import Capability
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.quantity import step_of
from koordui.core.resources import Resources, add_to, max_resources, subtract, total
from quotas.engine.demand import Demand, cluster_total, merge_demand, sum_demand
from quotas.engine.records import BUILT_IN, DEFAULT, IGNORE_DEFAULT_TREE, ROOT, SYSTEM, Quota
from quotas.engine.shares import divide, scale_mins, to_steps
from quotas.engine.tree import QuotaTree, build_tree, tree_id

_SUMMED_FROM = {
    "child_request": "limited",
    "used": "used",
    "non_preemptible_request": "non_preemptible_request",
    "non_preemptible_used": "non_preemptible_used",
    "allocated": "guaranteed",
}
"""The fields of a parent's status that are sums, each with the field of its children that it adds up."""


class QuotaStatus(Struct, gc=False):
    """What the scheduler computes for one quota and its subtree. The dicts may be shared, so do not modify them."""

    quota: Quota
    pods: int = 0
    pending: int = 0
    child_request: Resources = {}
    """What the quota's own pods and its children request."""
    request: Resources = {}
    """`child_request`, raised to min if the quota does not lend."""
    limited: Resources = {}
    """`request` capped at max. This is what the quota requests from its parent."""
    used: Resources = {}
    non_preemptible_request: Resources = {}
    non_preemptible_used: Resources = {}
    allocated: Resources = {}
    """This and `guaranteed` are empty unless the feature gate ``ElasticQuotaGuaranteeUsage`` is on."""
    guaranteed: Resources = {}
    lends: bool = True
    weight: Resources = {}
    scaled_min: Resources = {}
    runtime: Resources = {}
    """Empty for built-in and detached quotas, and with ``enableRuntimeQuota`` off. A missing resource is unlimited."""


class SiblingPool(Struct, frozen=True):
    """The resources that the children of one parent share."""

    available: Resources
    resources: Collection[str]
    members: list[str]


class SchedulerState(Struct, frozen=True):
    """The quota tree with the status of every quota. See `compute`."""

    config: KoordinatorConfig
    tree: QuotaTree
    demand: list[Demand]
    total: Resources
    statuses: dict[str, QuotaStatus]
    """In the order of `tree.quotas`."""
    top_pools: dict[str, SiblingPool]
    """What the top-level quotas of each tree share, by tree id. The default tree's id is empty."""
    capped: Resources
    """Its keys are the resources that a decorator has capped on some quota."""
    exact_rounding: bool
    """Whether shares are rounded by largest remainder, as they are after v1.8."""

    def limit(self, status: QuotaStatus) -> Resources:
        """The most that the scheduler lets a quota use: its runtime, or its max with ``enableRuntimeQuota`` off."""
        return status.runtime if self.config.enable_runtime_quota else status.quota.max

    def counted(self, name: str) -> Resources | None:
        """Its keys are the resources that the quota charges its own pods for. None if it charges them for all."""
        only_max = self.config.scheduler.has(Capability.COUNTS_ONLY_MAX_KEYS)
        return _counted(self.tree.quotas[name], self.capped) if only_max else None

    def top_pool(self, name: str) -> SiblingPool:
        """The pool at the top of the quota's tree. The quota must not be detached."""
        return self.top_pools[tree_id(self.tree.quotas[name], self.config)]

    def pool(self, name: str, statuses: Mapping[str, QuotaStatus]) -> SiblingPool:
        """The pool that the quota's runtime comes from. `statuses` must have its parent."""
        parent = self.tree.parents[name]
        return self.top_pool(name) if parent == ROOT else self.pool_below(statuses[parent])

    def pool_below(self, parent: QuotaStatus) -> SiblingPool:
        """What a parent's children share: the resources in its max or, before v1.6, those in any of theirs."""
        children = self.tree.children[parent.quota.name]
        if self.config.scheduler.has(Capability.COUNTS_ONLY_MAX_KEYS):
            return SiblingPool(parent.runtime, parent.quota.max, children)
        resources = {resource for name in children for resource in self.tree.quotas[name].max}
        return SiblingPool(parent.runtime, sorted(resources), children)

    def has_runtime(self, name: str) -> bool:
        return self.config.enable_runtime_quota and name not in BUILT_IN and name not in self.tree.detached


def compute(
    quotas: Iterable[Quota],
    demand: Iterable[Demand],
    cluster: Resources,
    config: KoordinatorConfig,
    previous: SchedulerState | None = None,
) -> SchedulerState:
    """The state that a freshly started scheduler reaches. `cluster` is the sum of every node's `node_share`.

    `previous` only saves time: runtimes whose inputs have not changed are copied from it.
    """
    return compute_in(build_tree(quotas, config), list(demand), cluster, config, previous)


def compute_in(
    tree: QuotaTree,
    demand: list[Demand],
    cluster: Resources,
    config: KoordinatorConfig,
    previous: SchedulerState | None,
) -> SchedulerState:
    """`compute`, for a caller that already has the tree.

    If `previous` has the very same tree, only the quotas whose pods have changed and their ancestors are summed again.
    """
    previous = previous if previous and previous.config == config else None
    if same := previous if previous and previous.tree is tree else None:
        stale, capped = _with_other_pods(same, demand), same.capped
    else:
        stale = list(reversed(tree.quotas))
        capped = {resource: 0 for quota in tree.quotas.values() for resource in quota.caps}
    summed = {name: QuotaStatus(tree.quotas[name]) for name in reversed(stale)}
    statuses = same.statuses | summed if same else summed
    _charge_pods(summed, tree, demand, capped, config)
    for name in stale:
        _add_children(statuses[name], statuses, tree, config)
        _derive_request(statuses[name], config)
    top_pools = _top_pools(statuses, tree, cluster, config)
    largest_remainder = config.scheduler.has(Capability.LARGEST_REMAINDER)
    state = SchedulerState(config, tree, demand, cluster, statuses, top_pools, capped, largest_remainder)
    if config.enable_runtime_quota and same:
        _update_runtimes(state, same, set(stale))
    elif config.enable_runtime_quota:
        _set_runtimes(state, previous)
    return state


def _with_other_pods(state: SchedulerState, demand: list[Demand]) -> list[str]:
    """The quotas whose subtrees may have other pods with `demand`. Children come before their parents."""
    old, new = ({id(sums): sums for sums in side} for side in (state.demand, demand))
    charged = (state.tree.place((old.get(key) or new[key]).key).quota for key in old.keys() ^ new.keys())
    return [*state.tree.with_ancestors(filter(None, charged)), ROOT]


def compute_from(
    quotas: Iterable[Quota], pods: Iterable[Pod], nodes: Iterable[Node], config: KoordinatorConfig, now: float
) -> SchedulerState:
    """`compute`, for a caller that has the pods and nodes instead of their sums."""
    return compute(quotas, sum_demand(pods, config, now), cluster_total(nodes), config)


def recompute_lineage(
    state: SchedulerState,
    name: str,
    edits: Mapping[str, Quota],
    resources: Collection[str],
    precision: int = 1,
) -> list[QuotaStatus]:
    """The status of a quota and its ancestors, nearest first, if the `edits` were made.

    This is much faster than `compute`: it works out runtime only for `resources`, and only on the way down to that
    quota. An edit may change min, max and weight. A `precision` of 1000 rounds 1000 times finer than the scheduler.
    """
    if name == ROOT:
        return [state.statuses[ROOT]]
    tree, lineage = state.tree, state.tree.lineage(name)
    updated = {
        member: replace(state.statuses[member], quota=edits.get(member, tree.quotas[member]), runtime={})
        for member in tree.with_ancestors((name, *edits))
    }
    for member, new in updated.items():
        old = state.statuses[member]
        _derive_request(new, state.config)
        if parent := updated.get(tree.parents.get(member, ROOT)):
            parent.child_request = total((parent.child_request, subtract(new.limited, old.limited)))
            parent.allocated = total((parent.allocated, subtract(new.guaranteed, old.guaranteed)))
    if state.has_runtime(name):
        for member in reversed(lineage):
            pool = state.pool(member, updated)
            siblings = [updated.get(sibling) or state.statuses[sibling] for sibling in pool.members]
            index = pool.members.index(member)
            for resource in filter(resources.__contains__, pool.resources):
                _, runtimes = _share_resource(pool, resource, siblings, state, precision)
                updated[member].runtime[resource] = runtimes[index]
    return [updated[member] for member in lineage]


def with_changes(state: SchedulerState, edits: Mapping[str, Quota], added: Iterable[Demand] = ()) -> SchedulerState:
    """What `compute` would give after the `edits`, and with the `added` pods. Negative sums take pods away.

    It recomputes only the quotas that are affected. An edit may change the amounts of min, max and weight.
    """
    added, config = list(added), state.config
    tree = replace(state.tree, quotas={**state.tree.quotas, **edits}) if edits else state.tree
    charged = filter(None, (tree.place(sums.key).quota for sums in added))
    touched = [*tree.with_ancestors((*edits, *charged)), ROOT]
    statuses = dict(state.statuses)
    for name in touched:
        sums = {field: dict(getattr(statuses[name], field)) for field in _SUMMED_FROM}
        statuses[name] = replace(statuses[name], quota=tree.quotas[name], **sums)
    _charge_pods(statuses, tree, added, state.capped, config)
    for name in touched:
        old, new, parent_name = state.statuses[name], statuses[name], tree.parents.get(name)
        _derive_request(new, config)
        if parent_name and not (parent_name == ROOT and tree_id(new.quota, config)):
            parent = statuses[parent_name]
            parent.pods += new.pods - old.pods
            parent.pending += new.pending - old.pending
            for field, source in _SUMMED_FROM.items():
                add_to(getattr(parent, field), subtract(getattr(new, source), getattr(old, source)))
    pools = (
        state.top_pools if {DEFAULT, SYSTEM}.isdisjoint(touched) else _top_pools(statuses, tree, state.total, config)
    )
    changed = replace(state, tree=tree, demand=with_demand(state.demand, added), statuses=statuses, top_pools=pools)
    if config.enable_runtime_quota:
        _update_runtimes(changed, state, set(touched))
    return changed


def with_demand(demand: list[Demand], added: list[Demand]) -> list[Demand]:
    """The sums with the `added` ones. Negative sums take pods away."""
    if not (keys := {sums.key for sums in added}):
        return demand
    kept, affected = list[Demand](), list[Demand]()
    for sums in demand:
        (affected if (sums.namespace, sums.label) in keys else kept).append(sums)
    return kept + [sums for sums in merge_demand([*affected, *added]) if sums.pods]


def _update_runtimes(state: SchedulerState, previous: SchedulerState, touched: set[str]) -> None:
    """Shares again from the top down, but only the resources for which something has changed in a pool.

    The statuses that are not `touched` are still those of `previous`.
    """
    statuses, before = state.statuses, previous.statuses
    pools = [(pool, previous.top_pools[key]) for key, pool in state.top_pools.items()]
    for pool, old_pool in pools:
        pairs = [(statuses[name], before[name]) for name in touched.intersection(pool.members)]
        changed = _changed_resources(pool, old_pool, pairs)
        for new, old in pairs:
            new.runtime, new.scaled_min = old.runtime, old.scaled_min if new.quota is old.quota else new.scaled_min
        if changed is None or changed:
            for name in pool.members:
                statuses[name] = replace(statuses[name], runtime=dict(before[name].runtime) if changed else {})
            _share_pool(replace(pool, resources=changed) if changed else pool, state)
        for name in pool.members:
            new, old = statuses[name], before[name]
            if name in BUILT_IN and new.runtime:
                new.runtime = {}
            elif name in state.tree.children and (name in touched or new.runtime != old.runtime):
                pools.append((state.pool_below(new), previous.pool_below(old)))


def _changed_resources(
    pool: SiblingPool, old_pool: SiblingPool, pairs: list[tuple[QuotaStatus, QuotaStatus]]
) -> list[str] | None:
    """`pairs` has the new and the old status of the members that differ. None if a quota itself was edited."""
    if list(pool.resources) != list(old_pool.resources) or any(new.quota is not old.quota for new, old in pairs):
        return None
    amounts = [(pool.available, old_pool.available)]
    for new, old in pairs:
        amounts += (new.limited, old.limited), (new.guaranteed, old.guaranteed)
    return [name for name in pool.resources if any(new.get(name) != old.get(name) for new, old in amounts)]


def _counted(quota: Quota, capped: Resources) -> Resources:
    return quota.max | capped if capped else quota.max


def _charge_pods(
    statuses: dict[str, QuotaStatus],
    tree: QuotaTree,
    demand: list[Demand],
    capped: Resources,
    config: KoordinatorConfig,
) -> None:
    """Leaves out the pods of quotas that are not in `statuses`."""
    only_max = config.scheduler.has(Capability.COUNTS_ONLY_MAX_KEYS)
    # A scheduler that counts every resource still guarantees only those that some quota of the tree limits.
    limited = _limited_resources(tree, config) if config.guarantee_usage and not only_max else None
    for sums in demand:
        name = tree.place((sums.namespace, sums.label)).quota
        if name not in statuses:
            continue
        status = statuses[name]
        counted = _counted(status.quota, capped) if only_max else sums.request
        status.pods += sums.pods
        status.pending += sums.pending
        _add_counted(status.child_request, sums.request, counted)
        _add_counted(status.used, sums.used, counted)
        if sums.non_preemptible_request:
            _add_counted(status.non_preemptible_request, sums.non_preemptible_request, counted)
            _add_counted(status.non_preemptible_used, sums.non_preemptible_used, counted)
        if config.guarantee_usage:
            _add_counted(status.allocated, sums.used, limited[tree_id(status.quota, config)] if limited else counted)


def _add_counted(target: Resources, more: Resources, counted: Collection[str]) -> None:
    for resource, amount in more.items():
        if resource in counted:
            target[resource] = target.get(resource, 0) + amount


def _add_children(
    parent: QuotaStatus, statuses: Mapping[str, QuotaStatus], tree: QuotaTree, config: KoordinatorConfig
) -> None:
    for name in reversed(tree.children.get(parent.quota.name, ())):
        child = statuses[name]
        if parent.quota.name == ROOT and tree_id(child.quota, config):
            continue
        parent.pods += child.pods
        parent.pending += child.pending
        add_to(parent.child_request, child.limited)
        add_to(parent.used, child.used)
        if child.non_preemptible_request:
            add_to(parent.non_preemptible_request, child.non_preemptible_request)
            add_to(parent.non_preemptible_used, child.non_preemptible_used)
        if child.guaranteed:
            add_to(parent.allocated, child.guaranteed)


def _derive_request(status: QuotaStatus, config: KoordinatorConfig) -> None:
    """Works out what a quota requests from its parent, given what its pods and children request from it."""
    quota = status.quota
    # The scheduler ignores a built-in quota's min until a pod is charged to that quota.
    built_in = quota.name in BUILT_IN
    status.lends = quota.allow_lent and not config.guarantee_usage
    status.weight = quota.shared_weight if any(quota.shared_weight.values()) else quota.max
    status.scaled_min = {} if built_in else quota.min
    status.request = status.child_request
    if not status.lends and (not built_in or any(status.request.values())):
        status.request = max_resources(status.request, quota.min)
    if config.guarantee_usage and (not built_in or any(status.allocated.values())):
        status.guaranteed = max_resources(status.allocated, quota.min)
    status.limited = status.request
    for resource, maximum in quota.max.items():
        if status.request.get(resource, maximum) > maximum:
            status.limited = status.limited | {resource: maximum}


def _top_pools(
    statuses: dict[str, QuotaStatus], tree: QuotaTree, cluster: Resources, config: KoordinatorConfig
) -> dict[str, SiblingPool]:
    totals = {"": subtract(cluster, total((statuses[DEFAULT].used, statuses[SYSTEM].used)))}
    for quota in tree.quotas.values():
        if quota.is_root and (key := tree_id(quota, config)) and key not in totals:
            totals[key] = quota.observed.total
            if quota.spec.labels.get(IGNORE_DEFAULT_TREE) != "true":
                totals[""] = subtract(totals[""], quota.observed.total)
    resources = _limited_resources(tree, config)
    if not config.scheduler.has(Capability.COUNTS_ONLY_MAX_KEYS):
        # As on every other level, only the members' own maxes count.
        resources = {key: set() for key in resources}
        for name in set(tree.children[ROOT]).difference(BUILT_IN):
            resources[tree_id(tree.quotas[name], config)].update(tree.quotas[name].max)
    pools = {key: SiblingPool(totals.get(key, {}), sorted(names), []) for key, names in resources.items()}
    for name in tree.children[ROOT]:
        pools[tree_id(tree.quotas[name], config)].members.append(name)
    return pools


def _limited_resources(tree: QuotaTree, config: KoordinatorConfig) -> dict[str, set[str]]:
    """By tree id, the resources in the max of any quota that is not built in."""
    resources: dict[str, set[str]] = {"": set()}
    for name, quota in tree.quotas.items():
        if name not in BUILT_IN:
            resources.setdefault(tree_id(quota, config), set()).update(quota.max)
    return resources


def _set_runtimes(state: SchedulerState, previous: SchedulerState | None) -> None:
    statuses, children = state.statuses, state.tree.children
    for pool in state.top_pools.values():
        _share_pool(pool, state)
    for name, status in statuses.items():
        if name in children and state.has_runtime(name) and not (previous and _copy_runtimes(name, state, previous)):
            _share_pool(state.pool_below(status), state)
    # The built-in quotas compete for a share, which the scheduler then throws away.
    statuses[DEFAULT].runtime, statuses[SYSTEM].runtime = {}, {}


def _copy_runtimes(parent: str, state: SchedulerState, previous: SchedulerState) -> bool:
    """Gives a parent's children their previous runtimes. Returns False instead if any input to those has changed."""
    children = state.tree.children[parent]
    if previous.tree.children.get(parent) != children or not previous.has_runtime(parent):
        return False
    new_parent, old_parent = state.statuses[parent], previous.statuses[parent]
    if new_parent.runtime != old_parent.runtime or new_parent.quota.max != old_parent.quota.max:
        return False
    pairs = [(state.statuses[name], previous.statuses[name]) for name in children]
    if any(_runtime_inputs(new) != _runtime_inputs(old) for new, old in pairs):
        return False
    for new, old in pairs:
        new.runtime, new.scaled_min = old.runtime, old.scaled_min
    return True


def _runtime_inputs(status: QuotaStatus) -> tuple[object, ...]:
    return status.limited, status.quota.min, status.quota.max.keys(), status.weight, status.guaranteed, status.lends


def _share_pool(pool: SiblingPool, state: SchedulerState) -> None:
    members = [state.statuses[name] for name in pool.members]
    mins = [member.scaled_min for member in members]
    for resource in pool.resources:
        scaled_mins, runtimes = _share_resource(pool, resource, members, state)
        for member, unscaled, scaled, runtime in zip(members, mins, scaled_mins, runtimes, strict=True):
            member.runtime[resource] = runtime
            if unscaled.get(resource, scaled) != scaled:
                member.scaled_min = member.scaled_min | {resource: scaled}


def _share_resource(
    pool: SiblingPool, resource: str, members: list[QuotaStatus], state: SchedulerState, precision: int = 1
) -> tuple[list[int], list[int]]:
    """The scaled min and the runtime of each member."""
    config, step = state.config, step_of(resource) // precision
    mins = [0 if member.quota.name in BUILT_IN else member.quota.min.get(resource, 0) for member in members]
    if config.in_effect.enable_min_quota_scale and resource in pool.available:
        mins = scale_mins(mins, pool.available[resource], step)
    floors = mins
    if config.guarantee_usage:
        floors = [max(low, member.guaranteed.get(resource, 0)) for low, member in zip(mins, members, strict=True)]
    runtimes = divide(
        -(-pool.available.get(resource, 0) // step),
        to_steps([member.limited.get(resource, 0) for member in members], step),
        to_steps(floors, step),
        to_steps([member.weight.get(resource, 0) for member in members], step_of(resource)),
        [member.lends for member in members],
        exact=state.exact_rounding,
    )
    return mins, [count * step for count in runtimes]
