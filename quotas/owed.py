"""What a user may see of who is owed what. Views get these records from `QuotaScope`."""

from collections.abc import Callable, Iterable
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from quotas.engine.owed import Owed
from quotas.engine.start.claims import Holder
from quotas.models import OwedQuota

Sees = Callable[[str], bool]


class OwedDetails(Struct, frozen=True):
    owed: Owed
    """It has only the holders that the user may see."""
    since: datetime
    holders_withheld: bool
    comes_back: bool
    """Whether the scheduler takes it all back by itself, from the withheld holders too."""


class Creditor(Struct, frozen=True):
    """A quota that is owed a resource."""

    quota: str
    amount: int
    since: datetime


class HeldShare(Struct, frozen=True):
    """What one quota holds of a resource that others are owed."""

    holder: Holder
    owed_to: list[Creditor]
    owed_withheld: bool
    """Whether `owed_to` leaves out quotas that the user may not see."""


def details(row: OwedQuota, sees: Sees) -> OwedDetails:
    holders = [holder for holder in row.owed.holders if sees(holder.quota)]
    withheld = len(holders) < len(row.owed.holders)
    return OwedDetails(replace(row.owed, holders=holders), row.since, withheld, row.owed.comes_back)


def held_shares(quota: str, rows: Iterable[OwedQuota], sees: Sees) -> list[HeldShare]:
    """One for each resource. It does not tell how many of the quotas that are owed are hidden."""
    holders: dict[str, Holder] = {}
    owed_to: dict[str, list[Creditor]] = {}
    for row in rows:
        for holder in (holder for holder in row.owed.holders if holder.quota == quota):
            holders.setdefault(holder.resource, holder)
            owed_to.setdefault(holder.resource, []).append(
                Creditor(row.quota, row.owed.amounts[holder.resource], row.since)
            )
    shares = []
    for resource, holder in holders.items():
        visible = [creditor for creditor in owed_to[resource] if sees(creditor.quota)]
        shares.append(HeldShare(holder, visible, len(visible) < len(owed_to[resource])))
    return shares
