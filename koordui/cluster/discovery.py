"""Finds out how Koordinator is configured in a cluster, and whether koord-manager runs there."""

import time
from collections.abc import Mapping
from typing import Any

from django.db import transaction

from koordui.audit.actors import KOORDUI
from koordui.cluster import watches
from koordui.cluster.models import Cluster, WatchStatus
from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core import installation
from koordui.core.scheduler_profiles import SCHEDULER, scheduler_arguments

MANAGER_EVIDENCE = {watches.COMPONENTS.name, watches.MANAGERS.name, watches.MANAGER_LEASES.name}
"""The resources that can show a koord-manager."""

Records = Mapping[watches.WatchedResource[Any], dict[str, Any]]
"""The records of each resource, by key. The watcher reads them from the mirror, and `doctor` from the cluster."""


def detected_options(records: Records) -> dict[str, object]:
    deployments = (records[watches.COMPONENTS] | records[watches.MANAGERS]).values()
    options = installation.component_options(
        deployment for deployment in deployments if deployment.app in (installation.MANAGER, SCHEDULER)
    )
    for config in records[watches.SCHEDULER].values():
        options |= scheduler_arguments(config)
    for webhooks in records[watches.WEBHOOKS].values():
        options["NodeMutatingWebhook"] = installation.NODE_WEBHOOK in webhooks.names
    return options


def manager_evidence(records: Records, now: float | None = None) -> str:
    """A sentence that says how koordui knows of a koord-manager. It is empty if there is no sign of one."""
    for deployment in (records[watches.COMPONENTS] | records[watches.MANAGERS]).values():
        if deployment.app == installation.MANAGER or deployment.key.endswith(f"/{installation.MANAGER}"):
            return f"koord-manager is installed (Deployment {deployment.key})."
    for lease in records[watches.MANAGER_LEASES].values():
        if lease.expires > (now or time.time()):
            return f"koord-manager is running (it holds the Lease {lease.key})."
    return ""


def update_cluster(cluster: Cluster, now: float | None = None) -> None:
    """Store on the cluster what the mirror shows of Koordinator. `now` is by the API server's clock."""
    # The statuses are read first, so that the records of a resource that counts as watched are complete.
    statuses = WatchStatus.objects.filter(cluster=cluster, resource__in=MANAGER_EVIDENCE)
    unwatched = statuses.exclude(state=WatchStatus.State.WATCHING).first()
    records = {resource: resource.records(cluster) for resource in watches.KOORDINATOR_INSTALLATION}
    if (detected := detected_options(records)) != cluster.detected:
        with transaction.atomic():
            cluster.update(detected=detected)
            enqueue(cluster, EVERYTHING)
    manager, note = _find_manager(records, unwatched, now)
    if (manager, note) != (cluster.manager, cluster.manager_note):
        cluster.update(manager=manager, manager_note=note)
    # Two writers would fight over Nodes, so control mode ends when a koord-manager appears, and stays off.
    if manager == Cluster.KoordManager.PRESENT and cluster.mode == Cluster.Mode.CONTROL:
        with transaction.atomic():
            cluster.update_and_record(KOORDUI, "cluster.update", note, mode=Cluster.Mode.OBSERVE.value)
            enqueue(cluster, EVERYTHING)


def _find_manager(
    records: Records, unwatched: WatchStatus | None, now: float | None
) -> tuple[Cluster.KoordManager, str]:
    if evidence := manager_evidence(records, now):
        return Cluster.KoordManager.PRESENT, evidence
    if unwatched:
        plural = watches.WATCHED_RESOURCES[unwatched.resource].kind.plural
        forbidden = unwatched.state == WatchStatus.State.FORBIDDEN
        cause = f"it may not list and watch {plural}" if forbidden else f"it has not read all {plural} yet"
        return Cluster.KoordManager.UNKNOWN, f"koordui cannot tell whether koord-manager runs, because {cause}."
    return Cluster.KoordManager.ABSENT, "There is no koord-manager Deployment or live Lease."
