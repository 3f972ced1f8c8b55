"""What the mirror says about Koordinator itself: how it is set up, and whether koord-manager is there."""

import time
from collections.abc import Callable
from typing import Any

from django.db import transaction

from koordui.audit.actors import KOORDUI
from koordui.cluster import watches
from koordui.cluster.models import Cluster, WatchStatus
from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core import installation

MANAGER_EVIDENCE = (watches.COMPONENTS, watches.MANAGERS, watches.MANAGER_LEASES)

Reader = Callable[[watches.WatchedResource[Any]], dict[str, Any]]
"""Gives a resource's records by key, from the mirror or from the cluster itself."""


def detected_options(read: Reader) -> dict[str, object]:
    components = read(watches.COMPONENTS) | read(watches.MANAGERS)
    found = installation.component_options(
        c for c in components.values() if c.app in (installation.MANAGER, installation.SCHEDULER)
    )
    for config in read(watches.SCHEDULER).values():
        found |= installation.scheduler_arguments(config)
    for webhooks in read(watches.WEBHOOKS).values():
        found["NodeMutatingWebhook"] = installation.NODE_WEBHOOK in webhooks.names
    return found


def update_detected_options(cluster: Cluster) -> None:
    if (detected := detected_options(lambda resource: resource.records(cluster))) != cluster.detected:
        with transaction.atomic():
            cluster.update(detected=detected)
            enqueue(cluster, EVERYTHING)


def manager_evidence(read: Reader, now: float | None = None) -> str:
    """A sentence on what gives a koord-manager away; empty if nothing does."""
    for component in (read(watches.COMPONENTS) | read(watches.MANAGERS)).values():
        if component.app == installation.MANAGER or component.key.endswith(f"/{installation.MANAGER}"):
            return f"koord-manager is installed (Deployment {component.key})."
    for lease in read(watches.MANAGER_LEASES).values():
        if lease.expires > (now or time.time()):
            return f"koord-manager is running (it holds the Lease {lease.key})."
    return ""


def _find_manager(cluster: Cluster, now: float | None) -> tuple[Cluster.KoordManager, str]:
    if sign := manager_evidence(lambda resource: resource.records(cluster), now):
        return Cluster.KoordManager.PRESENT, sign
    statuses = WatchStatus.objects.filter(
        cluster=cluster, resource__in=[resource.name for resource in MANAGER_EVIDENCE]
    )
    if blind := statuses.exclude(state=WatchStatus.State.WATCHING).first():
        plural = watches.WATCHED_RESOURCES[blind.resource].kind.plural
        cause = (
            f"it may not list and watch {plural}"
            if blind.state == WatchStatus.State.FORBIDDEN
            else f"{plural} are not synced"
        )
        return Cluster.KoordManager.UNKNOWN, f"koordui cannot tell whether koord-manager runs, because {cause}."
    return Cluster.KoordManager.ABSENT, "There is no koord-manager Deployment or live Lease."


def check_for_manager(cluster: Cluster, now: float | None = None) -> None:
    """Two writers would fight over Nodes, so control mode ends when a koord-manager appears, and stays off."""
    manager, note = _find_manager(cluster, now)
    if (manager, note) != (cluster.manager, cluster.manager_note):
        cluster.update(manager=manager, manager_note=note)
    if manager == Cluster.KoordManager.PRESENT and cluster.mode == Cluster.Mode.CONTROL:
        with transaction.atomic():
            cluster.update(mode=Cluster.Mode.OBSERVE)
            enqueue(cluster, EVERYTHING)
            modes = {"before": {"mode": "control"}, "after": {"mode": "observe"}}
            KOORDUI.record("cluster.update", cluster=cluster.name, object=cluster.name, reason=note, **modes)
