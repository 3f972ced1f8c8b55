"""The checks and the preview of a change to policies."""

from collections.abc import Mapping

from msgspec import Struct

from koordui.changes.operations import Operation, Review
from koordui.cluster.models import Cluster
from koordui.core.nodes import Node
from koordui.core.problems import Verdict
from koordui.core.quantity import parse
from koordui.core.resources import parse_list, spell_list
from koordui.core.units import human
from noderesources import state
from noderesources.engine.checks import check_document
from noderesources.engine.fields import KEYS
from noderesources.engine.policies import read_policy
from noderesources.engine.preview import NodeChange, Preview, preview_policies
from noderesources.engine.settle import Result
from noderesources.policies.documents import key_of, text_of

MAX_NODES = 200
MAX_PROBLEMS = 100


class Figures(Struct):
    """A node as ``koordui evaluate`` gives it, with what else a policy decides."""

    state: str
    resources: dict[str, str]
    allocatable: dict[str, str]
    amplification: dict[str, float]
    normalization: str | None
    failures: dict[str, str]

    def readable(self) -> dict[str, str]:
        amounts = parse_list(self.allocatable | self.resources)
        return {
            "state": self.state,
            **{name: human(amount, name) for name, amount in amounts.items()},
            **{f"{name} ratio": f"{ratio:.2f}" for name, ratio in self.amplification.items()},
            "normalization ratio": self.normalization or "–",
            **dict.fromkeys(self.failures, "fails"),
        }


class NodeEffect(Struct):
    name: str
    before: Figures
    after: Figures
    zeroed: tuple[str, ...]
    """The resources that fall to zero or are withdrawn."""
    short: dict[str, str]
    """What the node's pods request, of each resource that newly falls below that."""

    def moves(self) -> list[tuple[str, str, str, str]]:
        """For a page, each figure that changes: what it is, before, after, and what is wrong with that."""
        old, new = self.before.readable(), self.after.readable()
        notes = dict.fromkeys(self.zeroed, "zero")
        notes |= {name: f"pods request {human(parse(amount), name)}" for name, amount in self.short.items()}
        return [
            (name.removeprefix("kubernetes.io/"), old.get(name, "–"), new.get(name, "–"), notes.get(name, ""))
            for name in old | new
            if old.get(name) != new.get(name) or self.before.resources.get(name) != self.after.resources.get(name)
        ]


class Effect(Struct):
    nodes: int
    changed: int
    zeroed: int
    short: int
    before: dict[str, str]
    """Totals over all nodes."""
    after: dict[str, str]
    changes: list[NodeEffect]
    """At most `MAX_NODES`, the worst first."""

    def totals(self) -> list[tuple[str, int, int, int]]:
        """Each resource whose total moves: its name, before, after and the difference."""
        old, new = parse_list(self.before), parse_list(self.after)
        rows = [(name, old.get(name, 0), new.get(name, 0)) for name in sorted(old | new)]
        return [(name, was, will, will - was) for name, was, will in rows if was != will]


def review(cluster: Cluster, operations: list[Operation]) -> Review:
    stored = state.documents(cluster)
    touched = {key_of(operation.name) for operation in operations}
    final = {key: text for key, text in stored.items() if key not in touched}
    final |= {key_of(operation.name): operation.after["text"] for operation in operations if operation.after}
    inputs = list(state.all_inputs(cluster))
    verdict, nodes = Verdict(), [each.node for each in inputs]
    for operation in operations:
        if operation.name in KEYS:
            verdict.extend(_check(operation, final, nodes))
    if verdict.errors:
        return Review(operations, Verdict(verdict.errors[:MAX_PROBLEMS], [], verdict.warnings[:MAX_PROBLEMS]))
    old, new = state.policies(cluster, stored), state.policies(cluster, final)
    preview = preview_policies(inputs, old, new, cluster.setup, state.clock(cluster))
    del verdict.warnings[MAX_PROBLEMS:]
    verdict.extend(preview.verdict)
    return Review(operations, verdict, _effect(preview))


def _check(operation: Operation, final: Mapping[str, str], nodes: list[Node]) -> Verdict:
    kind, text = operation.name, text_of(operation.name, operation.after)
    verdict = check_document(kind, text, {**final, KEYS[kind]: text_of(kind, operation.before)}, nodes)
    # A revert, a due loan or a pin may put back what the cluster had, flaws included. Only null is too dangerous.
    if operation.after and operation.after.get("stored") and text.strip() != "null":
        (verdict.warnings if read_policy(kind, text).usable else verdict.harms).extend(verdict.errors[:MAX_PROBLEMS])
        verdict.errors = []
    return verdict


def _effect(preview: Preview) -> Effect:
    changes = preview.changes
    return Effect(
        nodes=preview.nodes,
        changed=len(changes),
        zeroed=sum(bool(change.zeroed) for change in changes),
        short=sum(bool(change.short) for change in changes),
        before=spell_list(preview.before),
        after=spell_list(preview.after),
        changes=[_node_effect(change) for change in changes[:MAX_NODES]],
    )


def _node_effect(change: NodeChange) -> NodeEffect:
    before, after = _figures(change.before), _figures(change.after)
    return NodeEffect(change.name, before, after, change.zeroed, spell_list(change.short))


def _figures(result: Result) -> Figures:
    resources, allocatable = spell_list(result.resources), spell_list(result.allocatable)
    return Figures(
        result.state, resources, allocatable, result.amplification, result.normalization_text, result.failures
    )
