"""The tables of quotas and of nodes."""

from collections.abc import Iterator

from koordui.cli.evaluate.layout import columns
from koordui.cli.evaluate.nodes import SettledNode
from koordui.core.resources import Resources
from koordui.core.units import humanize
from noderesources.engine.calculation import NodeValues
from noderesources.engine.preview import NodeChange
from quotas.engine.derivation import borrowed, lent
from quotas.engine.figures import Figures, State
from quotas.engine.harms import overuse
from quotas.engine.preview import Move
from quotas.engine.records import BUILT_IN, ROOT
from quotas.engine.wording import amounts

_QUOTA_HEADER = ("QUOTA", "RESOURCE", "MIN", "MAX", "REQUEST", "USED", "NON-PREEMPTIBLE", "RUNTIME", "NOTE")
_NODE_ORDER = ("cpu", "memory", "mid-cpu", "mid-memory", "batch-cpu", "batch-memory")


def _pair(resource: str, old: int | None, new: int | None) -> list[str]:
    if old is None or new is None:
        return ["-" if amount is None else humanize(amount, resource) for amount in (old, new)]
    return amounts(resource, old, new)


def _cell(resource: str, old: int | None, new: int | None) -> str:
    was, now = _pair(resource, old, new)
    number, _, unit = was.partition(" ")
    return now if old == new else f"{number if now.endswith(f' {unit}') else was} → {now}"


def quota_lines(state: State, moves: list[Move] | None) -> list[str]:
    """The whole tree or, with `moves`, only the rows that move."""
    rows = []
    for move in _unmoved(state) if moves is None else moves:
        name = "  " * (state.tree.depths[move.quota] - 1) + move.quota if moves is None else move.quota
        own = list(_quota_rows(state, move, only_moving=moves is not None)) or [[""] * 8]
        own[0][-1] = ", ".join(filter(None, (_fate(move), own[0][-1])))
        rows += [["" if index else name, *row] for index, row in enumerate(own)]
    return columns(_QUOTA_HEADER, rows, range(2, 8))


def _unmoved(state: State) -> list[Move]:
    shown = (item for item in state.figures.items() if item[0] not in BUILT_IN or (item[1].pods and item[0] != ROOT))
    return [Move(name, figures, figures) for name, figures in shown]


def _fate(move: Move) -> str:
    if move.before is None or move.after is None:
        return "new" if move.after else "deleted"
    old, new = move.before.quota.parent, move.after.quota.parent
    return "" if old == new else f"moves from {old} to {new}"


def _values(figures: Figures, resource: str) -> list[int | None]:
    sums = [each.get(resource, 0) for each in (figures.request, figures.used, figures.non_preemptible_used)]
    return [figures.quota.min.get(resource), figures.quota.max.get(resource), *sums, figures.runtime.get(resource)]


def _quota_rows(state: State, move: Move, only_moving: bool) -> Iterator[list[str]]:
    before, after = move.before or move.after, move.after or move.before
    assert before and after
    for resource in sorted({*before.quota.max, *after.quota.max}, key=lambda name: ("/" in name, name)):
        old, new = _values(before, resource), _values(after, resource)
        if not only_moving or old != new or before is after:
            cells = [_cell(resource, *pair) for pair in zip(old, new, strict=True)]
            cells[4] = cells[4] if old[4] or new[4] else ""
            yield [resource, *cells, _standing(state, after, resource) if move.after else ""]


def _standing(state: State, figures: Figures, resource: str) -> str:
    for word, amount in (
        ("over by", overuse(state, figures).get(resource)),
        ("borrows", borrowed(figures, resource)),
        ("lends", lent(figures, resource)),
    ):
        if amount:
            unchecked = figures.quota.name in state.tree.children and not state.setup.enable_check_parent_quota
            note = " (enableCheckParentQuota is off)" if word == "over by" and unchecked else ""
            return f"{word} {humanize(amount, resource)}{note}"
    return ""


def _offered(result: NodeValues) -> Resources:
    return result.allocatable | result.resources


def _ratios(result: NodeValues) -> str:
    return ", ".join(f"{resource} ×{ratio:g}" for resource, ratio in sorted(result.amplification.items()))


def node_lines(nodes: dict[str, SettledNode], changes: list[NodeChange] | None) -> list[str]:
    """A row for each node or, with `changes`, for each resource of a node that moves."""
    if changes is not None:
        rows = [["" if i else each.name, *row] for each in changes for i, row in enumerate(_node_moves(each))]
        return columns(("NODE", "RESOURCE", "BEFORE", "AFTER"), rows, (2, 3))
    present = {resource.rpartition("/")[2]: resource for node in nodes.values() for resource in _offered(node.result)}
    shown = {title: present[title] for title in (*_NODE_ORDER, "gpu", "rdma") if title in present}
    rows = []
    for name, node in nodes.items():
        offered = _offered(node.result)
        cells = [_cell(resource, offered.get(resource), offered.get(resource)) for resource in shown.values()]
        flag = "It has reached the memory eviction threshold." if node.eviction else ""
        rows.append([name, *cells, _ratios(node.result), f"{node.result.reason} {flag}".strip()])
    return columns(("NODE", *map(str.upper, shown), "AMPLIFIED", "NOTE"), rows, range(1, len(shown) + 1))


def _node_moves(change: NodeChange) -> Iterator[list[str]]:
    old, new = _offered(change.before), _offered(change.after)
    for resource in old | new:
        if old.get(resource) != new.get(resource):
            yield [resource, *_pair(resource, old.get(resource), new.get(resource))]
    for title, describe in (("amplification", _ratios), ("state", lambda result: result.state)):
        if describe(change.before) != describe(change.after):
            yield [title, describe(change.before) or "-", describe(change.after) or "-"]
