"""The quota reconciler's step for enforced budgets: it stores which pods to gate, and wakes the worker."""

from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.digests import digest
from quotas.enforcement.gates import gated_rows
from quotas.enforcement.manifests import policy_spec
from quotas.enforcement.models import EnforcementStatus
from quotas.enforcement.tasks import request_pass
from quotas.engine.enforcement import budgeted_keys
from quotas.snapshot import Snapshot


def update(cluster: Cluster, snapshot: Snapshot, quotas_changed: bool) -> None:
    if not cluster.enforce_budgets:
        return
    status = EnforcementStatus.of(cluster)
    if quotas_changed:
        keys = budgeted_keys(snapshot.decorated)
        if (keys_digest := digest(policy_spec(keys))) != status.keys_digest:
            request_pass(status, keys=keys, keys_digest=keys_digest)
            return
    if gated_rows(PODS.rows(cluster)).exists():
        request_pass(status)
