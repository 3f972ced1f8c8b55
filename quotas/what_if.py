"""Answers a what-if from the mirror, and keeps only what the reader may see. It writes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from django.core.exceptions import PermissionDenied
from msgspec import structs

from koordui.changes.operations import Operation
from koordui.changes.preview import preview_change
from koordui.core.problems import Invalid, ValidationResult
from quotas.changes.operations import QuotaEdit, operations_for, spec_changes
from quotas.changes.preview import MirroredCluster
from quotas.engine.admission_inputs import PriorityClass
from quotas.engine.what_if import Effects, Scenario, WhatIf, what_if
from quotas.engine.what_if_pods import stop_harms
from quotas.engine.what_if_timing import order_decides
from quotas.scope import QuotaScope


@dataclass(frozen=True)
class Question:
    scenario: Scenario
    """Without its quotas and workloads, which `answer` makes from the other fields."""
    edits: list[QuotaEdit] = field(default_factory=list)
    workloads: Sequence[Mapping[str, Any]] = ()
    priority_classes: Sequence[PriorityClass] = ()

    def __bool__(self) -> bool:
        return bool(self.scenario.has_nodes or self.edits or self.workloads)


def answer(scope: QuotaScope, question: Question) -> WhatIf:
    """Raises Invalid, and PermissionDenied."""
    if question.scenario.has_nodes and not scope.whole:
        raise PermissionDenied("Taking nodes out or adding them needs a role on the whole cluster.")
    inputs = scope.start_inputs()
    operations = operations_for(scope, question.edits) if question.edits else []
    validation = None if scope.whole else _validate_within(scope, operations)
    if operations:
        scope = scope.with_records(operation.name for operation in operations)
    workloads = partial(scope.plan_workloads, question.workloads, question.priority_classes)
    scenario = replace(question.scenario, quotas=spec_changes(operations), workloads=workloads)
    result = what_if(MirroredCluster(scope.cluster), inputs, scenario, scope.sees)
    return result if validation is None else _redacted(scope, result, validation)


def _validate_within(scope: QuotaScope, operations: list[Operation]) -> ValidationResult:
    """What the editor would say. An edit that it does not preview is not tried, as that could measure hidden quotas."""
    if not operations:
        return ValidationResult()
    preview = preview_change(scope.access, scope.cluster, operations)
    if preview.errors:
        raise Invalid(preview.errors)
    if any(warning.code == "preview_withheld" for warning in preview.warnings):
        raise PermissionDenied(
            "These edits depend on quotas or pods that you cannot see, so trying them needs a role on the whole "
            "cluster. You can still propose them in the editor."
        )
    return preview.validation


def _redacted(scope: QuotaScope, result: WhatIf, validation: ValidationResult) -> WhatIf:
    """The runtimes are those of the edits alone. With a large workload, they would tell what the cluster has free."""
    full = result.effects
    starts = iter(scope.redact_starts([pods.start for pods in full.affected if pods.start]))
    affected = [structs.replace(pods, nodes=[], start=pods.start and next(starts)) for pods in full.affected]
    harms = [*stop_harms(affected), *validation.harms]
    runtimes = [change for change in result.edited_runtimes if scope.sees(change.quota)]
    warnings = [*order_decides(affected), *validation.warnings]
    return WhatIf(Effects(affected, runtimes, [], full.unchecked, harms, warnings))
