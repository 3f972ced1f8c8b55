"""From the bytes of manifests to operations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.changes.handlers import HANDLERS
from koordui.changes.operations import Operation
from koordui.cluster.models import Cluster
from koordui.core.manifests import MAX_UPLOAD_BYTES, Manifest, read_manifests
from koordui.core.problems import Invalid, Problem
from koordui.core.wording import listed
from quotas.changes.exports import exported_revision, revision_of, starting_points
from quotas.changes.operations import KIND, operation, to_document
from quotas.engine.manifests import import_change
from quotas.engine.records import (
    ELASTIC_QUOTA,
    EXPORTED,
    Quota,
    Spec,
)
from quotas.engine.typos import unread_metadata
from quotas.scope import QuotaScope

_LEFT_ALONE = (
    "Some quotas were changed or deleted after this file was exported, and the file does not edit them, so they stay "
    f"as they are: {{}}. To go back to the file's version of one, remove its annotation {EXPORTED}."
)
_RECREATED = "Some quotas were deleted after this file was exported, and it creates them again: {}."


@dataclass
class ManifestImport:
    access: Access
    cluster: Cluster
    prune: bool
    """Delete the quotas that the manifests lack, among those that the user may see."""
    warnings: list[Problem] = field(default_factory=list)
    """What `operations` found in the manifests and left out."""

    def operations(self, sources: Mapping[str, bytes]) -> list[Operation]:
        """`sources` are keyed by what messages should call them. Raises Invalid."""
        manifests = [each for name, data in sources.items() for each in read_manifests(data, name, MAX_UPLOAD_BYTES)]
        own = [manifest for manifest in manifests if manifest.is_a(ELASTIC_QUOTA)]
        if not own:
            message = f"There is no {ELASTIC_QUOTA.name} of {ELASTIC_QUOTA.api_version} in {' or '.join(sources)}."
            raise Invalid([Problem("no_quotas", "", "", message)])
        quotas = QuotaScope(self.access, self.cluster).records()
        change = import_change(quotas, own, prune=self.prune)
        self.warnings = [*_skipped(manifests), *unread_metadata(own)]
        edits, outdated = self._exported(own, quotas)
        named = {operation.name for operation in (*edits, *outdated)}
        rest = {key: spec for key, spec in change.items() if key not in named}
        edits += _operations(quotas, rest)
        # A file in which nothing was edited is a backup, and importing it is meant to go back to it.
        if (
            outdated
            and not edits
            and all(exported_revision(self.cluster, manifest) == _revision(manifest) for manifest in own)
        ):
            self.warnings += _notice([op for op in outdated if not op.before], _RECREATED)
            return [replace(op, overwrites=bool(op.before)) for op in outdated]
        self.warnings += _notice(outdated, _LEFT_ALONE)
        return edits

    def _exported(self, manifests: list[Manifest], quotas: list[Quota]) -> tuple[list[Operation], list[Operation]]:
        """For manifests that this cluster exported: the edits made in the file, on top of the quotas as they are now,
        and apart from them what would put back each unedited quota that has changed since."""
        handler, edits, outdated = HANDLERS[KIND], [], []
        files = {
            manifest.name: (revision, manifest.read(ELASTIC_QUOTA).spec)
            for manifest in manifests
            if (revision := exported_revision(self.cluster, manifest))
        }
        stored = {quota.name: quota.spec for quota in quotas}
        # A name in two namespaces is judged like that of any other manifest.
        for quota in quotas:
            if quota.name in files and files[quota.name][1].namespace != quota.namespace:
                del files[quota.name]
        moved_on = {
            name: revision
            for name, (revision, _) in files.items()
            if name not in stored or revision_of(stored[name]) != revision
        }
        bases = starting_points(self.cluster, self.access.user, moved_on)
        for name, (revision, spec) in files.items():
            now, wanted = to_document(stored.get(name)), to_document(spec)
            whole = Operation(KIND, name, now, wanted, imported=(revision, wanted))
            base = bases.get(name, wanted if revision_of(spec) == revision else None) if name in moved_on else now
            if handler.same(now, wanted):
                continue
            if handler.same(base, wanted):
                outdated.append(whole)
            else:
                edit, conflicts = handler.rebase(replace(whole, before=base), now)
                edits.append(replace(edit, overwrites=bool(conflicts and now)))
        return edits, outdated


def _revision(manifest: Manifest) -> str:
    return revision_of(manifest.read(ELASTIC_QUOTA).spec)


def _notice(operations: list[Operation], sentence: str) -> list[Problem]:
    names = listed(operation.name for operation in operations)
    return [Problem("changed_since_export", "", "", sentence.format(names))] if names else []


def _operations(quotas: list[Quota], change: Mapping[str, Spec | None]) -> list[Operation]:
    stored = {f"{quota.namespace}/{quota.name}": quota for quota in quotas}
    deleted = [stored[key] for key, spec in change.items() if spec is None]
    leaving = {quota.name: quota for quota in deleted}
    homes = {quota.name: quota.namespace for quota in quotas}
    operations, problems = [], []
    for name, spec in change.items():
        if spec is None:
            continue
        before = stored.get(f"{spec.namespace}/{name}") or leaving.get(name)
        if before is None and name in homes:
            message = (
                f"A quota named {name} already exists in namespace {homes[name]}, and the manifest has it in "
                f"{spec.namespace}. Correct metadata.namespace, or prune to create it again there."
            )
            problems.append(Problem("duplicate_name", name, "namespace", message))
        operations.append(operation(name, before.spec if before else None, spec))
    if problems:
        raise Invalid(problems)
    replaced = {(op.before["namespace"], op.name) for op in operations if op.before}
    return operations + [operation(q.name, q.spec, None) for q in deleted if (q.namespace, q.name) not in replaced]


def _skipped(manifests: list[Manifest]) -> Iterator[Problem]:
    if others := {f"{each.kind} {each.name}"[:200] for each in manifests if not each.is_a(ELASTIC_QUOTA)}:
        message = (
            f"Only {ELASTIC_QUOTA.name} objects of {ELASTIC_QUOTA.api_version} are imported, not {listed(others)}."
        )
        yield Problem("skipped", "", "", message)
