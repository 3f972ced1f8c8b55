"""An evaluation as text for people. With a change, it shows only what differs, as ``before → after``."""

import re
import shutil
import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence

from koordui.cli.evaluate.evaluation import AcceptedChange, Evaluation
from koordui.cli.evaluate.nodes import EvaluatedNode
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.problems import Problem
from koordui.core.resources import GPU
from koordui.core.units import humanize, title_of
from koordui.core.wording import counted, listed
from noderesources.engine.calculation import NodeValues
from noderesources.engine.names import COLOCATED_RESOURCES, PLUGIN_GPU, RDMA
from noderesources.engine.preview import NodeChange
from quotas.engine.amounts import format_amounts
from quotas.engine.conditions import borrowed, lent, overuse
from quotas.engine.gpu_account import ModelAccount
from quotas.engine.ordering import PlanStep
from quotas.engine.preview import StatusChange
from quotas.engine.records import BUILT_IN, ROOT, Spec
from quotas.engine.start.claims import amounts_in_words, holders_in_words
from quotas.engine.status import QuotaStatus, SchedulerState

Lines = Iterator[str]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_QUOTA_HEADER = ("QUOTA", "RESOURCE", "MIN", "MAX", "REQUEST", "USED", "NON-PREEMPTIBLE", "RUNTIME", "NOTE")
_NODE_COLUMNS = {name: title_of(name).upper() for name in ("cpu", "memory", *COLOCATED_RESOURCES)} | {
    GPU: GPU,
    RDMA: RDMA,
}
_FATES = {
    "stopped": "Stop for good",
    "unknown": "Cannot tell",
    "stalled": "Now wait",
    "waiting": "Wait",
    "moved": "Move",
    "started": "Start",
}


def render(evaluation: Evaluation) -> str:
    change, validation = evaluation.change, evaluation.validation
    sections: dict[str, Iterable[str]] = {}
    shown: set[str] = set()
    if not validation.errors:
        pending = _relevant_pending(evaluation)
        answers = (workload.answer for workload in (*pending, *evaluation.pending.applied))
        shown = {blocker.message for answer in answers for blocker in answer.start.blockers}
        sections = {
            "Quotas": _quota_table(evaluation.state, change.quotas.status_changes if change else None),
            "GPU cards": _gpu_table(evaluation),
            "Nodes": _node_changes_table(change.nodes.changes) if change else _node_table(evaluation.nodes),
            "Notes on nodes": _node_notes(evaluation),
            "Pods": _affected_pods(change) if change else _revoked_pods(evaluation),
            "What if": _fates(change) if change else (),
            "Owed": _owed(evaluation),
            "Pending pods": _workloads(pending),
            "Workloads": _workloads(evaluation.pending.applied),
            "Runtime, from the top down": _derivations(evaluation),
            "Steps": _steps(change.plan.steps if change else []),
        }
    if change and (upgrade := change.upgrade):
        sections |= {
            "Policies": _bullets(problem.message for problem in upgrade.policies if problem not in validation.harms),
            "Quotas that could no longer be edited": _problems(upgrade.refused_edits),
            "Feature gates and scheduler arguments": _bullets(option.message for option in upgrade.options),
            "What else changes": _bullets(f"[{one.release}] {one.message}" for one in upgrade.behaviours),
        }
    sections |= {
        "Problems in the state": _problems(evaluation.defects),
        "Warnings": _problems([problem for problem in validation.warnings if problem.message not in shown]),
        "Harmful effects": _problems(validation.harms),
        "Errors": _problems(validation.errors),
    }
    blocks = [
        "\n".join([title, *body])
        for title, lines in sections.items()
        if (body := [f"  {printable(line)}" for line in lines])
    ]
    return "\n\n".join([*blocks, _conclusion(evaluation)]) + "\n"


def printable(text: str) -> str:
    """Names and messages come from files, so control characters in them must not reach the terminal."""
    return _CONTROL_CHARACTERS.sub("?", text)


def _conclusion(evaluation: Evaluation) -> str:
    validation, change = evaluation.validation, evaluation.change
    if validation.errors:
        return f"The change is refused: {counted(len(validation.errors), 'error')}."
    if change is None:
        quotas = counted(len(evaluation.state.statuses) - len(BUILT_IN), "quota")
        pods = counted(len(evaluation.pending.pods), "pending pod")
        return f"The state has {quotas}, {counted(len(evaluation.nodes), 'node')} and {pods}."
    outcome = "valid but harmful" if validation.harms else "valid"
    changed_nodes = {node.name for node in change.nodes.changes}.union(change.drain.nodes if change.drain else ())
    quotas, nodes = counted(len(change.quotas.status_changes), "quota"), counted(len(changed_nodes), "node")
    if change.upgrade:
        harms = "has harmful effects" if validation.harms else "has no harmful effect"
        return f"The upgrade to {change.upgrade.to} {harms}. It affects {quotas} and {nodes}."
    return f"The change is {outcome}. It affects {quotas} and {nodes}."


