"""What a reclaim would do. REST returns these structs as they are, so their field names must not change."""

from msgspec import Struct

from koordui.accounts.access import Access
from koordui.changes.operations import Operation
from koordui.changes.preview import ChangePreview
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.pods import Pod
from koordui.core.problems import Invalid, ValidationResult
from koordui.core.quantity import format_quantity
from quotas.engine.reclaim.review import StartedWorkload, review
from quotas.reclaim.operations import KIND, goal_of, gone_problem, trials_for


class HolderLoss(Struct):
    quota: str
    resource: str
    """``gpu`` stands for cards under any resource name."""
    before: str
    after: str
    min: str


class ReclaimPreview(Struct):
    outcome: str
    pods: dict[str, str]
    """The UID of each victim, by ``namespace/name``. Send it back to evict exactly these."""
    started: list[StartedWorkload]
    holders: list[HolderLoss]
    fewest: bool
    certain: bool


def victims_of(cluster: Cluster, operations: list[Operation]) -> list[Pod]:
    """The mirrored pods that the operations evict. Raises Invalid if one has gone."""
    pods = PODS.records(cluster, (operation.name for operation in operations))
    if gone := [op.name for op in operations if op.name not in pods or pods[op.name].uid != (op.before or {})["uid"]]:
        raise Invalid(map(gone_problem, gone))
    return [pods[operation.name] for operation in operations]


def assess_reclaim(access: Access | None, cluster: Cluster, operations: list[Operation]) -> ChangePreview:
    """It hides nothing, because the handler has already required a role on the whole cluster."""
    try:
        victims = victims_of(cluster, operations)
        result = review(trials_for(cluster, goal_of(operations[0])), victims)
    except Invalid as invalid:
        return ChangePreview(access, cluster, operations, ValidationResult(errors=invalid.problems))
    holders = [
        HolderLoss(
            loss.quota,
            loss.resource,
            *(format_quantity(amount, loss.resource) for amount in (loss.before, loss.after, loss.min)),
        )
        for loss in result.losses
    ]
    uids = {pod.key: pod.uid for pod in victims}
    effect = ReclaimPreview(result.outcome, uids, result.started, holders, result.fewest, result.certain)
    validation = ValidationResult(harms=result.harms, warnings=result.warnings)
    return ChangePreview(access, cluster, operations, validation, {KIND: effect})
