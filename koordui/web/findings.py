"""Something wrong in a cluster, as the overview lists it."""

from collections.abc import Callable, Iterable
from enum import IntEnum

from msgspec import Struct


class Severity(IntEnum):
    BAD = 0
    """Work is blocked or at risk now."""
    WARN = 1
    INFO = 2


class Finding(Struct, frozen=True):
    """One finding covers all the objects that have the same problem, and names the first few."""

    code: str
    severity: Severity
    count: int
    title: str
    """Such as "3 quotas use more than their runtime"."""
    detail: str
    """Which objects they are, and what the problem means."""
    url: str
    """The page that shows the cause."""
    remedy: str = ""
    """The text of a link to `remedy_url`, such as "Edit the quota". It is empty if the user may not do that."""
    remedy_url: str = ""


SOURCES: list[Callable[..., Iterable[Finding]]] = []
"""An app that the overview may not import adds its ``findings(access, cluster)`` here."""


class FindingType(Struct, frozen=True):
    """Something that can be wrong with any number of quotas or nodes, and the words that describe it."""

    code: str
    severity: Severity
    singular: str
    """Completes the title for one object, such as "is degraded"."""
    plural: str
    explanation: str
    """What it means for the cluster, in whole sentences."""

    def finding(
        self, noun: str, count: int, examples: str, url: str, remedy: str = "", remedy_url: str = ""
    ) -> Finding:
        """The finding for `count` objects. `noun` is such as "node", and `examples` names the first few."""
        title = f"1 {noun} {self.singular}" if count == 1 else f"{count:,} {noun}s {self.plural}"
        return Finding(
            self.code, self.severity, count, title, f"{examples}. {self.explanation}", url, remedy, remedy_url
        )
