"""What a change of policies does to the nodes. It is stored with the change, and REST and the pages show it."""

from msgspec import Struct

from koordui.core.quantity import parse_quantity
from koordui.core.resources import format_resources, parse_resources
from koordui.core.units import humanize, title_of
from noderesources.engine.calculation import NodeValues
from noderesources.engine.preview import NodeChange, NodesPreview

MAX_NODES = 200


class NodeSummary(Struct):
    """The values of a node that policies decide."""

    state: str
    resources: dict[str, str]
    allocatable: dict[str, str]
    amplification: dict[str, float]
    normalization: str | None
    failures: dict[str, str]

    def readable(self) -> dict[str, str]:
        """Each value as text for a page, by its title."""
        amounts = parse_resources(self.allocatable | self.resources)
        return {
            "State": self.state,
            **{title_of(name): humanize(amount, name) for name, amount in amounts.items()},
            **{f"{title_of(name)} ratio": f"{ratio:.2f}" for name, ratio in self.amplification.items()},
            "Normalization ratio": self.normalization or "–",
            **{step.capitalize(): "fails" for step in self.failures},
        }


class NodeBeforeAfter(Struct):
    name: str
    before: NodeSummary
    after: NodeSummary
    zeroed: tuple[str, ...]
    """The resources that fall to zero or are withdrawn."""
    short: dict[str, str]
    """For each resource that falls below what the node's pods request, how much they request."""

    def rows(self) -> list[tuple[str, str, str, str]]:
        """For a page, each value that changes: its title, its text before and after, and any warning."""
        old, new = self.before.readable(), self.after.readable()
        warnings = {title_of(name): "falls to zero" for name in self.zeroed}
        for name, amount in self.short.items():
            warnings[title_of(name)] = f"pods request {humanize(parse_quantity(amount), name)}"
        # Rounding can hide a small change in the text.
        changed = {title_of(name) for name, _ in self.before.resources.items() ^ self.after.resources.items()}
        return [
            (title, old.get(title, "–"), new.get(title, "–"), warnings.get(title, ""))
            for title in old | new
            if old.get(title) != new.get(title) or title in changed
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
    """At most `MAX_NODES` nodes, starting with those that the change harms most."""

    def totals(self) -> list[tuple[str, int, int, int]]:
        """Each resource whose total changes: its name, before, after and the difference."""
        old, new = parse_resources(self.before), parse_resources(self.after)
        rows = [(name, old.get(name, 0), new.get(name, 0)) for name in sorted(old | new)]
        return [(name, before, after, after - before) for name, before, after in rows if before != after]


def summarize(preview: NodesPreview) -> PolicyChangePreview:
    changes = preview.changes
    return PolicyChangePreview(
        nodes=preview.nodes,
        changed=len(changes),
        zeroed=sum(bool(change.zeroed) for change in changes),
        short=sum(bool(change.below_requested) for change in changes),
        before=format_resources(preview.before),
        after=format_resources(preview.after),
        changes=[_before_after(change) for change in changes[:MAX_NODES]],
    )


def _before_after(change: NodeChange) -> NodeBeforeAfter:
    before, after = _summary(change.before), _summary(change.after)
    return NodeBeforeAfter(change.name, before, after, change.zeroed, format_resources(change.below_requested))


def _summary(result: NodeValues) -> NodeSummary:
    amounts = format_resources(result.resources), format_resources(result.allocatable)
    return NodeSummary(result.state, *amounts, result.amplification, result.normalization_text, result.failures)
