"""Go's 64-bit arithmetic. The order of the float operations decides the last milli-core."""

INT64 = 2**63


def to_int64(number: float) -> int:
    """Converts as Go does on amd64, where NaN and any number that does not fit become the lowest int64."""
    return int(number) if -9.223372036854775808e18 <= number < 9.223372036854775808e18 else -INT64


def wrap_int64(number: int) -> int:
    return (number + INT64) % (2 * INT64) - INT64


def percent_of(count: int, percent: int) -> int:
    return to_int64(count * (percent / 100.0))