def _quota_table(state: SchedulerState, changes: list[StatusChange] | None) -> list[str]:
    """The whole tree or, with `changes`, only the rows that differ."""
    rows = []
    for change in _whole_tree(state) if changes is None else changes:
        name = "  " * (state.tree.depths[change.quota] - 1) + change.quota if changes is None else change.quota
        quota_rows = list(_quota_rows(state, change)) or [[""] * 8]
        quota_rows[0][-1] = ", ".join(filter(None, (_change_note(change), quota_rows[0][-1])))
        rows += [["" if index else name, *row] for index, row in enumerate(quota_rows)]
    return _columns(_QUOTA_HEADER, rows, range(2, 8))


def _whole_tree(state: SchedulerState) -> list[StatusChange]:
    """A built-in quota is shown only if it has pods, and the root never."""
    return [
        StatusChange(name, status, status)
        for name, status in state.statuses.items()
        if name not in BUILT_IN or (status.pods and name != ROOT)
    ]


def _change_note(change: StatusChange) -> str:
    if change.before is None or change.after is None:
        return "new" if change.after else "deleted"
    old, new = change.before.quota.parent, change.after.quota.parent
    return "" if old == new else f"moves from {old} to {new}"


def _quota_rows(state: SchedulerState, change: StatusChange) -> Iterator[list[str]]:
    before, after = change.before or change.after, change.after or change.before
    assert before and after
    for resource in sorted({*before.quota.max, *after.quota.max}, key=lambda name: ("/" in name, name)):
        old, new = _quota_amounts(before, resource), _quota_amounts(after, resource)
        if old != new or before is after:
            cells = [_cell(resource, *pair) for pair in zip(old, new, strict=True)]
            # Most quotas have no non-preemptible pods, and a column that is empty in every row is left out.
            cells[4] = cells[4] if old[4] or new[4] else ""
            yield [resource, *cells, _condition_note(state, after, resource) if change.after else ""]


def _quota_amounts(status: QuotaStatus, resource: str) -> list[int | None]:
    sums = [amounts.get(resource, 0) for amounts in (status.request, status.used, status.non_preemptible_used)]
    return [status.quota.min.get(resource), status.quota.max.get(resource), *sums, status.runtime.get(resource)]


def _condition_note(state: SchedulerState, status: QuotaStatus, resource: str) -> str:
    if excess := overuse(state, status).get(resource):
        unchecked = status.quota.name in state.tree.children and not state.config.enable_check_parent_quota
        return f"over by {humanize(excess, resource)}{' (enableCheckParentQuota is off)' if unchecked else ''}"
    if amount := borrowed(status, resource):
        return f"borrows {humanize(amount, resource)}"
    return f"lends {humanize(amount, resource)}" if (amount := lent(status, resource)) else ""


def _gpu_table(evaluation: Evaluation) -> list[str]:
    """With a change, only the quotas that it affects or writes."""
    state, change, accounts = evaluation.state, evaluation.change, []
    shown = state.statuses.keys() - BUILT_IN
    if change:
        shown &= {*(one.quota for one in change.quotas.status_changes), *(step.name for step in change.plan.steps)}
    for name in filter(shown.__contains__, state.statuses):
        indent = "" if change else "  " * (state.tree.depths[name] - 1)
        accounts.append((indent + name, evaluation.gpus.get(name, [])))
    if not change:
        accounts.append(("(outside any quota)", evaluation.gpu_totals.outside_quotas))
    rows = [
        ["" if index else name, row.model or "(unknown)", *_card_cells(row)]
        for name, account in accounts
        for index, row in enumerate(account)
    ]
    return _columns(("QUOTA", "MODEL", "HELD", "WAITING", "BUDGET", "NOTE"), rows, (2, 3, 4))


def _card_cells(row: ModelAccount) -> list[str]:
    cells = ["" if cards is None else humanize(cards, PLUGIN_GPU) for cards in (row.held, row.waiting, row.budget)]
    return [*cells, "over budget" if row.over_budget else ""]


def _owed(evaluation: Evaluation) -> Iterable[str]:
    return _bullets(
        f"{name} is owed {amounts_in_words(owed.amounts)} for {counted(owed.pods, 'waiting pod')}. "
        f"{holders_in_words(owed.holders, evaluation.state.config)}"
        for name, owed in evaluation.pending.owed.items()
    )


