"""Who may read the history of an operation on a quota."""

from koordui.accounts.access import quota_path
from koordui.accounts.models import QuotaIdentity
from koordui.audit.models import AuditEntry
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.db.bulk import BATCH
from quotas.changes.operations import KIND, parent_in
from quotas.engine.records import ROOT
from quotas.reconcile.identities import Identities


def scopes(cluster: Cluster, operations: list[Operation]) -> dict[str, str]:
    """By name, a path of keys. A move names both parents, so only the ancestors that the two places share count.

    A quota that is yet to be created gets its key here, so call this only for a change that is being stored.
    """
    after = {op.name: parent_in(op.after or op.before or {}) for op in operations}
    before = {op.name: parent_in(op.before or op.after or {}) for op in operations}
    identities = Identities(cluster, [*after, *after.values(), *before.values()])
    own: dict[str, QuotaIdentity] = {}
    for op in operations:
        existing = identities.at((op.before or op.after or {})["namespace"], op.name)
        if identity := existing or (identities.current(op.name) if op.before else None):
            own[op.name] = identity
    new, old = (_lineages(identities, parents) for parents in (after, before))
    for name in sorted(after.keys() - own.keys(), key=lambda name: len(new[name])):
        parent = after[name]
        own[name] = identities.under(own[parent].key if parent in own else identities.parent_key(parent), name)
    if unsaved := [identity for identity in own.values() if not identity.pk]:
        # Another request may have taken one of these keys meanwhile, so they are read back.
        QuotaIdentity.objects.bulk_create(unsaved, batch_size=BATCH, ignore_conflicts=True)
        return scopes(cluster, operations)
    return {
        name: quota_path(
            own[member].key if member in own else identities.parent_key(member)
            for member in reversed(lineage)
            if member in old[name]
        )
        for name, lineage in new.items()
    }


def _lineages(identities: Identities, parents: dict[str, str]) -> dict[str, dict[str, None]]:
    """Each quota and its ancestors, nearest first, were these its parent. It takes one query a level.

    The mirror cannot answer this, because the watcher writes a batch only after it has recorded the batch's edits.
    """
    known, above = dict(parents), set(parents.values())
    while wanted := above - known.keys() - {ROOT}:
        identities.load(wanted)
        ancestors = filter(None, map(identities.current, wanted))
        found = {ancestor.name: QuotaIdentity.name_in(ancestor.parent_key or ROOT) for ancestor in ancestors}
        known |= found
        above = set(found.values())
    lineages = {}
    for name in parents:
        lineage, member = {name: None}, known[name]
        while member != ROOT and member in known and member not in lineage:
            lineage[member], member = None, known[member]
        lineages[name] = lineage
    return lineages


def replaced(cluster: Cluster, change_id: int) -> set[str]:
    """The quotas of a change whose name another existing quota has now. An entry's scope ends with its quota's key."""
    entries = (
        AuditEntry.objects.filter(change=change_id, action__startswith=f"{KIND}.").exclude(scope="").order_by("pk")
    )
    keys = {name: scope.split("/")[-2] for name, scope in entries.values_list("object", "scope")}
    identities = Identities(cluster, keys)
    return {
        name for name, key in keys.items() if (now := identities.current(name)) and now.namespaces and now.key != key
    }
