"""The node side of an evaluation: policies, and what a change of them does to the nodes that quotas share."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from koordui.core.nodes import Node
from koordui.core.problems import Problem, Verdict
from noderesources.engine.checks import check_document, unread_key_warnings
from noderesources.engine.fields import KEYS
from noderesources.engine.policies import read_policies
from noderesources.engine.preview import NodeChange


def check_policies(old: Mapping[str, str], new: Mapping[str, str], nodes: list[Node]) -> Verdict:
    """Checks each document that differs between two versions of the ConfigMap's data."""
    verdict = Verdict()
    for kind, key in KEYS.items():
        if key in new and new[key] != old.get(key):
            verdict.extend(check_document(kind, new[key], {**new, key: old.get(key, "{}")}, nodes))
    return verdict


def policy_defects(data: Mapping[str, str]) -> Iterator[Problem]:
    for policy in read_policies(data):
        if policy.error:
            yield Problem("malformed", policy.kind, "", f"koord-manager refuses the stored policy. {policy.error}")
    yield from unread_key_warnings(data)


def carried_through(nodes: Iterable[Node], changes: Iterable[NodeChange]) -> list[Node]:
    """The nodes with each amount that the change moves at its new value. Every other amount stays as stored."""
    by_name = {change.name: change for change in changes}
    return [_moved(node, by_name[node.name]) if node.name in by_name else node for node in nodes]


def _moved(node: Node, change: NodeChange) -> Node:
    old, new = (result.resources | result.allocatable for result in (change.before, change.after))
    kept = {name: amount for name, amount in node.allocatable.items() if name in new or name not in old}
    return replace(node, allocatable=kept | {name: amount for name, amount in new.items() if amount != old.get(name)})
