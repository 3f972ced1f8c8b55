"""Whether koordui can work on a cluster and, if not, what to do about it."""

from typing import Any

from koordui.cluster.client import ApiError, api_for
from koordui.cluster.models import Cluster
from koordui.cluster.sources import SOURCES, Source
from koordui.core.problems import Problem


def diagnose(source: Source[Any], error: ApiError) -> Problem | None:
    """What a failure to read a source means. None if koordui can do without it."""
    group = source.kind.api_version.rpartition("/")[0]
    resource = f"{source.kind.plural}.{group}".rstrip(".")
    if error.status == 404:
        message = f"The cluster has no CRD {resource}. Install Koordinator, or choose another context."
        return Problem("missing_crd", resource, "", message) if source.required else None
    if error.status == 403:
        where = f" in namespace {source.namespace}" if source.namespace else ""
        message = f"Missing permission: grant koordui's account get, list and watch on {resource}{where}. ({error})"
        return None if source.optional else Problem("missing_permission", resource, "", message)
    return Problem("refused_credential" if error.status == 401 else "unreachable", "", "", str(error))


def check(cluster: Cluster) -> list[Problem]:
    """Reads only."""
    api, problems = api_for(cluster), []
    for source in SOURCES.values():
        try:
            api.read(source.path, source.query | {"limit": 1})
            # A watch that would replay nothing: only its permission is of interest.
            next(api.watch(source.path, {"fieldSelector": "metadata.name=-"} | source.query, ""))
        except ApiError as error:
            if problem := diagnose(source, error):
                problems.append(problem)
            if error.transient:
                break
    return problems
