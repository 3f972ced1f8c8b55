"""What the mirror says about Koordinator itself: how it is set up, and whether koord-manager is there."""

import time
from collections.abc import Callable
from typing import Any

from django.db import transaction

from koordui.audit.actors import KOORDUI
from koordui.cluster import sources
from koordui.cluster.computations import EVERYTHING, mark
from koordui.cluster.models import Cluster, Feed
from koordui.core import installation

LOOKOUTS = (sources.COMPONENTS, sources.MANAGERS, sources.MANAGER_LEASES)

Reader = Callable[[sources.Source[Any]], dict[str, Any]]
"""Gives a source's records by key, from the mirror or from the cluster itself."""


def options(read: Reader) -> dict[str, object]:
    components = read(sources.COMPONENTS) | read(sources.MANAGERS)
    found = installation.component_options(
        c for c in components.values() if c.app in (installation.MANAGER, installation.SCHEDULER)
    )
    for config in read(sources.SCHEDULER).values():
        found |= installation.scheduler_arguments(config)
    for webhooks in read(sources.WEBHOOKS).values():
        found["NodeMutatingWebhook"] = installation.NODE_WEBHOOK in webhooks.names
    return found


def detect_setup(cluster: Cluster) -> None:
    if (detected := options(lambda source: source.records(cluster))) != cluster.detected:
        with transaction.atomic():
            cluster.update(detected=detected)
            mark(cluster, EVERYTHING)


def sign_of_manager(read: Reader, now: float | None = None) -> str:
    """A sentence on what gives a koord-manager away; empty if nothing does."""
    for component in (read(sources.COMPONENTS) | read(sources.MANAGERS)).values():
        if component.app == installation.MANAGER or component.key.endswith(f"/{installation.MANAGER}"):
            return f"koord-manager is installed (Deployment {component.key})."
    for lease in read(sources.MANAGER_LEASES).values():
        if lease.expires > (now or time.time()):
            return f"koord-manager is running (it holds the Lease {lease.key})."
    return ""


def _find_manager(cluster: Cluster, now: float | None) -> tuple[Cluster.Manager, str]:
    if sign := sign_of_manager(lambda source: source.records(cluster), now):
        return Cluster.Manager.PRESENT, sign
    feeds = Feed.objects.filter(cluster=cluster, source__in=[source.name for source in LOOKOUTS])
    if blind := feeds.exclude(state=Feed.State.WATCHING).first():
        plural = sources.SOURCES[blind.source].kind.plural
        cause = (
            f"it may not list and watch {plural}" if blind.state == Feed.State.FORBIDDEN else f"{plural} are not synced"
        )
        return Cluster.Manager.UNKNOWN, f"koordui cannot tell whether koord-manager runs, because {cause}."
    return Cluster.Manager.ABSENT, "There is no koord-manager Deployment or live Lease."


def guard(cluster: Cluster, now: float | None = None) -> None:
    """Two writers would fight over Nodes, so control mode ends when a koord-manager appears, and stays off."""
    manager, note = _find_manager(cluster, now)
    if (manager, note) != (cluster.manager, cluster.manager_note):
        cluster.update(manager=manager, manager_note=note)
    if manager == Cluster.Manager.PRESENT and cluster.mode == Cluster.Mode.CONTROL:
        with transaction.atomic():
            cluster.update(mode=Cluster.Mode.OBSERVE)
            mark(cluster, EVERYTHING)
            modes = {"before": {"mode": "control"}, "after": {"mode": "observe"}}
            KOORDUI.record("cluster.update", cluster=cluster.name, object=cluster.name, reason=note, **modes)
