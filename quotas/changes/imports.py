"""Turning ElasticQuota manifests into the operations of one change."""

from collections.abc import Mapping

from msgspec.structs import replace

from koordui.changes.handlers import HANDLERS
from koordui.changes.operations import Operation
from koordui.core.manifests import MAX_UPLOAD_BYTES, Manifest, read_manifests
from koordui.core.problems import Invalid, Problem
from koordui.core.wording import listed
from quotas.changes.exports import exported_revision, revision_of, starting_points
from quotas.changes.operations import KIND, quota_operation, to_document
from quotas.changes.sheets import import_sheet
from quotas.engine.manifests import import_change
from quotas.engine.records import ELASTIC_QUOTA, EXPORTED, Quota, Spec
from quotas.engine.sheets import is_sheet
from quotas.engine.typos import unread_metadata
from quotas.scope import QuotaScope

_LEFT_ALONE = (
    "Some quotas were changed or deleted after this file was exported, and the file does not edit them, so they stay "
    f"as they are: {{}}. To go back to the file's version of one, remove its annotation {EXPORTED}."
)
_RECREATED = "Some quotas were deleted after this file was exported, and it creates them again: {}."


def import_files(scope: QuotaScope, files: Mapping[str, bytes], prune: bool) -> tuple[list[Operation], list[Problem]]:
    """Like `import_manifests`, for files that hold either manifests or one sheet."""
    if not any(is_sheet(name, data) for name, data in files.items()):
        return import_manifests(scope, files, prune)
    if len(files) > 1:
        message = f"A sheet is imported by itself, so use either {' or '.join(files)}."
        raise Invalid([Problem("several_inputs", "", "", message)])
    ((name, data),) = files.items()
    return import_sheet(scope, name, data, prune)


def import_manifests(
    scope: QuotaScope, files: Mapping[str, bytes], prune: bool
) -> tuple[list[Operation], list[Problem]]:
    """Returns the operations, and warnings about what was left out. Raises Invalid.

    The keys of `files` are the names to use in messages. With `prune`, the quotas in the scope that the files lack are
    deleted.
    """
    everything = [item for name, data in files.items() for item in read_manifests(data, name, MAX_UPLOAD_BYTES)]
    manifests = [manifest for manifest in everything if manifest.is_a(ELASTIC_QUOTA)]
    if not manifests:
        message = f"There is no {ELASTIC_QUOTA.name} of {ELASTIC_QUOTA.api_version} in {' or '.join(files)}."
        raise Invalid([Problem("no_quotas", "", "", message)])
    quotas = scope.records()
    changes = import_change(quotas, manifests, scope.cluster.config.manager, prune=prune)
    warnings = [*_skipped_kinds(everything), *unread_metadata(manifests)]

    edits, outdated = _compare_with_export(scope, manifests, quotas)
    handled = {operation.name for operation in (*edits, *outdated)}
    edits += _operations(quotas, {key: spec for key, spec in changes.items() if key not in handled})
    # An export in which nothing was edited is a backup, and whoever imports it wants to go back to it.
    if outdated and not edits and all(_is_unedited_export(scope, manifest) for manifest in manifests):
        warnings += _warn_about([operation for operation in outdated if not operation.before], _RECREATED)
        return [replace(operation, overwrites=bool(operation.before)) for operation in outdated], warnings
    return edits, warnings + _warn_about(outdated, _LEFT_ALONE)


def _compare_with_export(
    scope: QuotaScope, manifests: list[Manifest], quotas: list[Quota]
) -> tuple[list[Operation], list[Operation]]:
    """Looks only at manifests that were exported from this cluster, and returns two lists.

    The first has the edits made in the file, on top of the quotas as they are now. The second would restore the quotas
    that were not edited in the file, but have changed in the cluster since the export.
    """
    handler, edits, outdated = HANDLERS[KIND], [], []
    exported = {
        manifest.name: (revision, manifest.read(ELASTIC_QUOTA).spec)
        for manifest in manifests
        if (revision := exported_revision(scope.cluster, manifest))
    }
    stored = {quota.name: quota.spec for quota in quotas}
    # A name that is also used in another namespace is treated like any other manifest.
    for quota in quotas:
        if quota.name in exported and exported[quota.name][1].namespace != quota.namespace:
            del exported[quota.name]
    changed_since = {
        name: revision
        for name, (revision, _) in exported.items()
        if name not in stored or revision_of(stored[name]) != revision
    }
    bases = starting_points(scope, changed_since)
    for name, (revision, spec) in exported.items():
        now, wanted = to_document(stored.get(name)), to_document(spec)
        overwrite = Operation(KIND, name, now, wanted, imported=(revision, wanted))
        base = bases.get(name, wanted if revision_of(spec) == revision else None) if name in changed_since else now
        if handler.same(now, wanted):
            continue
        if handler.same(base, wanted):
            outdated.append(overwrite)
        else:
            edit, conflicts = handler.rebase(replace(overwrite, before=base), now)
            edits.append(replace(edit, overwrites=bool(conflicts and now)))
    return edits, outdated


def _is_unedited_export(scope: QuotaScope, manifest: Manifest) -> bool:
    return exported_revision(scope.cluster, manifest) == revision_of(manifest.read(ELASTIC_QUOTA).spec)


def _operations(quotas: list[Quota], changes: Mapping[str, Spec | None]) -> list[Operation]:
    stored = {f"{quota.namespace}/{quota.name}": quota for quota in quotas}
    deleted = [stored[key] for key, spec in changes.items() if spec is None]
    deleted_by_name = {quota.name: quota for quota in deleted}
    namespace_of = {quota.name: quota.namespace for quota in quotas}
    operations, problems = [], []
    for name, spec in changes.items():
        if spec is None:
            continue
        before = stored.get(f"{spec.namespace}/{name}") or deleted_by_name.get(name)
        if before is None and name in namespace_of:
            message = (
                f"A quota named {name} already exists in namespace {namespace_of[name]}, and the manifest has it in "
                f"{spec.namespace}. Correct metadata.namespace, or prune to delete it and create it there."
            )
            problems.append(Problem("duplicate_name", name, "namespace", message))
        operations.append(quota_operation(name, before.spec if before else None, spec))
    if problems:
        raise Invalid(problems)
    replaced = {(op.before["namespace"], op.name) for op in operations if op.before}
    return operations + [
        quota_operation(quota.name, quota.spec, None)
        for quota in deleted
        if (quota.namespace, quota.name) not in replaced
    ]


def _warn_about(operations: list[Operation], sentence: str) -> list[Problem]:
    names = listed(operation.name for operation in operations)
    return [Problem("changed_since_export", "", "", sentence.format(names))] if names else []


def _skipped_kinds(manifests: list[Manifest]) -> list[Problem]:
    others = {f"{manifest.kind} {manifest.name}"[:200] for manifest in manifests if not manifest.is_a(ELASTIC_QUOTA)}
    message = f"Only {ELASTIC_QUOTA.name} objects of {ELASTIC_QUOTA.api_version} are imported, not {listed(others)}."
    return [Problem("skipped", "", "", message)] if others else []
