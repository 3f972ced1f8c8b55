"""Checking that the namespace of each new quota exists and is not being deleted."""

import time

from koordui.changes.concurrency import concurrently
from koordui.changes.operations import Operation
from koordui.cluster.client import ApiClient
from koordui.cluster.connection import ApiError
from koordui.cluster.models import Cluster, WatchStatus
from koordui.core.namespaces import NAMESPACE, Namespace
from koordui.core.problems import Invalid, Problem
from quotas.changes.operations import recreates
from quotas.watches import NAMESPACES

GRACE_SECONDS = 0.3
"""A script may create a quota right after its namespace, before the watcher has seen that namespace."""


def _needed(operations: list[Operation]) -> dict[str, str]:
    """Each namespace, with one quota that is to be created in it."""
    return {op.after["namespace"]: op.name for op in operations if op.after and (not op.before or recreates(op))}


def _problem(code: str, quota: str, name: str, found: Namespace | None) -> Problem | None:
    if not found:
        message = f"Namespace {name} does not exist. Create it with kubectl, or put the quota in another."
        return Problem(code, quota, "namespace", message)
    message = f"Namespace {name} is being deleted. Put the quota in another."
    return Problem(code, quota, "namespace", message) if found.terminating else None


def check_in_mirror(cluster: Cluster, operations: list[Operation]) -> list[Problem]:
    """For a preview. It finds nothing if koordui has no permission to list namespaces."""
    needed = _needed(operations)
    watch = WatchStatus.objects.filter(cluster=cluster, resource=NAMESPACES.name, state=WatchStatus.State.WATCHING)
    if not (needed and cluster.mirror_fresh and watch.exists()):
        return []
    deadline = time.monotonic() + GRACE_SECONDS
    while len(found := NAMESPACES.records(cluster, needed)) < len(needed) and time.monotonic() < deadline:
        time.sleep(0.03)
    problems = (_problem("namespace_missing", quota, name, found.get(name)) for name, quota in needed.items())
    return list(filter(None, problems))


def require_in_cluster(api: ApiClient, operations: list[Operation]) -> None:
    """For the worker, so that it sends no step of a change that is sure to fail. Raises Invalid."""

    def check(needed: tuple[str, str]) -> None:
        name, quota = needed
        try:
            live = api.get(NAMESPACE, "", name)
        except ApiError as error:
            # If koordui may not read namespaces, the API server's response to the create will report the problem.
            if error.status == 403:
                return
            raise
        if problem := _problem("refused", quota, name, live.record if live else None):
            raise Invalid([problem])

    concurrently(check, sorted(_needed(operations).items()))
