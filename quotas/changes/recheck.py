"""Just before a change is made: judging it again, against what the cluster has now, and ordering its steps."""

from koordui.changes.operations import Operation
from koordui.cluster.client import Api, decode
from koordui.cluster.models import Cluster
from quotas import snapshot
from quotas.changes import client, namespaces
from quotas.changes.documents import change_of, exclude_terminating, operation, parent_in, spec_of
from quotas.engine.change import plan_change
from quotas.engine.records import ELASTIC_QUOTA, ROOT, Quota, quota_from
from quotas.watches import QUOTAS

Quotas = dict[str, Quota]
"""By ``namespace/name``."""


def steps(api: Api, cluster: Cluster, operations: list[Operation], mirror_current: bool) -> list[Operation]:
    """Raises Invalid."""
    namespaces.require(api, operations)
    quotas = _from_mirror(api, cluster, operations) if mirror_current else _listed(api)
    plan = plan_change(
        exclude_terminating(quotas.values()), change_of(operations), snapshot.occupied(cluster), cluster.setup
    )
    return [operation(step.name, step.before, step.after) for step in plan.steps]


def _listed(api: Api) -> Quotas:
    found = (decode(ELASTIC_QUOTA, item) for page in api.pages(QUOTAS.path) for item in page.items)
    return {live.metadata.key: live.record for live in found}


def _from_mirror(api: Api, cluster: Cluster, operations: list[Operation]) -> Quotas:
    """The mirror can be a moment behind other tools, so what matters most is taken from the cluster."""
    quotas = {f"{quota.namespace}/{quota.name}": quota for quota in snapshot.Snapshot(cluster).quotas}
    new_parents = set()
    for op in operations:
        if op.before:
            key = f"{op.before['namespace']}/{op.name}"
            quotas[key] = quota_from(op.name, spec_of(op.before), quotas[key].observed if key in quotas else None)
        if op.before and op.after and parent_in(op.before) != parent_in(op.after):
            new_parents.add(parent_in(op.after))
    created = {op.name: parent_in(op.after) for op in operations if op.after and not op.before}
    return quotas if _refresh_ancestors(api, quotas, new_parents, created) else _listed(api)


def _refresh_ancestors(api: Api, quotas: Quotas, names: set[str], created: dict[str, str]) -> bool:
    """The webhook lets a cycle through, and the scheduler dies of it. False if the mirror lacks an ancestor."""
    homes = {quota.name: quota.namespace for _, quota in sorted(quotas.items(), reverse=True)} if names else {}
    seen = {ROOT, ""}
    for name in names:
        while name not in seen:
            seen.add(name)
            if name in created:
                name = created[name]
            elif name in homes and (live := client.read(api, homes[name], name)):
                quotas[live.metadata.key] = live.record
                name = live.record.parent
            else:
                return False
    return True
