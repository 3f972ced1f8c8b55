"""What a policy change, or a switch of control mode, would do to every node."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, field, structs

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.problems import Problem, ValidationResult
from koordui.core.resources import Resources, add_to, rounding_margin
from koordui.core.units import humanize, title_of
from koordui.core.wording import counted, listed
from noderesources.engine.calculation import NodeValues, calculate_node, stored_values
from noderesources.engine.fields import AMPLIFICATION, COLOCATION
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import COLOCATED_RESOURCES
from noderesources.engine.patches import write_due
from noderesources.engine.policies import Policies

MAX_LISTED = 20
"""How many nodes get a harmful effect of their own. One more entry counts the rest."""

_BeforeAndAfter = tuple[NodeInputs, NodeValues, NodeValues]


class NodeChange(Struct, gc=False):
    name: str
    before: NodeValues
    after: NodeValues
    zeroed: tuple[str, ...]
    """The resources that fall to zero or are withdrawn."""
    below_requested: Resources
    """Each resource that newly falls below what the node's pods request, with the requested amount."""
    further_below_requested: tuple[str, ...]
    """The resources that were already below what the pods request, and fall further."""


class NodesPreview(Struct):
    nodes: int = 0
    before: Resources = {}
    """Totals over all nodes: allocatable cpu and memory, mid, batch, GPU and RDMA."""
    after: Resources = {}
    changes: list[NodeChange] = []
    """Each node that changes: harmed ones first, then those that fall to zero, then by name."""
    validation: ValidationResult = field(default_factory=ValidationResult)


def preview_policies(
    nodes: Iterable[NodeInputs], old: Policies, new: Policies, config: KoordinatorConfig, now: float
) -> NodesPreview:
    """Compares the nodes' calculated values under two sets of policies."""
    edited = [(was, will) for was, will in zip(old, new, strict=True) if was is not will]
    repaired = any(was.usable != will.usable for was, will in edited)

    def outcome(inputs: NodeInputs) -> _BeforeAndAfter:
        before, node = calculate_node(inputs, old, config, now), inputs.node
        if repaired or any(was.strategy(node).values != will.strategy(node).values for was, will in edited):
            return inputs, before, calculate_node(inputs, new, config, now)
        return inputs, before, before

    preview = _compare(map(outcome, nodes))
    validation, changes = preview.validation, preview.changes
    stopped = [
        change.name
        for change in changes
        if change.after.state == "disabled" and change.before.state in ("active", "degraded")
    ]
    everywhere = old.colocation.enabled and not new.colocation.enabled
    if everywhere or stopped:
        message = (
            f"This switches colocation off for {'the whole cluster' if everywhere else describe_nodes(stopped)}. "
            "That removes mid, batch and amplification, and stops GPU, RDMA and normalization updates."
        )
        validation.harms.insert(0, Problem("colocation_off", COLOCATION, "enable", message))
    annotated = [
        change.name
        for change in changes
        if change.after.amplification_text not in (None, change.before.amplification_text)
    ]
    if annotated and not config.node_mutating_webhook:
        message = f"The Node webhook is off, so the ratio on {describe_nodes(annotated)} will not change allocatable."
        validation.warnings.append(Problem("webhook_off", AMPLIFICATION, "", message))
    return preview


def preview_release(
    nodes: Iterable[NodeInputs],
    old_policies: Policies,
    new_policies: Policies,
    old_config: KoordinatorConfig,
    new_config: KoordinatorConfig,
    now: float,
) -> NodesPreview:
    """Compares the nodes' calculated values under two releases, each with the policies as it reads them."""

    def outcome(inputs: NodeInputs) -> _BeforeAndAfter:
        before = calculate_node(inputs, old_policies, old_config, now)
        return inputs, before, calculate_node(inputs, new_policies, new_config, now)

    return _compare(map(outcome, nodes))


def preview_control_on(
    nodes: Iterable[NodeInputs], policies: Policies, config: KoordinatorConfig, now: float
) -> NodesPreview:
    """Compares the Nodes as they are with what control mode would make of them. `changes` are the Nodes it writes."""

    def outcome(inputs: NodeInputs) -> _BeforeAndAfter:
        before, after = stored_values(inputs), calculate_node(inputs, policies, config, now)
        return inputs, before, before if write_due(inputs, after, policies, None) is None else after

    return _compare(map(outcome, nodes), keep_unchanged=True)


def preview_control_off(nodes: Iterable[NodeInputs]) -> NodesPreview:
    """Compares the Nodes as they are with the same Nodes without mid and batch."""

    def outcome(inputs: NodeInputs) -> _BeforeAndAfter:
        before = stored_values(inputs)
        left = {name: amount for name, amount in before.resources.items() if name not in COLOCATED_RESOURCES}
        return inputs, before, structs.replace(before, resources=left, kept=tuple(left))

    return _compare(map(outcome, nodes))


