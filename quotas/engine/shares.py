"""How one resource is divided among sibling quotas, with the scheduler's own integer and float rounding."""

from collections.abc import Sequence

from noderesources.engine.go_arithmetic import INT64, wrap_int64


def to_steps(amounts: Sequence[int], step: int) -> list[int]:
    """Rounds up, and overflows at 64 bits as Go does. The overflow gives the default quota a cpu weight of -600."""
    return [count if (count := -(-amount // step)) < INT64 else wrap_int64(count) for amount in amounts]


def scale_mins(mins: list[int], available: int, step: int) -> list[int]:
    """Scales the mins down in proportion if together they exceed what is available."""
    promised = sum(mins)
    if available >= promised:
        return mins
    if available <= 0:
        return [0] * len(mins)
    numerator, denominator = map(float, to_steps((available, promised), step))
    return [int(numerator * count / denominator) * step if denominator else 0 for count in to_steps(mins, step)]


def divide(
    available: int, requests: list[int], floors: list[int], weights: list[int], lends: list[bool], *, exact: bool
) -> list[int]:
    """Each sibling's runtime, in steps: its floor plus a weighted share of the rest, up to its request.

    `exact` selects largest-remainder rounding, in which the earlier sibling wins a tie, so sort the siblings by name.
    """
    runtimes = [
        request if lend and request < floor else floor
        for request, floor, lend in zip(requests, floors, lends, strict=True)
    ]
    unsatisfied = [index for index, request in enumerate(requests) if request > floors[index]]
    rest = available - sum(runtimes)
    while rest > 0 and unsatisfied:
        competing = [weights[index] for index in unsatisfied]
        total_weight = wrap_int64(sum(competing))
        if total_weight <= 0:
            break
        shares = (_largest_remainder if exact else _nearest)(rest, competing, total_weight)
        rest, still_unsatisfied = 0, []
        for index, share in zip(unsatisfied, shares, strict=True):
            surplus = runtimes[index] + share - requests[index]
            if surplus < 0:
                runtimes[index] += share
                still_unsatisfied.append(index)
            else:
                runtimes[index] = requests[index]
                rest += surplus
        unsatisfied = still_unsatisfied
    return runtimes


def _nearest(rest: int, weights: list[int], total_weight: int) -> list[int]:
    amount, divisor = float(rest), float(total_weight)
    return [int(weight * amount / divisor + 0.5) for weight in weights]


def _largest_remainder(rest: int, weights: list[int], total_weight: int) -> list[int]:
    shares = [weight * rest // total_weight if weight > 0 else 0 for weight in weights]
    if (left := rest - sum(shares)) > 0:
        ranked = sorted((-(weight * rest % total_weight), index) for index, weight in enumerate(weights) if weight > 0)
        for _, index in ranked[:left]:
            shares[index] += 1
    return shares
