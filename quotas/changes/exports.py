"""Exporting quotas. Each manifest notes its revision, so that a later import changes only what was edited in it."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from django.db.models import Q
from django.http import StreamingHttpResponse
from django.utils import timezone

from koordui.audit.history import History
from koordui.audit.models import AuditEntry
from koordui.changes.handlers import HANDLERS, differences_of
from koordui.changes.models import Change, LentObject
from koordui.changes.operations import Document
from koordui.cluster.models import Cluster
from koordui.core.manifests import Manifest
from koordui.db.bulk import batches
from koordui.web.downloads import csv_download
from koordui.web.templatetags.common_tags import utc_time
from quotas.changes.operations import KIND, to_document
from quotas.engine.manifests import export_manifests
from quotas.engine.records import EXPORTED, ON_LOAN, Spec
from quotas.engine.sheets import export_rows
from quotas.scope import QuotaScope


def revision_of(spec: Spec) -> str:
    return HANDLERS[KIND].revision(to_document(spec))


def _cluster_prefix(cluster: Cluster) -> str:
    return f"{cluster.uid[:8]}/"


def _export_note(cluster: Cluster, spec: Spec) -> str:
    return _cluster_prefix(cluster) + revision_of(spec)


def revision_in(cluster: Cluster, note: str) -> str:
    """The revision that an export noted. It is empty if the export is from another cluster."""
    return note.removeprefix(_cluster_prefix(cluster)) if note.startswith(_cluster_prefix(cluster)) else ""


def export_sheet(scope: QuotaScope) -> StreamingHttpResponse:
    """The quotas in the scope as CSV, one row each. Each revision ends with the time, in milliseconds."""
    time = int(timezone.now().timestamp() * 1000)
    header, rows = export_rows(
        scope.records(), scope.gpu_offer, lambda spec: f"{_export_note(scope.cluster, spec)}/{time}", scope.sees
    )
    return csv_download(f"{scope.cluster.name}-quotas.csv", header, rows)


def export_scope(scope: QuotaScope) -> list[dict[str, Any]]:
    """The manifests of the quotas in the scope, parents first."""
    quotas, loans = scope.records(), _loan_notes(scope.cluster)
    specs = {(quota.namespace, quota.name): quota.spec for quota in quotas}
    manifests = export_manifests(quotas)
    for metadata in (manifest["metadata"] for manifest in manifests):
        notes = {EXPORTED: _export_note(scope.cluster, specs[metadata["namespace"], metadata["name"]])}
        if metadata["name"] in loans:
            notes[ON_LOAN] = " ".join(loans[metadata["name"]])
        metadata["annotations"] = metadata.get("annotations", {}) | notes
    return manifests


def _loan_notes(cluster: Cluster) -> dict[str, list[str]]:
    lent = LentObject.objects.filter(change__cluster=cluster, kind=KIND).order_by("pk")
    sentences: dict[str, list[str]] = {}
    for name, undo, end in lent.values_list("name", "undo", "change__expires_at"):
        fields = ", ".join(field.field for field in differences_of(undo)) if undo.after else "the quota"
        sentences.setdefault(name, []).append(f"A loan of {fields} ends at {utc_time(end or 0)}.")
    return sentences


def exported_revision(cluster: Cluster, manifest: Manifest) -> str:
    """The revision at which this cluster exported the manifest. It is empty for any other, such as kubectl's output."""
    metadata = manifest.content()["metadata"]
    return revision_in(cluster, "" if "uid" in metadata else metadata.get("annotations", {}).get(EXPORTED, ""))


def changed_after(cluster: Cluster, names: Iterable[str], time: datetime) -> set[str]:
    """Those of the quotas that were created or edited after this time, with any tool."""
    # An entry has the time of the request, which is long before the write if it was proposed or scheduled.
    ended = Change.objects.filter(cluster=cluster, progressed__gt=time).values("pk")
    entries = AuditEntry.objects.filter(
        Q(time__gt=time) | Q(change__in=ended), cluster=cluster.name, outcome="applied", action__startswith=f"{KIND}."
    )
    return {
        name for batch in batches(names) for name in entries.filter(object__in=batch).values_list("object", flat=True)
    }


def _with_readable_history(scope: QuotaScope, revisions: Mapping[str, str]) -> dict[str, str]:
    """Otherwise a guessed revision would tell a user what a hidden quota contains."""
    names = {name for name in revisions if scope.sees(name)}
    for batch in batches(revisions.keys() - names):
        about = Q(cluster=scope.cluster.name, action__startswith=f"{KIND}.", object__in=batch)
        names.update(entry.object for entry in History(scope.access, {}, about))
    return {name: revisions[name] for name in names}


def starting_points(scope: QuotaScope, revisions: Mapping[str, str]) -> dict[str, Document]:
    """What each manifest said before its latest edits: when it was exported, or when this user last imported it."""
    cluster, user, revisions = scope.cluster, scope.access.user, _with_readable_history(scope, revisions)
    history = AuditEntry.objects.filter(cluster=cluster.name, outcome="applied", change__isnull=False)
    ids = {
        pk for names in batches(revisions) for pk in history.filter(object__in=names).values_list("change", flat=True)
    }
    found: dict[str, Document] = {}
    for batch in batches(sorted(filter(None, ids), reverse=True), 50):
        for author, operations in (
            Change.objects.filter(pk__in=batch).order_by("-pk").values_list("author", "operations")
        ):
            for op in operations:
                if op.kind != KIND or op.name in found or not (revision := revisions.get(op.name)):
                    continue
                if op.imported and op.imported[0] == revision and author == user.pk:
                    found[op.name] = op.imported[1]
                elif sides := [side for side in (op.before, op.after) if HANDLERS[KIND].revision(side) == revision]:
                    found[op.name] = sides[0]
        if len(found) == len(revisions):
            break
    return found