def nodes_after(nodes: Iterable[Node], changes: Iterable[NodeChange]) -> list[Node]:
    """The Nodes as they would be after the change. Amounts that it does not affect stay as they are stored."""
    by_name = {change.name: change for change in changes}
    return [_node_after(node, by_name[node.name]) if node.name in by_name else node for node in nodes]


def _node_after(node: Node, change: NodeChange) -> Node:
    old, new = change.before.offered, change.after.offered
    kept = {name: amount for name, amount in node.allocatable.items() if name in new or name not in old}
    moved = {name: amount for name, amount in new.items() if amount != old.get(name)}
    return structs.replace(node, allocatable=kept | moved)


def describe_nodes(names: Sequence[str]) -> str:
    """Such as ``5 nodes (a, b, c and 2 more)``."""
    return f"node {names[0]}" if len(names) == 1 else f"{counted(len(names), 'node')} ({listed(names)})"


def describe_shortfalls(shortfalls: Sequence[tuple[str, str]]) -> str:
    """One sentence for all the pairs of a node and a resource of which it would offer too little."""
    count = len({node for node, _ in shortfalls})
    nodes, pods = counted(count, "node"), "its pods" if count == 1 else "their pods"
    resources = Counter(title_of(resource) for _, resource in shortfalls)
    if len(resources) == 1:
        return f"{nodes} would offer less {next(iter(resources))} than {pods} request."
    each = ", ".join(f"{title} on {counted(number, 'node')}" for title, number in sorted(resources.items()))
    return f"{nodes} would offer less than {pods} request: {each}."


def _compare(outcomes: Iterable[_BeforeAndAfter], keep_unchanged: bool = False) -> NodesPreview:
    """`keep_unchanged` also lists a node whose two sets of values are equal, unless they are the same object."""
    preview = NodesPreview()
    for inputs, before, after in outcomes:
        old = before.offered
        new = old if after is before else after.offered
        preview.nodes += 1
        add_to(preview.before, old)
        add_to(preview.after, new)
        if after is not before and (
            keep_unchanged or old != new or _ratios_and_state(before) != _ratios_and_state(after)
        ):
            preview.changes.append(_node_change(inputs, before, after, old, new))
    preview.changes.sort(key=lambda change: (not change.below_requested, not change.zeroed, change.name))
    preview.validation = ValidationResult(
        harms=list(_harms(preview.changes)), warnings=list(_warnings(preview.changes))
    )
    return preview


def _ratios_and_state(result: NodeValues) -> tuple[object, ...]:
    return result.amplification_text, result.normalization_text, result.failures, result.state == "disabled"


def _node_change(
    inputs: NodeInputs, before: NodeValues, after: NodeValues, old: Resources, new: Resources
) -> NodeChange:
    zeroed, further_below, below = [], [], {}
    for name, was in old.items():
        if (will := new.get(name, 0)) >= was:
            continue
        if not will:
            zeroed.append(name)
        if (requested := inputs.requested.get(name)) and requested - will >= rounding_margin(name):
            if requested - was >= rounding_margin(name):
                further_below.append(name)
            else:
                below[name] = requested
    return NodeChange(inputs.node.name, before, after, tuple(zeroed), below, tuple(further_below))


def _harms(changes: list[NodeChange]) -> Iterator[Problem]:
    harmed = [change for change in changes if change.below_requested]
    for change in harmed[:MAX_LISTED]:
        for name, amount in change.below_requested.items():
            offered, requested = humanize(change.after.offered.get(name, 0), name), humanize(amount, name)
            message = f"{change.name} would offer {offered} of {name}, and its pods request {requested}."
            yield Problem("below_requested", change.name, name, message)
    if rest := [change.name for change in harmed[MAX_LISTED:]]:
        totals = describe_shortfalls([(change.name, name) for change in harmed for name in change.below_requested])
        message = f"{totals} The list leaves out {describe_nodes(rest)}."
        yield Problem("below_requested", "", "", message)


def _warnings(changes: list[NodeChange]) -> Iterator[Problem]:
    if names := [change.name for change in changes if change.zeroed]:
        resources = ", ".join(sorted({name for change in changes for name in change.zeroed}))
        message = f"On {describe_nodes(names)}, at least one of these resources falls to zero: {resources}."
        yield Problem("falls_to_zero", "", "", message)
    if names := [change.name for change in changes if change.further_below_requested]:
        message = f"On {describe_nodes(names)}, pods already request more than is offered, and the gap grows."
        yield Problem("further_below_requested", "", "", message)
    failures = Counter(
        (part, reason)
        for change in changes
        for part, reason in change.after.failures.items()
        if part not in change.before.failures
    )
    for (part, reason), count in failures.most_common(MAX_LISTED):
        message = f"{part.capitalize()} would fail on {counted(count, 'node')}. {reason}"
        yield Problem("calculation_fails", "", "", message)