def _node_table(nodes: dict[str, EvaluatedNode]) -> list[str]:
    present = {resource for node in nodes.values() for resource in node.values.offered}
    titles = {resource: title for resource, title in _NODE_COLUMNS.items() if resource in present}
    rows = []
    for name, node in nodes.items():
        offered = node.values.offered
        cells = [_amount(resource, offered.get(resource)) for resource in titles]
        eviction = "It has reached the memory eviction threshold." if node.eviction else ""
        rows.append([name, *cells, _ratios(node.values), f"{node.values.reason} {eviction}".strip()])
    return _columns(("NODE", *titles.values(), "AMPLIFIED", "NOTE"), rows, range(1, len(titles) + 1))


def _node_changes_table(changes: list[NodeChange]) -> list[str]:
    rows = [["" if index else change.name, *row] for change in changes for index, row in enumerate(_node_rows(change))]
    return _columns(("NODE", "RESOURCE", "BEFORE", "AFTER"), rows, (2, 3))


def _node_rows(change: NodeChange) -> Iterator[list[str]]:
    before, after = change.before, change.after
    old, new = before.allocatable | before.resources, after.allocatable | after.resources
    for resource in old | new:
        if old.get(resource) != new.get(resource):
            yield [resource, *_amount_pair(resource, old.get(resource), new.get(resource))]
    for title, was, now in (("amplification", _ratios(before), _ratios(after)), ("state", before.state, after.state)):
        if was != now:
            yield [title, was or "-", now or "-"]


def _ratios(values: NodeValues) -> str:
    return ", ".join(f"{resource} ×{ratio:g}" for resource, ratio in sorted(values.amplification.items()))


def _node_notes(evaluation: Evaluation) -> Lines:
    for name, notes in evaluation.node_notes.items():
        for note in notes:
            yield from _paragraph(f"[{name}] {note}", "- ")


def _affected_pods(change: AcceptedChange) -> Lines:
    impact = change.quotas
    for label, results in (("Now admitted: ", impact.admitted), ("Now refused: ", impact.refused)):
        yield from _paragraph(", ".join(result.pod for result in results), label)
    starts = (("Now start: ", impact.starts.started), ("No longer start: ", impact.starts.stalled))
    for label, changes in () if change.drain else starts:
        yield from _paragraph(", ".join(key for one in changes for key in one.pods), label)
    for waiting in impact.starts.waiting:
        yield from _paragraph(f"{', '.join(waiting.pods)}. {waiting.start.summary}", "Still wait: ")
    if impact.starts.unjudged:
        yield from _paragraph(f"The change may also affect {counted(impact.starts.unjudged, 'more pending pod')}.")
    for entry in impact.overuse:
        excess = ", ".join(f"{humanize(amount, resource)} of {resource}" for resource, amount in entry.excess.items())
        start = "The scheduler would evict" if impact.revoking else "If revoking were on, the scheduler would evict"
        evictions = f" {start} {', '.join(entry.victims)}." if entry.victims else ""
        yield from _paragraph(f"{entry.quota} is over its limit by {excess}.{evictions}")


def _fates(change: AcceptedChange) -> Lines:
    if not (change.drain and (effects := change.effects)):
        return
    for deleted, sentence in (
        (False, "Drained: {}. A cordoned node still counts in the cluster total. To delete it, use --delete-node."),
        (True, "Drained and deleted: {}."),
    ):
        if names := [name for name, node in change.drain.nodes.items() if (node is None) == deleted]:
            yield from _paragraph(sentence.format(listed(names)))
    for one in effects.affected:
        text = f"{counted(one.count, 'pod')} of {one.workload} in {one.quota or 'no quota'}. {one.reason}"
        yield from _paragraph(text, f"{_FATES[one.fate]:<16}")
    if not effects.affected:
        yield "No pod stops, moves or starts."
    yield from _paragraph("; ".join(effects.unchecked), f"{'Not checked':<16}")


def _revoked_pods(evaluation: Evaluation) -> Lines:
    for name, pods in evaluation.revoked.items():
        yield from _paragraph(", ".join(pod.key for pod in pods), f"To be evicted from {name}: ")


def _relevant_pending(evaluation: Evaluation) -> list[CheckedWorkload]:
    """With a change, only the workloads in the quotas that it affects, and those that ``--explain`` names."""
    workloads = evaluation.pending.existing
    if evaluation.change is None:
        return workloads
    affected = {change.quota for change in evaluation.change.quotas.status_changes}
    return [
        workload
        for workload in workloads
        if workload.explained or workload.answer.explanation.admission.quota in affected
    ]


