"""Why a runtime is what it is: each split on the way down from the root, with who lends and who borrows."""

from msgspec import Struct

from quotas.engine.amounts import format_amounts
from quotas.engine.conditions import borrowed, lent
from quotas.engine.records import BUILT_IN
from quotas.engine.status import QuotaStatus, SchedulerState, SiblingPool


class QuotaAmount(Struct, frozen=True, gc=False):
    quota: str
    amount: int


class RuntimeShare(Struct, frozen=True):
    """One quota's share of one resource."""

    quota: str
    available: int | None
    """What it and its siblings share: the parent's runtime or, at the top, what the cluster has for quotas."""
    promised: int | None
    """The sum of their mins. A caller that hides the parent sets both to None."""
    min: int
    scaled_min: int
    guaranteed: int
    max: int | None
    request: int
    weight: int
    runtime: int
    lenders: list[QuotaAmount]
    """It and its siblings that leave min idle for others, largest first. Loans are pooled, never made in pairs."""
    borrowers: list[QuotaAmount]
    """It and its siblings whose runtime is above their min, largest first."""
    message: str


def derive(state: SchedulerState, name: str) -> dict[str, list[RuntimeShare]]:
    """For each resource of a quota's max, the steps from its top-level ancestor down. Empty if it has no runtime."""
    if not state.has_runtime(name):
        return {}
    own = state.statuses[name]
    path = [(state.statuses[each], state.pool(each, state.statuses)) for each in reversed(state.tree.lineage(name))]
    return {
        resource: [_step(state, figures, pool, resource) for figures, pool in path]
        for resource in sorted(own.quota.max.keys() & own.runtime.keys())
    }


def _step(state: SchedulerState, own: QuotaStatus, pool: SiblingPool, resource: str) -> RuntimeShare:
    members = [state.statuses[name] for name in pool.members if name not in BUILT_IN]
    return RuntimeShare(
        quota=own.quota.name,
        available=pool.available.get(resource, 0),
        promised=sum(member.quota.min.get(resource, 0) for member in members),
        min=own.quota.min.get(resource, 0),
        scaled_min=own.scaled_min.get(resource, 0),
        guaranteed=own.guaranteed.get(resource, 0),
        max=own.quota.max.get(resource),
        request=own.request.get(resource, 0),
        weight=own.weight.get(resource, 0),
        runtime=own.runtime.get(resource, 0),
        lenders=_loans({member.quota.name: lent(member, resource) for member in members}),
        borrowers=_loans({member.quota.name: borrowed(member, resource) for member in members}),
        message=_message(own, resource),
    )


def _loans(by_quota: dict[str, int]) -> list[QuotaAmount]:
    return sorted((QuotaAmount(*item) for item in by_quota.items() if item[1]), key=lambda loan: -loan.amount)


def _message(own: QuotaStatus, resource: str) -> str:
    name = own.quota.name
    lists = (own.child_request, own.limited, own.quota.min, own.scaled_min, own.runtime)
    values = [each.get(resource, 0) for each in lists]
    asked, wanted, written, scaled, runtime = values
    asks, _, minimum, scaled_min, gets = format_amounts(resource, *values)
    if runtime > asked and not own.lends:
        return f"{name} asks for {asks} but does not lend, so it keeps {gets}."
    if runtime >= asked:
        return f"{name} asks for {asks} and gets all of it." if asked else f"{name} asks for none, so it gets none."
    if runtime >= wanted:
        return f"{name} asks for {asks} and is held to its max, {gets}."
    floor = f"its min of {minimum}"
    if scaled < written:
        floor += f", scaled down to {scaled_min} because the mins add up to more than there is to share"
    if runtime > max(scaled, own.guaranteed.get(resource, 0)):
        return f"{name} asks for {asks} and gets {gets}: {floor}, and a share of the rest by weight."
    if runtime > scaled:
        return f"{name} asks for {asks} and gets {gets}, which is guaranteed because it is in use."
    why = "it has no weight to borrow with" if own.weight.get(resource, 0) <= 0 else "nothing is left to borrow"
    return f"{name} asks for {asks} and gets only {floor}: {why}."
