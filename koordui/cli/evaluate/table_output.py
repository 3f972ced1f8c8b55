"""An evaluation for people. With a change it shows only what moves, as ``before → after``."""

import re
import shutil
import textwrap
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from koordui.cli.evaluate.evaluation import AcceptedChange, Evaluation
from koordui.cli.evaluate.nodes import SettledNode
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.problems import Problem
from koordui.core.resources import Resources
from koordui.core.units import humanize
from koordui.core.wording import counted, listed
from noderesources.engine.calculation import NodeValues
from noderesources.engine.preview import NodeChange
from quotas.engine.amounts import format_amounts
from quotas.engine.conditions import borrowed, lent, overuse
from quotas.engine.ordering import PlanStep
from quotas.engine.preview import StatusChange
from quotas.engine.records import BUILT_IN, ROOT, Spec
from quotas.engine.status import QuotaStatus, SchedulerState

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Names and messages come from files, and must not steer the terminal."""
    return _CONTROL.sub("?", text)


def columns(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Container[int]) -> list[str]:
    """Aligned lines, without the columns that are empty in every row. No rows give no lines."""
    widths = {
        index: max(len(title), width)
        for index, title in enumerate(header)
        if (width := max((len(row[index]) for row in rows), default=0))
    }
    return [
        "  ".join(row[i].rjust(width) if i in numeric else row[i].ljust(width) for i, width in widths.items()).rstrip()
        for row in ([header, *rows] if rows else [])
    ]


def paragraph(text: str, lead: str = "") -> list[str]:
    """Wrapped to the terminal, with later lines indented as far as `lead`."""
    return textwrap.wrap(
        text,
        max(shutil.get_terminal_size((120, 0)).columns, 60),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


_QUOTA_HEADER = ("QUOTA", "RESOURCE", "MIN", "MAX", "REQUEST", "USED", "NON-PREEMPTIBLE", "RUNTIME", "NOTE")
_NODE_ORDER = ("cpu", "memory", "mid-cpu", "mid-memory", "batch-cpu", "batch-memory")


def _pair(resource: str, old: int | None, new: int | None) -> list[str]:
    if old is None or new is None:
        return ["-" if amount is None else humanize(amount, resource) for amount in (old, new)]
    return format_amounts(resource, old, new)


def _cell(resource: str, old: int | None, new: int | None) -> str:
    was, now = _pair(resource, old, new)
    number, _, unit = was.partition(" ")
    return now if old == new else f"{number if now.endswith(f' {unit}') else was} → {now}"


def quota_lines(state: SchedulerState, moves: list[StatusChange] | None) -> list[str]:
    """The whole tree or, with `moves`, only the rows that move."""
    rows = []
    for move in _unmoved(state) if moves is None else moves:
        name = "  " * (state.tree.depths[move.quota] - 1) + move.quota if moves is None else move.quota
        own = list(_quota_rows(state, move, only_moving=moves is not None)) or [[""] * 8]
        own[0][-1] = ", ".join(filter(None, (_fate(move), own[0][-1])))
        rows += [["" if index else name, *row] for index, row in enumerate(own)]
    return columns(_QUOTA_HEADER, rows, range(2, 8))


def _unmoved(state: SchedulerState) -> list[StatusChange]:
    shown = (item for item in state.statuses.items() if item[0] not in BUILT_IN or (item[1].pods and item[0] != ROOT))
    return [StatusChange(name, figures, figures) for name, figures in shown]


def _fate(move: StatusChange) -> str:
    if move.before is None or move.after is None:
        return "new" if move.after else "deleted"
    old, new = move.before.quota.parent, move.after.quota.parent
    return "" if old == new else f"moves from {old} to {new}"


def _values(figures: QuotaStatus, resource: str) -> list[int | None]:
    sums = [each.get(resource, 0) for each in (figures.request, figures.used, figures.non_preemptible_used)]
    return [figures.quota.min.get(resource), figures.quota.max.get(resource), *sums, figures.runtime.get(resource)]


def _quota_rows(state: SchedulerState, move: StatusChange, only_moving: bool) -> Iterator[list[str]]:
    before, after = move.before or move.after, move.after or move.before
    assert before and after
    for resource in sorted({*before.quota.max, *after.quota.max}, key=lambda name: ("/" in name, name)):
        old, new = _values(before, resource), _values(after, resource)
        if not only_moving or old != new or before is after:
            cells = [_cell(resource, *pair) for pair in zip(old, new, strict=True)]
            cells[4] = cells[4] if old[4] or new[4] else ""
            yield [resource, *cells, _standing(state, after, resource) if move.after else ""]


def _standing(state: SchedulerState, figures: QuotaStatus, resource: str) -> str:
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


Lines = Iterator[str]


def render(evaluation: Evaluation) -> str:
    effect, verdict, waiting = evaluation.effect, evaluation.verdict, evaluation.waiting
    sections: dict[str, Iterable[str]] = {}
    if not verdict.errors:
        sections = {
            "Quotas": quota_lines(evaluation.state, effect.quotas.status_changes if effect else None),
            "Nodes": node_lines(evaluation.nodes, effect.nodes.changes if effect else None),
            "Notes on nodes": _node_notes(evaluation),
            "Pods": _flips(effect) if effect else _revoked(evaluation),
            "Pending pods": _each(_group, _concerned(evaluation)),
            "Workloads": _each(_group, waiting.workloads),
            "Runtime, from the top down": _derivations(evaluation),
            "Steps": _steps(effect.plan.steps if effect else []),
        }
    sections |= {
        "Problems in the state": _each(_problem, evaluation.defects),
        "Warnings": _each(_problem, verdict.warnings),
        "Harms": _each(_problem, verdict.harms),
        "Errors": _each(_problem, verdict.errors),
    }
    blocks = [
        "\n".join([title, *body])
        for title, lines in sections.items()
        if (body := [f"  {printable(line)}" for line in lines])
    ]
    return "\n\n".join([*blocks, _conclusion(evaluation)]) + "\n"


def _each(describe: Callable[..., Iterable[str]], items: Iterable[object]) -> Lines:
    return (line for item in items for line in describe(item))


def _conclusion(evaluation: Evaluation) -> str:
    verdict, effect = evaluation.verdict, evaluation.effect
    if verdict.errors:
        return f"The change is refused: {counted(len(verdict.errors), 'error')}."
    if effect is None:
        quotas = counted(len(evaluation.state.statuses) - len(BUILT_IN), "quota")
        pods = counted(len(evaluation.waiting.pods), "pending pod")
        return f"{quotas}, {counted(len(evaluation.nodes), 'node')} and {pods}."
    outcome = "valid but harmful" if verdict.harms else "valid"
    moved = f"{counted(len(effect.quotas.status_changes), 'quota')} and {counted(len(effect.nodes.changes), 'node')}"
    return f"The change is {outcome}. It moves the figures of {moved}."


def _problem(problem: Problem) -> list[str]:
    place = " ".join(filter(None, (problem.object, problem.field)))
    located = not place or problem.message.startswith(f"{problem.object},")
    return paragraph(problem.message if located else f"[{place}] {problem.message}", "- ")


def _node_notes(evaluation: Evaluation) -> Lines:
    for name, notes in evaluation.node_notes.items():
        for note in notes:
            yield from paragraph(f"[{name}] {note}", "- ")


def _flips(effect: AcceptedChange) -> Lines:
    preview = effect.quotas
    for label, flips in (("Now admitted: ", preview.admitted), ("Now refused: ", preview.refused)):
        yield from paragraph(", ".join(flip.pod for flip in flips), label)
    for each in preview.overuse:
        excess = ", ".join(f"{humanize(amount, resource)} of {resource}" for resource, amount in each.excess.items())
        verb = "Revoking evicts" if preview.revoking else "Revoking is off. It would evict"
        evicted = f" {verb} {', '.join(each.victims)}." if each.victims else ""
        yield from paragraph(f"{each.quota} is over its limit by {excess}.{evicted}")


def _revoked(evaluation: Evaluation) -> Lines:
    for name, pods in evaluation.revoked.items():
        yield from paragraph(", ".join(pod.key for pod in pods), f"Revoked from {name}: ")


def _concerned(evaluation: Evaluation) -> list[CheckedWorkload]:
    """With a change, the groups in the quotas that move, and those asked about."""
    groups = evaluation.waiting.groups
    if evaluation.effect is None:
        return groups
    moved = {move.quota for move in evaluation.effect.quotas.status_changes}
    return [group for group in groups if group.asked or group.explanation.admission.quota in moved]


def _group(group: CheckedWorkload) -> Lines:
    explanation, admission = group.explanation, group.explanation.admission
    verdict = "admitted" if admission.admitted else "waits"
    yield f"{group.name}: {verdict} ({counted(explanation.pods, 'pod')} in {admission.quota or 'no quota'})"
    notes = [("Why", explanation.summary), *(("Limit", cause.message) for cause in explanation.causes)]
    notes += [("Remedy", explanation.remedy), ("Scheduler", group.pods[0].unscheduled)]
    if group.budget and (admission.admitted or group.budget.reason != admission.reason):
        notes.append(("Budget", "Within budget." if group.budget.admitted else group.budget.reason))
    for label, text in notes:
        yield from paragraph(text, f"  {label:<10} ")


def _derivations(evaluation: Evaluation) -> Lines:
    for name, resources in evaluation.derivations.items():
        if not resources:
            yield f"{name} has no runtime."
        for resource, steps in resources.items():
            yield f"{name}, {resource}"
            for step in steps:
                yield from paragraph(step.message, "  - ")
                for label, loans in (("Lending: ", step.lenders), ("Borrowing: ", step.borrowers)):
                    shares = ", ".join(f"{loan.quota} {humanize(loan.amount, resource)}" for loan in loans)
                    yield from paragraph(shares, f"    {label}")


def _steps(steps: list[PlanStep]) -> Lines:
    for number, step in enumerate(steps, 1):
        edits = [f"remove {listed(step.clear)}"] if step.clear else []
        if step.before and step.after:
            old, new = _fields(step.before), _fields(step.after)
            changed = (key for key in old | new if old.get(key) != new.get(key))
            edits += (f"{key} {old.get(key, 'unset')} → {new.get(key, 'unset')}" for key in changed)
        text = f"{step.action} {step.name}" + (f": {', '.join(edits)}" if edits else "")
        yield from paragraph(text, f"{number:>{len(str(len(steps)))}}. ")


def _fields(spec: Spec) -> dict[str, str]:
    fields = {key.rpartition("/")[2]: value for key, value in (spec.labels | spec.annotations).items()}
    for side, quantities in (("min", spec.min), ("max", spec.max)):
        fields |= {f"{side}.{resource}": str(quantity) for resource, quantity in quantities.items()}
    return fields
