from typing import Any

from koordui.accounts.scope import ClusterRequest
from koordui.changes.differences import differences
from koordui.changes.history.reading import readable, redacted
from koordui.web.tables import paged

PAGE_SIZE = 25


def object_history(request: ClusterRequest, kind: str, name: str) -> dict[str, Any]:
    """The context of ``audit/entries.html`` for one object of ``request.cluster``."""
    entries = readable(request.access).filter(cluster=request.cluster.name, object=name, action__startswith=f"{kind}.")
    page = paged(request, entries, PAGE_SIZE)
    rows = [(redacted(request.access, entry), differences(entry.before, entry.after)) for entry in page]
    return {"history": {"page": page, "rows": rows}}
