"""Tying audit entries to quota identities. An entry's scope decides who may read it."""

from koordui.accounts.access import quota_path
from koordui.accounts.models import QuotaIdentity
from koordui.audit.models import AuditEntry
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.db.bulk import BATCH, batches
from quotas.changes.operations import KIND, parent_in
from quotas.engine.records import ROOT
from quotas.engine.tree import lineage, load_ancestors
from quotas.models import Quota
from quotas.reconcile.identities import Identities


def audit_scopes(cluster: Cluster, operations: list[Operation]) -> dict[str, str]:
    """The scope of each operation, as a path of identity keys. A move gets only the ancestors common to both places.

    A quota that does not exist yet gets its key here, so call this only for a change that is being stored.
    """
    after = {op.name: parent_in(op.after or op.before or {}) for op in operations}
    before = {op.name: parent_in(op.before or op.after or {}) for op in operations}
    identities = Identities(cluster, [*after, *_likely_ancestors(cluster, {*after.values(), *before.values()})])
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
        return audit_scopes(cluster, operations)
    return {
        name: quota_path(
            own[member].key if member in own else identities.parent_key(member)
            for member in reversed(members)
            if member in old[name]
        )
        for name, members in new.items()
    }


def _likely_ancestors(cluster: Cluster, parents: set[str]) -> set[str]:
    """The parents and their ancestors as last reconciled. Reading these together saves a query for each level."""
    rows = (Quota.objects.filter(cluster=cluster, name__in=batch) for batch in batches(parents - {ROOT}))
    paths = (path for batch in rows for path in batch.values_list("path", flat=True))
    return parents.union(*(path.split("/")[1:-1] for path in paths))


def _lineages(identities: Identities, parents: dict[str, str]) -> dict[str, list[str]]:
    """Each quota and its ancestors, nearest first, if it had the parent given in `parents`.

    The mirror cannot tell this, because the watcher records the edits in a batch before it writes that batch.
    """

    def read_parents(names: set[str]) -> dict[str, str]:
        identities.load(names)
        ancestors = filter(None, map(identities.current, names))
        return {ancestor.name: QuotaIdentity.name_in(ancestor.parent_key or ROOT) for ancestor in ancestors}

    known = load_ancestors(parents, read_parents)
    return {name: lineage(name, known) for name in parents}


def replaced_names(cluster: Cluster, change_id: int) -> set[str]:
    """The names in a change that a different quota has now. An entry's scope ends with its own quota's key."""
    entries = (
        AuditEntry.objects.filter(change=change_id, action__startswith=f"{KIND}.").exclude(scope="").order_by("pk")
    )
    keys = {name: scope.split("/")[-2] for name, scope in entries.values_list("object", "scope")}
    identities = Identities(cluster, keys)
    return {
        name for name, key in keys.items() if (now := identities.current(name)) and now.namespaces and now.key != key
    }
