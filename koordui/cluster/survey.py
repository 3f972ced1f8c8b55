"""What the mirror says about Koordinator itself: how it is set up, and whether koord-manager is there."""

import time

from django.db import transaction

from koordui.audit.actors import KOORDUI
from koordui.cluster import sources
from koordui.cluster.computations import EVERYTHING, mark
from koordui.cluster.models import Cluster, Feed
from koordui.core import detect

_LOOKOUTS = (sources.COMPONENTS, sources.MANAGERS, sources.MANAGER_LEASES)


def detect_setup(cluster: Cluster) -> None:
    components = sources.COMPONENTS.records(cluster) | sources.MANAGERS.records(cluster)
    options = detect.component_options(c for c in components.values() if c.app in (detect.MANAGER, detect.SCHEDULER))
    if config := sources.SCHEDULER.first(cluster):
        options |= detect.scheduler_arguments(config)
    if webhooks := sources.WEBHOOKS.first(cluster):
        options["NodeMutatingWebhook"] = detect.NODE_WEBHOOK in webhooks.names
    if options != cluster.detected:
        with transaction.atomic():
            cluster.update(detected=options)
            mark(cluster, EVERYTHING)


def _find_manager(cluster: Cluster) -> tuple[Cluster.Manager, str]:
    for component in (sources.COMPONENTS.records(cluster) | sources.MANAGERS.records(cluster)).values():
        if component.app == detect.MANAGER or component.key.endswith(f"/{detect.MANAGER}"):
            return Cluster.Manager.PRESENT, f"koord-manager is installed (Deployment {component.key})."
    for lease in sources.MANAGER_LEASES.records(cluster).values():
        if lease.expires > time.time():
            return Cluster.Manager.PRESENT, f"koord-manager is running (it holds the Lease {lease.key})."
    feeds = Feed.objects.filter(cluster=cluster, source__in=[source.name for source in _LOOKOUTS])
    if blind := feeds.exclude(state=Feed.State.WATCHING).first():
        plural = sources.SOURCES[blind.source].kind.plural
        cause = (
            f"it may not list and watch {plural}" if blind.state == Feed.State.FORBIDDEN else f"{plural} are not synced"
        )
        return Cluster.Manager.UNKNOWN, f"koordui cannot tell whether koord-manager runs, because {cause}."
    return Cluster.Manager.ABSENT, "There is no koord-manager Deployment or live Lease."


def guard(cluster: Cluster) -> None:
    """Two writers would fight over Nodes, so control mode ends when a koord-manager appears, and stays off."""
    manager, note = _find_manager(cluster)
    if (manager, note) != (cluster.manager, cluster.manager_note):
        cluster.update(manager=manager, manager_note=note)
    if manager == Cluster.Manager.PRESENT and cluster.mode == Cluster.Mode.CONTROL:
        with transaction.atomic():
            cluster.update(mode=Cluster.Mode.OBSERVE)
            mark(cluster, EVERYTHING)
            modes = {"before": {"mode": "control"}, "after": {"mode": "observe"}}
            KOORDUI.record("cluster.update", cluster=cluster.name, object=cluster.name, reason=note, **modes)
