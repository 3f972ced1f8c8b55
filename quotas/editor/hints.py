"""The room that is left for min, in words for beside a field."""

from collections.abc import Collection, Iterator

from koordui.changes.editing import Attempt
from koordui.core.problems import Problem
from koordui.core.quantity import spell
from koordui.core.resources import subtract, total
from quotas.engine.records import ROOT, quota_from
from quotas.engine.rules_topology import written_min
from quotas.handler.documents import spec_of
from quotas.handler.drafts import visible_quotas


def room_hints(attempt: Attempt, wanted: Collection[tuple[str, str]]) -> Iterator[Problem]:
    """For each pair of a parent and the quota whose field tells of it: what would be unassigned after the change."""
    request = attempt.request
    quotas = {quota.name: quota for quota in visible_quotas(request.access, request.cluster)}
    written = attempt.assessment.operations if attempt.assessment else []
    quotas |= {op.name: quota_from(op.name, spec_of(op.after)) for op in written if op.after}
    for parent, name in wanted:
        if parent == ROOT or parent not in quotas or not quotas[parent].is_parent:
            continue
        own = written_min(quotas[parent])
        assigned = total(written_min(quota) for quota in quotas.values() if quota.parent == parent)
        for key, room in subtract(own, assigned).items():
            if room >= 0 and key in own:
                message = f"{parent} has {spell(room, key) if room else 'no'} {key} of min unassigned."
                yield Problem("room", name, f"min.{key}", message)
