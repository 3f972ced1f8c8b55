"""How a kind of object plugs into the write path."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.operations import Document, Operation, Review
from koordui.cluster.client import Api, Live
from koordui.cluster.models import Cluster
from koordui.cluster.sources import Source
from koordui.core.kinds import Writer
from koordui.core.problems import Problem

R = TypeVar("R", bound=Struct)


class Provenance(NamedTuple):
    writer: Writer
    gitops: str


class Handler(ABC, Generic[R]):
    kind: str
    """Such as ``quota``: the kind of its operations, and the first half of its audit actions."""
    source: Source[R]
    preview_template: str
    """Renders a review's ``preview``, given ``cluster`` too."""
    loan_harms: Collection[str] = ()
    """The codes of harms that belong to taking a loan back, which koordui may therefore accept by itself."""

    # Reading

    @abstractmethod
    def documents(self, record: R) -> Mapping[str, Document]:
        """The documents that one mirrored object holds, by name."""

    @abstractmethod
    def provenance(self, record: R) -> Provenance: ...

    @abstractmethod
    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, R]:
        """From the mirror, the object that holds (or would hold) each named document."""

    def targets(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, R]:
        """`records`, for operations, which can tell apart two objects that share a name."""
        return self.records(cluster, {operation.name for operation in operations})

    def damaged(self, record: R) -> bool:
        """Whether a write would repair the object even if it left the document as it is."""
        return False

    def stored(self, cluster: Cluster, names: Collection[str]) -> dict[str, Document]:
        records = self.records(cluster, names)
        return {name: self.documents(records[name]).get(name) if name in records else None for name in names}

    def comparable(self, document: dict[str, Any]) -> object:
        """The document without whatever spelling the cluster may change as it stores it."""
        return document

    def revision(self, document: Document) -> str:
        text = msgspec.json.encode(document and self.comparable(document), order="sorted")
        return hashlib.sha256(text).hexdigest()[:20]

    def same(self, left: Document, right: Document) -> bool:
        return left == right or self.revision(left) == self.revision(right)

    def merge(self, base: dict[str, Any], target: dict[str, Any], now: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """`now`, with each field that differs from `base` to `target` set as in `target`; and whether one had moved on.

        A missing field, None and an empty object are all the same.
        """
        merged, overwrites = dict(now), False
        for key in base | target:
            old, new, current = base.get(key), target.get(key), now.get(key)
            if old == new:
                continue
            if all(isinstance(value, dict | None) for value in (old, new, current)):
                new, clash = self.merge(old or {}, new or {}, current or {})
            else:
                clash = current not in (old, new)
            overwrites |= clash
            if new in (None, {}):
                merged.pop(key, None)
            else:
                merged[key] = new
        return merged, overwrites

    @abstractmethod
    def present(self, name: str, document: dict[str, Any]) -> Any:
        """A document as REST and the history show it."""

    @abstractmethod
    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        """What to commit to git for the cluster to have this document."""

    @abstractmethod
    def url(self, cluster: str, name: str) -> str:
        """The object's page."""

    def scopes(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, str]:
        """By name, the quota path within which a role suffices to read an operation. The default is the cluster."""
        return {}

    # Judging, from the mirror alone

    @abstractmethod
    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        """The operations of a change posted over REST. Raises Invalid."""

    @abstractmethod
    def authorise(self, access: Access, cluster: Cluster, operations: list[Operation], role: Role) -> list[Problem]:
        """Why the user may not preview or propose them (`role` is viewer), or may not make them (editor)."""

    @abstractmethod
    def review(self, access: Access | None, cluster: Cluster, operations: list[Operation]) -> Review:
        """Validate the final state and preview it. `access` is None when koordui acts by itself."""

    # Applying, in a worker

    @abstractmethod
    def fetch(self, api: Api, cluster: Cluster, operation: Operation) -> Live[R] | None:
        """The live object that holds the operation's document."""

    def plan(self, api: Api, cluster: Cluster, operations: list[Operation], mirror_current: bool) -> list[Operation]:
        """Check again and order the steps, each an operation on one document. Raises Invalid.

        The operations' own ``before`` has just been seen live. The mirror holds all of koordui's earlier writes only
        if `mirror_current`.
        """
        return operations

    @abstractmethod
    def send(self, api: Api, step: Operation, live: Live[R] | None) -> Live[R] | None:
        """Make one request, which must fail unless the owned fields are still those of `live`. Answers the result."""


HANDLERS: dict[str, Handler[Any]] = {}


def by_handler(operations: Iterable[Operation]) -> dict[Handler[Any], list[Operation]]:
    groups: dict[Handler[Any], list[Operation]] = {}
    for operation in operations:
        groups.setdefault(HANDLERS[operation.kind], []).append(operation)
    return groups


def presented(operation: Operation) -> dict[str, Any]:
    """``before`` and ``after`` as people and scripts read them."""
    handler = HANDLERS[operation.kind]
    documents = {"before": operation.before, "after": operation.after}
    return {key: None if doc is None else handler.present(operation.name, doc) for key, doc in documents.items()}


def pointer(*keys: str) -> str:
    """A JSON Pointer, for a JSON Patch."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
