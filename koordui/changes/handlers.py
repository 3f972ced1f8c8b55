"""A handler teaches the write path one kind of object: how to compare, merge, authorise and write it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.merge import Difference, differences
from koordui.changes.operations import Document, Locks, Operation, conflict_problem, merge_locks
from koordui.cluster.client import ApiClient, LiveObject
from koordui.cluster.models import Cluster
from koordui.cluster.watches import WatchedResource
from koordui.core.digests import digest
from koordui.core.grouping import grouped
from koordui.core.kinds import FieldManager
from koordui.core.problems import Problem

R = TypeVar("R", bound=Struct)


class Provenance(NamedTuple):
    writer: FieldManager
    """The tool that last wrote the object."""
    gitops: str
    """The GitOps tool that manages the object, if there is one."""
    helm: str = ""
    """The Helm release that it belongs to, unless a GitOps tool manages it."""


class Handler(ABC, Generic[R]):
    kind: str
    """Such as ``quota``. It is the kind of the operations, and the first half of their audit actions."""
    source: WatchedResource[R]
    preview_template: str
    """Shows the effect of a change on this kind. It gets ``preview`` and ``cluster``."""
    operations_template = ""
    """Shows the operations of a change, instead of the fields that they edit. It gets ``operations``."""
    editable = True
    """If false, an operation cannot be undone or repeated, and only the kind's own page and endpoint can make one.

    So the kind has no loans and no pins, its changes are neither reverted nor resumed, and ``changes/`` refuses it.
    """
    loan_harms: Collection[str] = ()
    """The codes of the harms that are normal when a loan ends. koordui confirms these by itself."""
    ending_template = ""
    """Shows what `ending` returns. It gets ``ending`` and ``cluster``."""
    fixed_in_schedules: Collection[str] = ()
    """The fields that a weekly schedule may not edit. If there are any, it cannot create or delete the object."""
    max_batch = 1
    """How many steps may be recorded and read together. Above 1, `send` can get an object that was read a while ago."""
    withheld: Mapping[str, str] = {}
    """By code, the sentence that replaces a problem which mentions a quota that the reader may not see."""

    # Reading objects from the mirror

    @abstractmethod
    def documents(self, record: R) -> Mapping[str, Document]:
        """The documents that one mirrored object holds, by name."""

    def provenance(self, record: R) -> Provenance:
        """Only an `editable` kind needs this, `merge`, `manifest` and `parse`."""
        raise NotImplementedError

    @abstractmethod
    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, R]:
        """The mirrored object that holds, or would hold, each of the named documents."""

    def targets(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, R]:
        """Like `records`, but an operation can say which of two objects with the same name it means."""
        return self.records(cluster, {operation.name for operation in operations})

    def stored(self, cluster: Cluster, names: Collection[str]) -> dict[str, Document]:
        records = self.records(cluster, names)
        return {name: self.documents(records[name]).get(name) if name in records else None for name in names}

    def is_damaged(self, record: R) -> bool:
        """Whether a write would repair the object, even one that leaves its document unchanged."""
        return False

    def upgrade_record(self, old: R, new: R) -> R:
        """An earlier release may have mirrored fewer fields. This copies the missing ones from `new` into `old`."""
        return old

    # Comparing and merging documents

    def normalize(self, document: dict[str, Any]) -> object:
        """A value that is equal for two documents with the same meaning, such as ``1000m`` and ``1``."""
        return document

    def revision(self, document: Document) -> str:
        return digest(document and self.normalize(document))

    def same(self, left: Document, right: Document) -> bool:
        if left is None or right is None:
            return left is right
        return left == right or self.revision(left) == self.revision(right)

    def rebase(self, operation: Operation, now: Document) -> tuple[Operation, list[str]]:
        """Makes the author's edits on top of `now`. Returns that operation, and the fields that both sides changed.

        In those fields the author's value wins. An empty field name means the whole object.
        """
        after, conflicts = operation.after, list[str]()
        if not self.same(now, operation.before):
            unedited = self.same(operation.before, after)
            after, conflicts = (now, []) if unedited or self.same(now, after) else self.merge(operation, now)
        return replace(operation, before=now, after=after), conflicts

    def merge(self, operation: Operation, now: Document) -> tuple[Document, list[str]]:
        """`rebase` calls this when all three documents differ."""
        raise NotImplementedError

    def rebase_or_conflict(self, operation: Operation, now: Document) -> tuple[Operation, Problem | None]:
        """Like `rebase`, but returns a conflict as the error that refuses the operation."""
        rebased, conflicts = self.rebase(operation, now)
        if operation.exact and not self.same(now, operation.before):
            message = f"{operation.name} has changed since you read it. Read it again to get its current ETag."
            return rebased, Problem("stale", operation.name, "", message)
        return rebased, self.conflict(operation, now, conflicts) if conflicts else None

    def conflict(self, operation: Operation, now: Document, fields: list[str]) -> Problem:
        return conflict_problem(operation, fields)

    def restore_pinned(self, document: dict[str, Any], now: Document) -> dict[str, Any]:
        """The document to write, so that the object matches the pinned `document` again."""
        return document

    def pinned_against_helm(self, name: str) -> bool:
        """Whether koordui restores what it wrote here after Helm resets it. The documents must have `FROM_HELM`."""
        return False

    def left_after_loan(self, document: dict[str, Any]) -> Document:
        """What remains of an object that was created from borrowed resources, once that loan has ended."""
        return None

    def amounts(self, name: str, document: dict[str, Any]) -> Mapping[str, int]:
        """The fields that a schedule raises or lowers by a difference, by their path, such as ``max.cpu``."""
        return {}

    def with_amounts(self, name: str, document: dict[str, Any], amounts: Mapping[str, int]) -> Document:
        return document

    def amount_groups(self, differences: Mapping[str, int]) -> Iterable[tuple[str, int, list[str]]]:
        """The amounts that only make sense together. Each group has a name, one difference, and its fields."""
        return ()

    # Showing documents

    @abstractmethod
    def present(self, name: str, document: dict[str, Any]) -> Any:
        """A document as REST and the history show it."""

    def manifest(self, cluster: Cluster, name: str, document: dict[str, Any]) -> dict[str, Any]:
        """The manifest to commit to git, so that the cluster gets this document."""
        raise NotImplementedError

    @abstractmethod
    def url(self, cluster: str, name: str) -> str:
        """The object's page."""

    def retry_url(self, cluster: str, operation: Operation) -> str:
        """For a kind that is not `editable`, the page on which such a change is made afresh."""
        return ""

    def audit_scopes(self, cluster: Cluster, operations: list[Operation]) -> Mapping[str, str]:
        """By name, the quota path on which a role is needed to read an operation. The default is the whole cluster."""
        return {}

    def replaced_names(self, cluster: Cluster, change_id: int) -> Collection[str]:
        """The names in a stored change that now belong to a different object."""
        return ()

    # Checking a change. None of these calls the cluster.

    def parse(self, access: Access, cluster: Cluster, requests: list[dict[str, Any]]) -> list[Operation]:
        """The operations of a change that was posted to ``changes/``. Raises Invalid."""
        raise NotImplementedError

    @abstractmethod
    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        """Why the user lacks `role` for the operations. Previewing or proposing needs viewer, and saving needs editor.

        If `after` is given, the check is for the cluster as it would be after those operations.
        """

    def visible_names(self, access: Access, cluster: Cluster, names: Collection[str]) -> Collection[str]:
        return names if access.has(Role.VIEWER, cluster) else ()

    def validate(self, cluster: Cluster, operations: list[Operation]) -> list[Problem]:
        """The rules that the operations would break among other objects. This is cheaper than a preview."""
        return []

    def warnings(self, cluster: Cluster, operations: list[Operation]) -> Iterable[Problem]:
        """What the author should know about other tools that write the same objects."""
        return ()

    def joint_check(
        self, cluster: Cluster, bases: Mapping[str, Document]
    ) -> Callable[[Mapping[str, Document]], Iterable[Problem]]:
        """Returns a quick check of the limits that documents exceed together. `bases` replace the stored ones."""
        return lambda documents: ()

    def ending(self, cluster: Cluster, effect: Any) -> Any:
        """What would follow from undoing a change that has this effect."""
        return None

    def locks(self, operation: Operation) -> Locks:
        return {f"{self.kind}/{operation.name}": True}

    # Applying a change. Only a worker calls these.

    @abstractmethod
    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[R] | None:
        """Reads the object that holds the operation's document from the API server."""

    def fetch_all(self, api: ApiClient, cluster: Cluster, operations: list[Operation]) -> list[LiveObject[R] | None]:
        return [self.fetch(api, cluster, operation) for operation in operations]

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        """Validates the operations again, and returns the steps to send, in order. Raises Invalid.

        Each operation's ``before`` has just been read from the API server. If `mirror_current` is false, the mirror
        may lack some of koordui's own earlier writes.
        """
        return operations

    def group_sizes(self, cluster: Cluster, steps: list[Operation]) -> Iterable[int]:
        """Splits the steps into consecutive groups, whose members the cluster accepts in any order.

        The members are sent on several threads, so `send` must not use the database if a group can have several.
        """
        return [1] * len(steps)

    def check_remaining(self, api: ApiClient, cluster: Cluster, steps: list[Operation]) -> None:
        """Called with all the steps, before a worker sends more of those that it did not plan. Raises Invalid."""

    @abstractmethod
    def send(
        self, api: ApiClient, cluster: Cluster, step: Operation, live: LiveObject[R] | None
    ) -> LiveObject[R] | None:
        """Sends one request and returns the stored object. It must fail if the document has changed since `live`."""

    def record_step(self, cluster: Cluster, change_id: int, step: Operation, live: LiveObject[R] | None) -> None:
        """Called in the transaction that marks a sent step as done. After a crash, `live` may show its effect."""

    def mirrored_steps(self, cluster: Cluster, steps: Iterable[Operation]) -> Collection[str]:
        """The names of the steps whose effect the mirror has, for a kind whose observer does not report that."""
        return ()

    @property
    def topic(self) -> str:
        """The topic of the work queue in which a write to this kind shows."""
        return self.source.name


