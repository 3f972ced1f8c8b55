"""Finds the consecutive steps of a plan that pass the webhook in any order, and so can be sent together.

The webhook handles one request at a time. It compares a quota with its parent, its children, the sum of its siblings'
mins and the owners of its namespaces. So each step says how it uses each of those, and the steps of a group agree.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.resources import subtract
from quotas.engine.ordering import QuotaDiff
from quotas.engine.records import ROOT
from quotas.engine.webhook import is_forced, written_min


class _Use(Enum):
    ALONE = auto()
    """No other step of the group may use the same thing."""
    WRITE = auto()
    DELETE = auto()
    GROW = auto()
    """A child's min does not fall. If the last such step fits into the parent's min, so does any subset of them."""
    SHRINK = auto()
    """A child's min does not rise. If the mins fit into the parent's before such steps, they do after any subset."""


_CLUSTER = ("cluster", "")


def group_sizes(steps: Iterable[QuotaDiff], config: KoordinatorConfig) -> Iterator[int]:
    """Splits the steps into groups, and yields the length of each. The steps must pass in the given order."""
    size, group, latest = 0, dict[tuple[str, str], _Use](), dict[tuple[str, str], _Use]()
    for step in steps:
        uses = _uses(step, config)
        # Siblings may exceed their parent's min until the first of them has shrunk, so that one cannot be overtaken.
        held = uses | {key: _Use.ALONE for key, use in uses.items() if use is _Use.SHRINK and latest.get(key) != use}
        if any(key in group and (use is _Use.ALONE or use is not group[key]) for key, use in held.items()):
            yield size
            size, group = 0, {}
        size += 1
        group |= held
        latest |= uses
    if size:
        yield size


def _uses(step: QuotaDiff, config: KoordinatorConfig) -> dict[tuple[str, str], _Use]:
    sides = [quota for quota in (step.before, step.after) if quota]
    parents = {quota.parent for quota in sides}
    # A move can close a cycle, and a guarantee is checked against every ancestor, so both depend on distant quotas.
    is_distant = len(parents) > 1 or (config.in_manager.guarantee_usage and any(quota.tree for quota in sides))
    # The deletion of a duplicate must stay behind all writes, and a step does not tell whether it is one.
    uses = {_CLUSTER: _Use.ALONE if is_distant else _Use.WRITE if step.after else _Use.DELETE}
    uses |= {("quota", parent): _use_of_parent(step) for parent in parents - {ROOT}}
    uses |= {("namespace", namespace): _Use.ALONE for quota in sides for namespace in quota.namespaces}
    return uses | {("quota", step.name): _Use.ALONE}


def _use_of_parent(step: QuotaDiff) -> _Use:
    before, after = step.before, step.after
    if after is None:
        return _Use.DELETE
    if is_forced(after) or (before and before.parent != after.parent):
        return _Use.ALONE
    gains = subtract(written_min(after), written_min(before) if before else {}).values()
    if all(gain >= 0 for gain in gains):
        return _Use.GROW
    return _Use.SHRINK if all(gain <= 0 for gain in gains) else _Use.ALONE
