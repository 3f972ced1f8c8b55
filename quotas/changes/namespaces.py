"""Whether the namespaces that new quotas are to live in can take them."""

import time

from koordui.changes.operations import Operation
from koordui.cluster.client import ApiClient
from koordui.cluster.connection import ApiError
from koordui.cluster.models import Cluster, WatchStatus
from koordui.core.namespaces import NAMESPACE, Namespace
from koordui.core.problems import Invalid, Problem
from quotas.changes.operations import recreates
from quotas.watches import NAMESPACES

GRACE_SECONDS = 0.3
"""A script may create a namespace and its quota in one breath, before the watcher has stored the first."""


def _needed(operations: list[Operation]) -> dict[str, str]:
    """Each namespace, with one quota that is to be created in it."""
    return {op.after["namespace"]: op.name for op in operations if op.after and (not op.before or recreates(op))}


def _problem(code: str, quota: str, name: str, found: Namespace | None) -> Problem | None:
    if not found:
        message = f"Namespace {name} does not exist. Create it with kubectl, or put the quota in another."
        return Problem(code, quota, "namespace", message)
    message = f"Namespace {name} is being deleted. Put the quota in another."
    return Problem(code, quota, "namespace", message) if found.terminating else None


def errors(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    """From the mirror. It says nothing where koordui may not list namespaces."""
    needed = _needed(operations)
    feed = WatchStatus.objects.filter(cluster=cluster, resource=NAMESPACES.name, state=WatchStatus.State.WATCHING)
    if not (needed and cluster.mirror_fresh and feed.exists()):
        return []
    deadline = time.monotonic() + GRACE_SECONDS
    while len(found := NAMESPACES.records(cluster, needed)) < len(needed) and time.monotonic() < deadline:
        time.sleep(0.03)
    problems = (_problem("namespace_missing", quota, name, found.get(name)) for name, quota in needed.items())
    return list(filter(None, problems))


def require(api: ApiClient, operations: list[Operation]) -> None:
    """Asks the cluster itself, so that no step is taken towards a create that must fail. Raises Invalid."""
    for name, quota in sorted(_needed(operations).items()):
        try:
            live = api.get(NAMESPACE, "", name)
        except ApiError as error:
            # Without the permission to look, the create itself will tell.
            if error.status == 403:
                continue
            raise
        if problem := _problem("refused", quota, name, live.record if live else None):
            raise Invalid([problem])