def _workloads(workloads: list[CheckedWorkload]) -> Lines:
    for workload in workloads:
        start, explanation, budget = workload.answer.start, workload.answer.explanation, workload.budget
        admission = explanation.admission
        yield f"{workload.name} ({counted(start.count, 'pod')} in {admission.quota or 'no quota'}): {start.outcome}"
        notes = [("Also" if index else "Why", blocker.message) for index, blocker in enumerate(start.blockers)]
        if (diagnosis := start.diagnosis) and diagnosis.nodes:
            steps = (f"{step.remaining:,} {step.label}" for step in diagnosis.filters if step.rejected)
            notes.append(("Nodes", ", ".join((counted(diagnosis.nodes, "node"), *steps))))
        notes += [("Limit", cause.message) for cause in explanation.causes if start.blockers]
        notes.append(("Preempts", listed(start.victims)))
        notes += [("Advice", f"{advice.message} {advice.outcome}") for advice in workload.answer.advice]
        if workload.explained:
            notes.append(("Scheduler", workload.pods[0].unscheduled))
        told = any(blocker.code == "budget" for blocker in start.blockers)
        if budget and not told and (admission.admitted or budget.reason != admission.reason):
            notes.append(("Budget", "The request is within budget." if budget.admitted else budget.reason))
        for label, text in notes:
            yield from _paragraph(text, f"  {label:<10} ")


def _derivations(evaluation: Evaluation) -> Lines:
    for name, resources in evaluation.derivations.items():
        if not resources:
            yield f"{name} has no runtime."
        for resource, shares in resources.items():
            yield f"{name}, {resource}"
            for share in shares:
                yield from _paragraph(share.message, "  - ")
                for label, entries in (("Lenders: ", share.lenders), ("Borrowers: ", share.borrowers)):
                    text = ", ".join(f"{entry.quota} ({humanize(entry.amount, resource)})" for entry in entries)
                    yield from _paragraph(text, f"    {label}")


def _steps(steps: list[PlanStep]) -> Lines:
    for number, step in enumerate(steps, 1):
        edits = [f"remove {listed(step.clear)}"] if step.clear else []
        if step.before and step.after:
            old, new = _spec_fields(step.before), _spec_fields(step.after)
            changed = (key for key in old | new if old.get(key) != new.get(key))
            edits += (f"{key} {old.get(key, 'unset')} → {new.get(key, 'unset')}" for key in changed)
        text = f"{step.action} {step.name}" + (f": {', '.join(edits)}" if edits else "")
        yield from _paragraph(text, f"{number:>{len(str(len(steps)))}}. ")


def _spec_fields(spec: Spec) -> dict[str, str]:
    fields = {key.rpartition("/")[2]: value for key, value in (spec.labels | spec.annotations).items()}
    for side, quantities in spec.limits.items():
        fields |= {f"{side}.{resource}": str(quantity) for resource, quantity in quantities.items()}
    return fields


def _bullets(messages: Iterable[str]) -> Lines:
    for message in messages:
        yield from _paragraph(message, "- ")


def _problems(problems: list[Problem]) -> Lines:
    for problem in problems:
        place = " ".join(filter(None, (problem.object, problem.field)))
        names_its_place = not place or problem.message.startswith(f"{problem.object},")
        yield from _paragraph(problem.message if names_its_place else f"[{place}] {problem.message}", "- ")


def _amount(resource: str, amount: int | None) -> str:
    return "-" if amount is None else humanize(amount, resource)


def _amount_pair(resource: str, old: int | None, new: int | None) -> list[str]:
    if old is None or new is None:
        return [_amount(resource, old), _amount(resource, new)]
    return format_amounts(resource, old, new)


def _cell(resource: str, old: int | None, new: int | None) -> str:
    """Such as ``8 cores`` or ``8 → 12 cores``."""
    was, now = _amount_pair(resource, old, new)
    number, _, unit = was.partition(" ")
    return now if old == new else f"{number if now.endswith(f' {unit}') else was} → {now}"


def _columns(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Container[int]) -> list[str]:
    """Aligned lines, without the columns that are empty in every row. A table with no rows has no header either."""
    widths = {
        index: max(len(title), width)
        for index, title in enumerate(header)
        if (width := max((len(row[index]) for row in rows), default=0))
    }
    return [
        "  ".join(row[i].rjust(width) if i in numeric else row[i].ljust(width) for i, width in widths.items()).rstrip()
        for row in ([header, *rows] if rows else [])
    ]


def _paragraph(text: str, lead: str = "") -> list[str]:
    """Wraps the text to the terminal's width. The first line starts with `lead`, and the rest line up with it."""
    return textwrap.wrap(
        text,
        max(shutil.get_terminal_size((120, 0)).columns, 60),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
