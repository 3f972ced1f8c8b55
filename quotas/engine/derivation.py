"""Explains a quota's runtime: how each level of the tree was shared out, and who lends and borrows there."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.resources import Resources
from quotas.engine.amounts import format_amounts
from quotas.engine.conditions import borrowed, lent
from quotas.engine.records import BUILT_IN
from quotas.engine.status import QuotaStatus, SchedulerState
from quotas.engine.tree import tree_id


class QuotaAmount(Struct, frozen=True, gc=False):
    quota: str
    amount: int


class RuntimeShare(Struct, frozen=True):
    """How one quota got its runtime of one resource."""

    quota: str
    available: int | None
    """What it and its siblings share: the parent's runtime or, at the top, what the cluster has for quotas."""
    promised: int | None
    """The sum of their mins. A caller that hides the parent sets this and `available` to None."""
    min: int
    scaled_min: int
    guaranteed: int
    max: int | None
    request: int
    weight: int
    runtime: int
    lenders: list[QuotaAmount]
    """The siblings, this quota included, that lend unused min, largest first. They lend to a common pool."""
    borrowers: list[QuotaAmount]
    """The siblings, this quota included, whose runtime is above their min, largest first."""
    message: str


def derive(state: SchedulerState, name: str) -> dict[str, list[RuntimeShare]]:
    """For each resource in a quota's max, the shares from its top-level ancestor down. Empty if it has no runtime."""
    if not state.has_runtime(name):
        return {}
    top_down = state.tree.lineage(name)[::-1]
    return derive_along(top_down, state.statuses, state.top_pool(name).available, state.config)


def derive_along(
    path: Sequence[str], statuses: Mapping[str, QuotaStatus], available: Resources, config: KoordinatorConfig
) -> dict[str, list[RuntimeShare]]:
    """`derive` for the last quota of `path`. It needs only the statuses of the quotas on the path and their siblings.

    `available` is what the top-level quotas of that tree share.
    """
    status = statuses[path[-1]]
    tree = tree_id(status.quota, config)
    children = grouped(
        (member.quota.parent, member)
        for name, member in sorted(statuses.items())
        if name not in BUILT_IN and not member.quota.observed.deleting and tree_id(member.quota, config) == tree
    )
    shares: dict[str, list[RuntimeShare]] = {name: [] for name in sorted(status.quota.max.keys() & status.runtime)}
    for level in map(statuses.__getitem__, path):
        for resource, found in shares.items():
            found.append(_runtime_share(level, children.get(level.quota.parent, []), available, resource))
        available = level.runtime
    return shares


def _runtime_share(
    status: QuotaStatus, members: list[QuotaStatus], available: Resources, resource: str
) -> RuntimeShare:
    return RuntimeShare(
        quota=status.quota.name,
        available=available.get(resource, 0),
        promised=sum(member.quota.min.get(resource, 0) for member in members),
        min=status.quota.min.get(resource, 0),
        scaled_min=status.scaled_min.get(resource, 0),
        guaranteed=status.guaranteed.get(resource, 0),
        max=status.quota.max.get(resource),
        request=status.request.get(resource, 0),
        weight=status.weight.get(resource, 0),
        runtime=status.runtime.get(resource, 0),
        lenders=_largest_first({member.quota.name: lent(member, resource) for member in members}),
        borrowers=_largest_first({member.quota.name: borrowed(member, resource) for member in members}),
        message=_message(status, resource),
    )


def _largest_first(by_quota: dict[str, int]) -> list[QuotaAmount]:
    return sorted((QuotaAmount(*item) for item in by_quota.items() if item[1]), key=lambda entry: -entry.amount)


def _message(status: QuotaStatus, resource: str) -> str:
    sources = (status.child_request, status.limited, status.quota.min, status.scaled_min, status.runtime)
    amounts = [source.get(resource, 0) for source in sources]
    request, limited, minimum, scaled_min, runtime = amounts
    request_text, _, min_text, scaled_text, runtime_text = format_amounts(resource, *amounts)
    start = f"{status.quota.name} requests {request_text}"
    if runtime > request and not status.lends:
        return f"{start}, but it keeps {runtime_text} because it does not lend."
    if runtime >= request:
        return f"{start} and gets all of it." if request else f"{status.quota.name} requests none, so it gets none."
    if runtime >= limited:
        return f"{start} and gets its max, {runtime_text}."
    scaling = ""
    if scaled_min < minimum:
        scaling = f" Its min is scaled down from {min_text}, because the mins add up to more than there is to share."
    if runtime > max(scaled_min, status.guaranteed.get(resource, 0)):
        return (
            f"{start} and gets {runtime_text}: its min of {scaled_text}, plus a share of the rest by weight.{scaling}"
        )
    if runtime > scaled_min:
        return f"{start} and gets {runtime_text}, which is guaranteed because it is in use."
    reason = "it has no shared weight" if status.weight.get(resource, 0) <= 0 else "nothing is left to borrow"
    return f"{start} but gets only its min of {scaled_text}, because {reason}.{scaling}"
