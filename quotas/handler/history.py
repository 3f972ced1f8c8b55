"""Who may read the history of an operation on a quota."""

from koordui.accounts.access import quota_path
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from quotas.handler.documents import parent_in, paths


def scopes(cluster: Cluster, operations: list[Operation]) -> dict[str, str]:
    """A move names both parents, so only the ancestors that the two places share count."""
    after = {op.name: parent_in(op.after or op.before or {}) for op in operations}
    before = {op.name: parent_in(op.before or op.after or {}) for op in operations}
    new = paths(cluster, after)
    if before == after:
        return new
    old = paths(cluster, before)
    return {
        name: quota_path(each for each in path.split("/")[1:-1] if f"/{each}/" in old[name])
        for name, path in new.items()
    }
