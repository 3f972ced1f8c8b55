"""How one resource is divided among sibling quotas, with the scheduler's own integer and float rounding."""

from collections.abc import Sequence

from koordui.core.quantity import MILLI, UNIT

_HALF = 2**63


def step_of(resource: str) -> int:
    """The amount that the scheduler counts as one: a milli-core of cpu, and a whole unit of anything else."""
    return MILLI if resource == "cpu" else UNIT


def _wrap(value: int) -> int:
    return (value + _HALF) % (2 * _HALF) - _HALF


def to_steps(amounts: Sequence[int], step: int) -> list[int]:
    """Rounded up, and wrapped to 64 bits as in Go. That is how the default quota's cpu weight comes to be -600."""
    return [count if (count := -(-amount // step)) < _HALF else _wrap(count) for amount in amounts]


def scale_mins(mins: list[int], available: int, step: int) -> list[int]:
    """The mins, shrunk in proportion if together they exceed what is available."""
    promised = sum(mins)
    if available >= promised:
        return mins
    if available <= 0:
        return [0] * len(mins)
    have, owe = map(float, to_steps((available, promised), step))
    return [int(have * count / owe) * step if owe else 0 for count in to_steps(mins, step)]


def divide(
    available: int, wants: list[int], floors: list[int], weights: list[int], lends: list[bool], *, exact: bool
) -> list[int]:
    """Each sibling's runtime, in steps: its floor, and then a weighted share of the rest, up to what it wants.

    `exact` selects largest-remainder rounding, whose ties go to the earlier sibling, so pass them sorted by name.
    """
    runtimes = [
        want if lend and want < floor else floor for want, floor, lend in zip(wants, floors, lends, strict=True)
    ]
    hungry = [index for index, want in enumerate(wants) if want > floors[index]]
    pool = available - sum(runtimes)
    while pool > 0 and hungry:
        claims = [weights[index] for index in hungry]
        weight = _wrap(sum(claims))
        if weight <= 0:
            break
        shares = (_largest_remainder if exact else _nearest)(pool, claims, weight)
        pool, still_hungry = 0, []
        for index, share in zip(hungry, shares, strict=True):
            surplus = runtimes[index] + share - wants[index]
            if surplus < 0:
                runtimes[index] += share
                still_hungry.append(index)
            else:
                runtimes[index] = wants[index]
                pool += surplus
        hungry = still_hungry
    return runtimes


def _nearest(pool: int, claims: list[int], weight: int) -> list[int]:
    size, whole = float(pool), float(weight)
    return [int(claim * size / whole + 0.5) for claim in claims]


def _largest_remainder(pool: int, claims: list[int], weight: int) -> list[int]:
    shares = [claim * pool // weight if claim > 0 else 0 for claim in claims]
    if (left := pool - sum(shares)) > 0:
        ranked = sorted((-(claim * pool % weight), index) for index, claim in enumerate(claims) if claim > 0)
        for _, index in ranked[:left]:
            shares[index] += 1
    return shares
