"""Between the write path's documents and operations, the engine's specs and changes, and the mirror."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from koordui.accounts.access import quota_path
from koordui.changes.operations import Document, Operation
from koordui.cluster.models import Cluster
from quotas.engine.records import PARENT, ROOT, Quota, Spec
from quotas.watches import QUOTAS

KIND = "quota"


def to_document(spec: Spec | None) -> Document:
    built: Document = msgspec.to_builtins(spec)
    return built


def spec_of(to_document: dict[str, Any]) -> Spec:
    return msgspec.convert(to_document, Spec)


def operation(name: str, before: Spec | None, after: Spec | None) -> Operation:
    return Operation(KIND, name, to_document(before), to_document(after))


def recreates(operation: Operation) -> bool:
    """A quota gets into another namespace only by being deleted and created."""
    return bool(operation.before and operation.after and operation.before["namespace"] != operation.after["namespace"])


def change_of(operations: Iterable[Operation]) -> dict[str, Spec | None]:
    change: dict[str, Spec | None] = {}
    for each in operations:
        if each.before and (each.after is None or recreates(each)):
            change[f"{each.before['namespace']}/{each.name}"] = None
        if each.after:
            change[each.name] = spec_of(each.after)
    return change


def exclude_terminating(quotas: Iterable[Quota]) -> list[Quota]:
    """A deleted quota that a finalizer holds is gone, for Koordinator and for koordui."""
    return [quota for quota in quotas if not quota.observed.deleting]


def quotas_by_name(cluster: Cluster, names: Iterable[str]) -> dict[str, list[Quota]]:
    """From the mirror, the quotas with each name. The first is the one that the figures follow."""
    found: dict[str, list[Quota]] = {}
    # No quota has such a name, and PostgreSQL refuses to look for one.
    named = QUOTAS.named(cluster, (name for name in names if name.isprintable()))
    for quota in sorted(exclude_terminating(named), key=lambda quota: quota.namespace):
        found.setdefault(quota.name, []).append(quota)
    return found


def parent_in(to_document: Mapping[str, Any]) -> str:
    return to_document.get("labels", {}).get(PARENT) or ROOT


def lineage(name: str, parents: Mapping[str, str]) -> list[str]:
    """The quota and its ancestors, nearest first, as far as the root, a missing parent or a cycle."""
    names = {name: None}
    while (name := parents.get(name, ROOT)) != ROOT and name in parents and name not in names:
        names[name] = None
    return list(names)


def paths(cluster: Cluster, parents: Mapping[str, str]) -> dict[str, str]:
    """The path of each quota, were these its parent. It reads only their ancestors, with one query a level."""
    known = dict(parents)
    above = set(known.values())
    while wanted := above - known.keys() - {ROOT}:
        found = {name: quotas[0].parent for name, quotas in quotas_by_name(cluster, wanted).items()}
        known |= found
        above = set(found.values())
    return {name: quota_path(reversed(lineage(name, known))) for name in parents}
