"""Something wrong in a cluster, as the overview lists it."""

from enum import IntEnum

from msgspec import Struct


class Severity(IntEnum):
    BAD = 0
    """Work is blocked or at risk now."""
    WARN = 1
    INFO = 2


class Finding(Struct, frozen=True):
    """One finding stands for all the objects with the same trouble, and names the first few."""

    code: str
    severity: Severity
    count: int
    title: str
    """Such as "3 quotas use more than their runtime"."""
    detail: str
    """Which ones, and what it means."""
    url: str
    """The page that shows the cause."""
    remedy: str = ""
    """The words of a link to `remedy_url`, such as "Edit the quota". Left out for a user who could not follow it."""
    remedy_url: str = ""
