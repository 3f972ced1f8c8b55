"""What is kept of each quota's demand, and its arithmetic.

Totals and peaks come from every minute's sample. A back-test needs what siblings asked for at the same time, which
averages would blur, so one *moment* of each hour is also kept whole.

A quota goes by its path of identity keys, so its history starts again when it moves. An amount is a number of
`grain_of` its resource. The structs are stored as arrays, so keep their fields in order.
"""

import zlib
from bisect import bisect_left
from typing import TypeVar

import msgspec
from msgspec import Struct

from koordui.core.quantity import MILLI, UNIT, is_bytes
from koordui.usage import running_totals
from koordui.usage.running_totals import HOUR

T = TypeVar("T")

PERIODS = (28, 7)
"""In days. They are whole weeks, so that each day of the week counts equally."""
HOURS_A_DAY = 24
TOP = "/"
"""The path of what the top-level quotas share."""


def grain_of(resource: str) -> int:
    """A MiB, or a thousandth of any other unit."""
    return UNIT * 2**20 if is_bytes(resource) else MILLI


def parent_path(path: str) -> str:
    return path[: path.rfind("/", 0, -1) + 1]


def shard_of(path: str) -> int:
    """Siblings are stored together, because a back-test reads them together."""
    return running_totals.shard_of(parent_path(path))


def moment_of(hour: int) -> int:
    """Its minute differs from hour to hour, so that a job that runs on the hour is neither always seen nor missed."""
    return hour * HOUR + hour * 37 % HOUR


class Reading(Struct, array_like=True, gc=False):
    """One resource of one quota at one sample."""

    demand: int
    """What its running and waiting pods ask for, without `stuck`. A parent has what its children claim of it."""
    stuck: int = 0
    """What the pods ask for that no min would start. The scheduler counts them all the same."""
    non_preemptible: int = 0
    held_back: bool = False
    room: int | None = None
    """What a parent's children could share: its runtime, or its scaled min if that is more."""
    min: int = 0
    lends: bool = True


Readings = dict[str, dict[str, Reading]]
"""By resource and path."""


class Totals(Struct, array_like=True, gc=False):
    """What every minute's sample adds up to."""

    peak: int = 0
    stuck_peak: int = 0
    non_preemptible_peak: int = 0
    held_back_minutes: int = 0
    stuck_minutes: int = 0

    def count(self, reading: Reading, minutes: int) -> None:
        demand, stuck, held_back = reading.demand, reading.stuck, reading.held_back
        self.add(Totals(demand, stuck, reading.non_preemptible, minutes * held_back, minutes if stuck else 0))

    def add(self, other: "Totals") -> None:
        if other.peak > self.peak:
            self.peak = other.peak
        if other.stuck_peak > self.stuck_peak:
            self.stuck_peak = other.stuck_peak
        if other.non_preemptible_peak > self.non_preemptible_peak:
            self.non_preemptible_peak = other.non_preemptible_peak
        self.held_back_minutes += other.held_back_minutes
        self.stuck_minutes += other.stuck_minutes


class QuotaHour(Struct, array_like=True, gc=False):
    totals: Totals
    moment: Reading
    """The last sample up to `moment_of` the hour, or else the first one after it."""
    limits: tuple[int, bool] | None
    """Its min and whether it lends at the latest sample, or None if that sample lacks the quota."""


Hour = dict[str, dict[str, QuotaHour]]
"""By resource and path."""


class QuotaDay(Struct, array_like=True, gc=False):
    """A day in UTC. The keys of `stuck` and `room` are hours of the day."""

    totals: Totals
    demand: list[int | None]
    """At each hour's moment. None if it was not recorded, which is not the same as no demand."""
    stuck: dict[int, int] = {}
    room: dict[int, int] = {}


Day = dict[str, QuotaDay]
"""One resource, by path."""


def advance(hour: Hour, readings: Readings, minute: int, minutes: int) -> None:
    """Adds a sample that stands for `minutes`."""
    is_moment = minute <= moment_of(minute // HOUR)
    for resource, quotas in hour.items():
        for path in quotas.keys() - readings.get(resource, {}).keys():
            quotas[path].limits = None
    for resource, by_path in readings.items():
        quotas = hour.setdefault(resource, {})
        for path, reading in by_path.items():
            quota = quotas.get(path) or quotas.setdefault(path, QuotaHour(Totals(), reading, None))
            quota.totals.count(reading, minutes)
            quota.limits = reading.min, reading.lends
            if is_moment:
                quota.moment = reading


def add_hour(day: Day, path: str, hour: int, totals: Totals, moment: Reading) -> None:
    quota = day.get(path) or day.setdefault(path, QuotaDay(Totals(), [None] * HOURS_A_DAY))
    index = hour % HOURS_A_DAY
    quota.totals.add(totals)
    quota.demand[index] = moment.demand
    if moment.stuck:
        quota.stuck[index] = moment.stuck
    if moment.room is not None:
        quota.room[index] = moment.room


class Summary(Struct, array_like=True, gc=False):
    """One resource of one quota over a period. With no `hours`, its demand is unknown."""

    path: str
    min: int
    lends: bool
    totals: Totals
    hours: int = 0
    typical: int = 0
    busy: int = 0
    idle: int = 0


def percentile(ascending: list[int], percent: int) -> int:
    """The smallest of the values that is enough for that share of them."""
    return ascending[max(-(-len(ascending) * percent // 100) - 1, 0)]


def summarize(path: str, minimum: int, lends: bool, days: list[QuotaDay]) -> Summary:
    totals = Totals()
    for day in days:
        totals.add(day.totals)
    if not (demand := sorted([amount for day in days for amount in day.demand if amount is not None])):
        return Summary(path, minimum, lends, totals)
    below = demand[: bisect_left(demand, minimum)]
    idle = (minimum * len(below) - sum(below)) // len(demand)
    return Summary(path, minimum, lends, totals, len(demand), percentile(demand, 50), percentile(demand, 95), idle)


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 3)


def unpack(data: bytes | memoryview, kind: type[T]) -> T:
    return msgspec.msgpack.decode(zlib.decompress(data), type=kind)
