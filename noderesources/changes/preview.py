"""What a change of policies does to the nodes, as REST gives it and the editor shows it."""

from msgspec import Struct

from koordui.core.quantity import parse_quantity
from koordui.core.resources import format_resources, parse_resources
from koordui.core.units import humanize
from noderesources.engine.calculation import NodeValues
from noderesources.engine.preview import NodeChange, NodesPreview

MAX_NODES = 200


class NodeSummary(Struct):
    """A node as ``koordui evaluate`` gives it, with what else a policy decides."""

    state: str
    resources: dict[str, str]
    allocatable: dict[str, str]
    amplification: dict[str, float]
    normalization: str | None
    failures: dict[str, str]

    def readable(self) -> dict[str, str]:
        amounts = parse_resources(self.allocatable | self.resources)
        return {
            "state": self.state,
            **{name: humanize(amount, name) for name, amount in amounts.items()},
            **{f"{name} ratio": f"{ratio:.2f}" for name, ratio in self.amplification.items()},
            "normalization ratio": self.normalization or "–",
            **dict.fromkeys(self.failures, "fails"),
        }


class NodeBeforeAfter(Struct):
    name: str
    before: NodeSummary
    after: NodeSummary
    zeroed: tuple[str, ...]
    """The resources that fall to zero or are withdrawn."""
    short: dict[str, str]
    """What the node's pods request, of each resource that newly falls below that."""

    def rows(self) -> list[tuple[str, str, str, str]]:
        """For a page, each figure that changes: what it is, before, after, and what is wrong with that."""
        old, new = self.before.readable(), self.after.readable()
        notes = dict.fromkeys(self.zeroed, "zero")
        notes |= {name: f"pods request {humanize(parse_quantity(amount), name)}" for name, amount in self.short.items()}
        return [
            (name.removeprefix("kubernetes.io/"), old.get(name, "–"), new.get(name, "–"), notes.get(name, ""))
            for name in old | new
            if old.get(name) != new.get(name) or self.before.resources.get(name) != self.after.resources.get(name)
        ]


class PolicyChangePreview(Struct):
    nodes: int
    changed: int
    zeroed: int
    short: int
    before: dict[str, str]
    """Totals over all nodes."""
    after: dict[str, str]
    changes: list[NodeBeforeAfter]
    """At most `MAX_NODES`, the worst first."""

    def totals(self) -> list[tuple[str, int, int, int]]:
        """Each resource whose total rows: its name, before, after and the difference."""
        old, new = parse_resources(self.before), parse_resources(self.after)
        rows = [(name, old.get(name, 0), new.get(name, 0)) for name in sorted(old | new)]
        return [(name, was, will, will - was) for name, was, will in rows if was != will]


def summarize(preview: NodesPreview) -> PolicyChangePreview:
    changes = preview.changes
    return PolicyChangePreview(
        nodes=preview.nodes,
        changed=len(changes),
        zeroed=sum(bool(change.zeroed) for change in changes),
        short=sum(bool(change.below_requested) for change in changes),
        before=format_resources(preview.before),
        after=format_resources(preview.after),
        changes=[_node_effect(change) for change in changes[:MAX_NODES]],
    )


def _node_effect(change: NodeChange) -> NodeBeforeAfter:
    before, after = _figures(change.before), _figures(change.after)
    return NodeBeforeAfter(change.name, before, after, change.zeroed, format_resources(change.below_requested))


def _figures(result: NodeValues) -> NodeSummary:
    resources, allocatable = format_resources(result.resources), format_resources(result.allocatable)
    return NodeSummary(
        result.state, resources, allocatable, result.amplification, result.normalization_text, result.failures
    )
