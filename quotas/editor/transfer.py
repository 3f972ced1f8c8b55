"""The pages that import and export manifests."""

from base64 import b64decode, b64encode

from django.core.exceptions import BadRequest
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import reverse

from koordui.accounts.scope import ClusterRequest, cluster_page
from koordui.changes.editing import Attempt
from koordui.core.manifests import MAX_UPLOAD_BYTES
from koordui.web.downloads import download
from quotas.editor.sitting import Seen, respond
from quotas.engine.export import export_yaml
from quotas.handler.drafts import visible_quotas
from quotas.handler.imports import Import


def _file(request: ClusterRequest) -> tuple[str, bytes] | None:
    """A browser forgets the chosen file when the page comes back, so the form then carries it itself."""
    if upload := request.FILES.get("file"):
        return str(upload.name), upload.read(MAX_UPLOAD_BYTES + 1)
    try:
        kept = b64decode(request.POST.get("kept", ""))
    except ValueError as error:
        raise BadRequest from error
    return (request.POST.get("kept_name", "the file"), kept) if kept else None


@cluster_page()
def import_page(request: ClusterRequest) -> HttpResponse:
    text, file = request.POST.get("text", ""), _file(request)
    sources = dict([file] if file else []) | ({"the pasted text": text.encode()} if text.strip() else {})
    job = Import(request.access, request.cluster, "prune" in request.POST)
    seen = Seen(request, lambda: job.operations(sources) if sources else [])
    attempt = Attempt.of(request, seen.operations)
    if attempt.assessment:
        attempt.assessment.verdict.warnings += job.warnings
    tree = reverse("quota-tree", args=[request.cluster.name])
    context = {"seen": seen, "cancel": tree, "limit": MAX_UPLOAD_BYTES // 2**20, "given": bool(sources)}
    if file and len(file[1]) <= MAX_UPLOAD_BYTES:
        context["kept"] = {"name": file[0], "data": b64encode(file[1]).decode()}
    return respond(attempt, "quotas/editor/import.html", lambda: tree, context, unseen=seen.unseen)


@cluster_page()
def export(request: ClusterRequest) -> StreamingHttpResponse:
    manifests = export_yaml(visible_quotas(request.access, request.cluster))
    return download(f"{request.cluster.name}-quotas.yaml", "application/yaml; charset=utf-8", [manifests])
