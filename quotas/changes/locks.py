"""What an operation on a quota relies on beyond that quota, by the rules of the webhook."""

from koordui.changes.operations import Locks, Operation
from quotas.changes.documents import spec_of
from quotas.engine.records import ROOT, Quota, quota_from


def tree_locks(operation: Operation) -> Locks:
    name = operation.name
    before, after = (quota_from(name, spec_of(side)) if side else None for side in (operation.before, operation.after))
    parents = {quota.parent for quota in (before, after) if quota} - {ROOT}
    locks: Locks = {}
    if _shape(before) != _shape(after):
        locks |= {f"shape/{parent}": False for parent in parents} | {f"shape/{name}": True}
    # A parent and its children share one sum of mins.
    if _share(before) != _share(after):
        locks |= {f"mins/{family}": True for family in (name, *parents)}
    # Two moves can close a cycle wherever they are.
    if before and after and before.parent != after.parent:
        locks["moves"] = True
    old, new = (set(quota.namespaces if quota else ()) for quota in (before, after))
    return locks | {f"namespace/{namespace}": True for namespace in old ^ new}


def _shape(quota: Quota | None) -> object:
    return quota and (quota.parent, quota.is_parent, quota.tree, quota.spec.min.keys(), quota.spec.max.keys())


def _share(quota: Quota | None) -> object:
    return (quota.parent, quota.min) if quota and any(quota.min.values()) else None