HANDLERS: dict[str, Handler[Any]] = {}


def register(handler: Handler[Any]) -> None:
    """Call this from the app's ``ready()``."""
    HANDLERS[handler.kind] = handler


def editable_handlers() -> dict[str, Handler[Any]]:
    return {kind: handler for kind, handler in HANDLERS.items() if handler.editable}


def is_reversible(operations: Iterable[Operation]) -> bool:
    return all(HANDLERS[operation.kind].editable for operation in operations)


def group_by_handler(operations: Iterable[Operation]) -> dict[Handler[Any], list[Operation]]:
    return grouped((HANDLERS[operation.kind], operation) for operation in operations)


def check_write(
    access: Access, cluster: Cluster, operations: Iterable[Operation], role: Role, after: Iterable[Operation] = ()
) -> list[Problem]:
    """`Handler.check_write`, for operations of several kinds."""
    earlier = group_by_handler(after)
    return [
        problem
        for handler, group in group_by_handler(operations).items()
        for problem in handler.check_write(access, cluster, group, role, earlier.get(handler, []))
    ]


def before_and_after(operation: Operation) -> dict[str, Any]:
    """The operation's two documents, as REST and the history show them."""
    handler = HANDLERS[operation.kind]
    documents = {"before": operation.before, "after": operation.after}
    return {key: None if doc is None else handler.present(operation.name, doc) for key, doc in documents.items()}


def differences_of(operation: Operation) -> list[Difference]:
    return differences(**before_and_after(operation))


def edit_digest(operations: Iterable[Operation]) -> str:
    """A hash of the fields that the operations change, and of their values."""
    return digest([(operation.name, differences_of(operation)) for operation in operations])


def locks_of(operations: Iterable[Operation]) -> Locks:
    return merge_locks(HANDLERS[operation.kind].locks(operation) for operation in operations)
