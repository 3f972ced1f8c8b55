from dataclasses import dataclass
from typing import Any

from koordui.audit.models import AuditEntry

MAX_REASON = 2000


@dataclass(frozen=True)
class Actor:
    """Who acts, as the history names them."""

    name: str
    token: str = ""
    address: str = ""
    reason: str = ""
    """Why, for the entries that give no reason of their own."""

    def entry(self, action: str, **fields: Any) -> AuditEntry:
        fields.setdefault("reason", self.reason)
        return AuditEntry(actor=self.name, token=self.token, address=self.address, action=action, **fields)

    def record(self, action: str, **fields: Any) -> None:
        """Call it inside the transaction that does the deed."""
        self.entry(action, **fields).save()


KOORDUI = Actor("(koordui)")
"""For what koordui does by itself. No user name can hold brackets."""
