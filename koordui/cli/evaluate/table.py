"""An evaluation for people. With a change it shows only what moves, as ``before → after``."""

from collections.abc import Callable, Iterable, Iterator

from koordui.cli.evaluate.evaluation import Effect, Evaluation
from koordui.cli.evaluate.layout import paragraph, printable
from koordui.cli.evaluate.table_figures import node_lines, quota_lines
from koordui.cli.evaluate.waiting import Group
from koordui.core.problems import Problem
from koordui.core.units import humanize
from koordui.core.wording import counted, listed
from quotas.engine.plan import Step
from quotas.engine.records import BUILT_IN, Spec

Lines = Iterator[str]


def render(evaluation: Evaluation) -> str:
    effect, verdict, waiting = evaluation.effect, evaluation.verdict, evaluation.waiting
    sections: dict[str, Iterable[str]] = {}
    if not verdict.errors:
        sections = {
            "Quotas": quota_lines(evaluation.state, effect.quotas.moves if effect else None),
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
        quotas = counted(len(evaluation.state.figures) - len(BUILT_IN), "quota")
        pods = counted(len(evaluation.waiting.pods), "pending pod")
        return f"{quotas}, {counted(len(evaluation.nodes), 'node')} and {pods}."
    outcome = "valid but harmful" if verdict.harms else "valid"
    moved = f"{counted(len(effect.quotas.moves), 'quota')} and {counted(len(effect.nodes.changes), 'node')}"
    return f"The change is {outcome}. It moves the figures of {moved}."


def _problem(problem: Problem) -> list[str]:
    place = " ".join(filter(None, (problem.object, problem.field)))
    located = not place or problem.message.startswith(f"{problem.object},")
    return paragraph(problem.message if located else f"[{place}] {problem.message}", "- ")


def _node_notes(evaluation: Evaluation) -> Lines:
    for name, notes in evaluation.node_notes.items():
        for note in notes:
            yield from paragraph(f"[{name}] {note}", "- ")


def _flips(effect: Effect) -> Lines:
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


def _concerned(evaluation: Evaluation) -> list[Group]:
    """With a change, the groups in the quotas that move, and those asked about."""
    groups = evaluation.waiting.groups
    if evaluation.effect is None:
        return groups
    moved = {move.quota for move in evaluation.effect.quotas.moves}
    return [group for group in groups if group.asked or group.explanation.admission.quota in moved]


def _group(group: Group) -> Lines:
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


def _steps(steps: list[Step]) -> Lines:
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
