"""A what-if as JSON, for REST and ``evaluate``. Scripts depend on these keys, so add to them but change none."""

from koordui.core.quantity import format_quantity
from quotas.engine.serialization import Json
from quotas.engine.what_if import Effects, NodesNeeded, RuntimeChange, WhatIf
from quotas.engine.what_if_guarantees import UnfitMin
from quotas.engine.what_if_pods import AffectedPods, count_by_quota


def effects_json(effects: Effects | None) -> Json:
    affected, unfit, unchecked = (effects.affected, effects.unfit, effects.unchecked) if effects else ([], [], [])
    return {
        "stopped": count_by_quota(affected, "stopped"),
        "moved": count_by_quota(affected, "moved"),
        "started": count_by_quota(affected, "started"),
        "affected": list(map(_affected_json, affected)),
        "unfit_mins": [_amounts_json(one, "min", "before", "after") for one in unfit],
        "unchecked": unchecked,
    }


def what_if_json(result: WhatIf) -> Json:
    effects = result.effects
    return effects_json(effects) | {
        "runtimes": [_amounts_json(change, "before", "after") for change in effects.runtimes],
        "drained": result.drained,
        "added": result.added,
        "needed": result.needed and _needed_json(result.needed),
        "harms": effects.harms,
        "warnings": effects.warnings,
    }


def _needed_json(needed: NodesNeeded) -> Json:
    unhelped = list(map(_affected_json, needed.unhelped))
    return {"like": needed.like, "count": needed.count, "pods": needed.pods, "unhelped": unhelped}


def _affected_json(pods: AffectedPods) -> Json:
    names = ("fate", "workload", "quota", "count", "pods", "evicted_by", "nodes", "cause", "reason")
    return {name: getattr(pods, name) for name in names}


def _amounts_json(row: UnfitMin | RuntimeChange, *names: str) -> Json:
    amounts = {name: format_quantity(getattr(row, name), row.resource) for name in names}
    return {"quota": row.quota, "resource": row.resource, **amounts}
