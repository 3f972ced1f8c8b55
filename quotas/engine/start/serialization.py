"""`Start` as JSON, shared by REST and ``evaluate``. Scripts depend on these keys, so change none."""

from typing import Any

from quotas.engine.start.results import Start


def start_json(start: Start) -> dict[str, Any]:
    diagnosis = start.diagnosis
    funnel = [
        {"code": step.code, "rejected": step.rejected, "remaining": step.remaining, "label": step.label}
        for step in (diagnosis.filters if diagnosis else ())
    ]
    return {
        "count": start.count,
        "pods": start.pods,
        "held": start.held,
        "releasing": start.releasing,
        "refused": start.refused,
        "preempts": start.preempts,
        "victims": start.victims,
        "unchecked": start.unchecked,
        "summary": start.summary,
        "blockers": [
            {"code": blocker.code, "nodes": blocker.nodes, "message": blocker.message} for blocker in start.blockers
        ],
        "notes": [{"code": note.code, "message": note.message} for note in start.notes],
        "funnel": funnel,
        "cards": {cards.node: list(cards.used) for cards in diagnosis.cards} if diagnosis else {},
    }
