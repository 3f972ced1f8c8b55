"""How a kind of object plugs into the write path."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.merge import Difference, differences
from koordui.changes.operations import Document, Locks, Operation, Review, conflict_problem
from koordui.cluster.client import ApiClient, LiveObject
from koordui.cluster.models import Cluster
from koordui.cluster.watches import WatchedResource
from koordui.core.digests import digest
from koordui.core.kinds import FieldManager
from koordui.core.problems import Problem

R = TypeVar("R", bound=Struct)


class Provenance(NamedTuple):
    writer: FieldManager
    gitops: str


class Handler(ABC, Generic[R]):
    kind: str
    """Such as ``quota``: the kind of its operations, and the first half of its audit actions."""
    source: WatchedResource[R]
    preview_template: str
    """Renders a review's ``preview``, given ``cluster`` too."""
    loan_harms: Collection[str] = ()
    """The codes of harms that belong to taking a loan back, which koordui may therefore accept by itself."""

    withheld: Mapping[str, str] = {}
    """By code, what to say in place of a problem that mentions a quota which the reader may not see."""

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

    def is_damaged(self, record: R) -> bool:
        """Whether a write would repair the object even if it left the document as it is."""
        return False

    def stored(self, cluster: Cluster, names: Collection[str]) -> dict[str, Document]:
        records = self.records(cluster, names)
        return {name: self.documents(records[name]).get(name) if name in records else None for name in names}

    def normalize(self, document: dict[str, Any]) -> object:
        """The document without whatever spelling the cluster may change as it stores it."""
        return document

    def revision(self, document: Document) -> str:
        return digest(document and self.normalize(document))

    def same(self, left: Document, right: Document) -> bool:
        return left == right or self.revision(left) == self.revision(right)

    def rebase(self, operation: Operation, now: Document) -> tuple[Operation, list[str]]:
        """The operation on top of `now`, changing only what its author changed, and the fields in conflict.

        Where both changed a field, the result has the author's version. An empty path stands for the whole object.
        """
        after, conflicts = operation.after, list[str]()
        if not self.same(now, operation.before):
            unedited = self.same(operation.before, after)
            after, conflicts = (now, []) if unedited or self.same(now, after) else self.merge(operation, now)
        return replace(operation, before=now, after=after), conflicts

    @abstractmethod
    def merge(self, operation: Operation, now: Document) -> tuple[Document, list[str]]:
        """For `rebase`, when all three documents differ."""

    def rebase_or_conflict(self, operation: Operation, now: Document) -> tuple[Operation, Problem | None]:
        """`rebase`, and why the operation must not be made now, if it must not."""
        rebased, conflicts = self.rebase(operation, now)
        if operation.exact and not self.same(now, operation.before):
            message = f"{operation.name} has changed since you read it. Read it again for its ETag."
            return rebased, Problem("stale", operation.name, "", message)
        return rebased, self.conflict(operation, now, conflicts) if conflicts else None

    def conflict(self, operation: Operation, now: Document, fields: list[str]) -> Problem:
        return conflict_problem(operation, fields)

    def restore_pinned(self, document: dict[str, Any], now: Document) -> dict[str, Any]:
        """What a pin of `document` makes of the object as it is now."""
        return document

    @abstractmethod
    def present(self, name: str, document: dict[str, Any]) -> Any:
        """A document as REST and the history show it."""

    @abstractmethod
    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        """What to commit to git for the cluster to have this document."""

    @abstractmethod
    def url(self, cluster: str, name: str) -> str:
        """The object's page."""

    def audit_scopes(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, str]:
        """By name, the quota path within which a role suffices to read an operation. The default is the cluster."""
        return {}

    def replaced_names(self, cluster: Cluster, change_id: int) -> Collection[str]:
        """The names in a stored change that now belong to another object."""
        return ()

    def upgrade_record(self, old: R, new: R) -> R:
        """`old`, filled in from `new` where the release that mirrored it kept less."""
        return old

    # Judging, from the mirror alone

    @abstractmethod
    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        """The operations of a change posted over REST. Raises Invalid."""

    @abstractmethod
    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        """Why the user may not preview or propose them (`role` is viewer), or may not make them (editor).

        The answer is for the cluster as it would be `after` some other operations.
        """

    def left_after_loan(self, document: dict[str, Any]) -> Document:
        """What is left of a new object when the loan that it was made from ends."""
        return None

    def visible_names(self, access: Access, cluster: Cluster, names: Collection[str]) -> Collection[str]:
        """Those of the objects that the user may see."""
        return names if access.has(Role.VIEWER, cluster) else ()

    def validate(self, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
        """What other objects have against the operations, without the cost of a preview."""
        return []

    def locks(self, operation: Operation) -> Locks:
        return {f"{self.kind}/{operation.name}": True}

    # Applying, in a worker

    @abstractmethod
    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[R] | None:
        """The live object that holds the operation's document."""

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        """Check again and order the steps, each an operation on one document. Raises Invalid.

        The operations' own ``before`` has just been seen live. The mirror holds all of koordui's earlier writes only
        if `mirror_current`.
        """
        return operations

    @abstractmethod
    def send(self, api: ApiClient, step: Operation, live: LiveObject[R] | None) -> LiveObject[R] | None:
        """Make one request, which must fail unless the owned fields are still those of `live`. Answers the result."""


class Reviewer:
    review: Callable[[Access | None, Cluster, list[Operation]], Review]
    """Validates and previews operations of all kinds together. The access is None when koordui acts by itself."""


HANDLERS: dict[str, Handler[Any]] = {}


def register(handler: Handler[Any]) -> None:
    """Plug a kind into the write path. Call it from the app's ``ready()``."""
    HANDLERS[handler.kind] = handler


REVIEWER = Reviewer()
"""The app that knows every kind sets it up."""


def group_by_handler(operations: Iterable[Operation]) -> dict[Handler[Any], list[Operation]]:
    groups: dict[Handler[Any], list[Operation]] = {}
    for operation in operations:
        groups.setdefault(HANDLERS[operation.kind], []).append(operation)
    return groups


def check_write(
    access: Access, cluster: Cluster, operations: Iterable[Operation], role: Role, after: Iterable[Operation] = ()
) -> list[Problem]:
    """`Handler.authorise`, for operations of any kinds."""
    earlier = group_by_handler(after)
    return [
        problem
        for handler, own in group_by_handler(operations).items()
        for problem in handler.check_write(access, cluster, own, role, earlier.get(handler, []))
    ]


def before_and_after(operation: Operation) -> dict[str, Any]:
    """``before`` and ``after`` as people and scripts read them."""
    handler = HANDLERS[operation.kind]
    documents = {"before": operation.before, "after": operation.after}
    return {key: None if doc is None else handler.present(operation.name, doc) for key, doc in documents.items()}


def json_pointer(*keys: str) -> str:
    """A JSON Pointer, for a JSON Patch."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def differences_of(operation: Operation) -> list[Difference]:
    return differences(**before_and_after(operation))


def edit_digest(operations: Iterable[Operation]) -> str:
    """Of what the operations change."""
    return digest([(operation.name, differences_of(operation)) for operation in operations])
