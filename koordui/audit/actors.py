from dataclasses import dataclass
from typing import Any

from koordui.audit.models import AuditEntry

MAX_REASON = 2000


@dataclass(frozen=True)
class Actor:
    """The user or program that an audit entry is recorded for."""

    name: str
    token: str = ""
    address: str = ""
    reason: str = ""
    """The default reason for this actor's entries."""

    def entry(self, action: str, **fields: Any) -> AuditEntry:
        fields.setdefault("reason", self.reason)
        return AuditEntry(actor=self.name, token=self.token, address=self.address, action=action, **fields)

    def record(self, action: str, **fields: Any) -> None:
        """Call it inside the transaction that makes the change."""
        self.entry(action, **fields).save()


KOORDUI = Actor("(koordui)")
"""The actor for what koordui does automatically. No username can contain brackets."""
