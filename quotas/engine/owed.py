"""What each quota is owed: the part of its min that its waiting pods would use, if others did not hold it.

The start engine judges each workload alone, and gives it a ``borrowed`` blocker. This adds those up for each quota.
"""

from collections.abc import Iterable

from msgspec import Struct

from koordui.core.grouping import grouped
from koordui.core.resources import Resources, add_to, mask, subtract
from quotas.engine.start.claims import Claim, Holder
from quotas.engine.start.holdings import limits_of
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.queue import queue_rank
from quotas.engine.start.results import Start
from quotas.engine.workloads import Workload


class Owed(Struct, frozen=True):
    """All its amounts have `CARDS` in place of the resource names of GPUs."""

    quota: str
    amounts: Resources
    used: Resources
    """What the quota holds of those resources, with the pods that are about to start."""
    mins: Resources
    pods: int
    """How many waiting pods the amounts are for."""
    workloads: list[tuple[str, str]]
    """The namespace and name of the workloads of those pods, in the order of the scheduler's queue."""
    holders: list[Holder]

    @property
    def comes_back(self) -> bool:
        """Whether the scheduler takes it all back by itself."""
        return all(holder.outlook == "revoked" for holder in self.holders)


def owed_quotas(inputs: StartInputs, starts: Iterable[tuple[Workload, Start]]) -> dict[str, Owed]:
    """`starts` has the answers of one run through the queue."""
    claims = [(workload, claim) for workload, start in starts for blocker in start.blockers for claim in blocker.claims]
    claims.sort(key=lambda pair: (min(queue_rank(inputs, pod, True) for pod in pair[0].pods), pair[0].name))
    by_quota = grouped((claim.quota, (workload, claim)) for workload, claim in claims)
    return {name: owed for name in sorted(by_quota) if (owed := _summed(inputs, name, by_quota[name])).pods}


def _summed(inputs: StartInputs, quota: str, claims: list[tuple[Workload, Claim]]) -> Owed:
    """The workloads share the quota's min, so the pods that it no longer covers are left out."""
    room: Resources = {}
    for _, claim in claims:
        room |= {name: min(left, room.get(name, left)) for name, left in claim.room.items()}
    amounts: Resources = {}
    holders: dict[tuple[str, str], Holder] = {}
    workloads: dict[tuple[str, str], None] = {}
    pods = 0
    for workload, claim in claims:
        left = subtract(room, amounts)
        covered = min(claim.pods, *(left[name] * claim.pods // amount for name, amount in claim.amounts.items()))
        if covered == claim.pods or (covered > 0 and not claim.together):
            add_to(amounts, {name: amount * covered // claim.pods for name, amount in claim.amounts.items()})
            pods += covered
            workloads[workload.namespace, workload.name] = None
            for holder in claim.holders:
                holders.setdefault((holder.quota, holder.resource), holder)
    mins = mask(limits_of(inputs.quotas.tree.quotas[quota].min), amounts)
    return Owed(quota, amounts, subtract(mins, mask(room, amounts)), mins, pods, [*workloads], [*holders.values()])
