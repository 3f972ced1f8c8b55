"""Checks at the start whether koordui can work on a cluster, and says what to do if it cannot."""

from contextlib import suppress
from typing import Any

from koordui.cluster.client import ApiClient, UnreadableObject, api_for, decode
from koordui.cluster.connection import ApiError
from koordui.cluster.discovery import locations_from
from koordui.cluster.models import Cluster
from koordui.cluster.watches import COMPONENTS, WATCHED_RESOURCES, WatchedResource
from koordui.core.installation import Components
from koordui.core.problems import Problem


def diagnose(resource: WatchedResource[Any], error: ApiError) -> Problem | None:
    """Explain a failure to read a resource. Returns None if koordui can work without that resource."""
    group = resource.kind.api_version.rpartition("/")[0]
    name = f"{resource.kind.plural}.{group}".rstrip(".")
    if error.status == 404:
        message = f"The cluster has no CRD {name}. Install Koordinator, or choose another context."
        return Problem("missing_crd", name, "", message) if resource.required else None
    if error.status == 403:
        where = f" named {resource.object_name}" if resource.object_name else ""
        where += f" in namespace {resource.namespace}" if resource.namespace else ""
        message = f"Missing permission: grant koordui's account get, list and watch on {name}{where}. ({error})"
        return None if resource.optional else Problem("missing_permission", name, "", message)
    return Problem("refused_credential" if error.status == 401 else "unreachable", "", "", str(error))


def _locate(api: ApiClient, cluster: Cluster) -> None:
    """Sets the cluster's locations from its Deployments as they are now, without saving them."""
    with suppress(ApiError, UnreadableObject):
        pages = api.pages(COMPONENTS.path)
        components = Components.among(decode(COMPONENTS.kind, item).record for page in pages for item in page.items)
        cluster.assign(locations=locations_from(components, cluster.scheduler_config.in_effect))


def check(cluster: Cluster) -> list[Problem]:
    """Try to list and watch every resource. It writes nothing."""
    api, problems = api_for(cluster), []
    _locate(api, cluster)
    for resource in (resource.at(cluster) for resource in WATCHED_RESOURCES.values()):
        try:
            api.read(resource.path, resource.query | {"limit": 1})
            # This watch matches no object. It only tests the permission.
            next(api.watch(resource.path, {"fieldSelector": "metadata.name=-"} | resource.query, ""))
        except ApiError as error:
            if problem := diagnose(resource, error):
                problems.append(problem)
            if error.transient:
                break
    return problems
