"""Finds out how Koordinator is configured in a cluster, and whether koord-manager runs there."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from koordui.audit.actors import KOORDUI
from koordui.cluster import watches
from koordui.cluster.models import Cluster, WatchStatus
from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core.installation import Components, Locations, webhook_options
from koordui.core.problems import Problem
from koordui.core.scheduler_profiles import lease_name, scheduler_arguments
from koordui.core.scheduler_restarts import SchedulerConfigHistory

State = WatchStatus.State

MANAGER_EVIDENCE = {watches.COMPONENTS.name, watches.MANAGER_LEASES.name}
"""The resources that can show a koord-manager."""
SOURCES = (*watches.KOORDINATOR_INSTALLATION, watches.SLO)

Records = Mapping[watches.WatchedResource[Any], dict[str, Any]]
"""The records of `SOURCES`, by key. The watcher reads them from the mirror, and `doctor` from the cluster."""

_RESTART_MESSAGES = {
    "pending": (
        "The ConfigMap {config} has changed since koord-scheduler started, and the scheduler reads it only when it "
        "starts. koordui keeps using the earlier configuration, as the scheduler does. To put the edit in effect, run"
    ),
    "standby": (
        "The leading koord-scheduler has the configuration in {config}, but a standby replica started before the last "
        "edit. If it takes over, the earlier configuration returns. To prevent that, run"
    ),
    "unseen": (
        "The ConfigMap {config} was written after koord-scheduler started, and the scheduler reads it only when it "
        "starts. koordui never saw the earlier text, so it uses the first one that it saw, and its results may differ "
        "from the scheduler's. To be sure that they agree, run"
    ),
}


def _first(records: Records, resource: watches.WatchedResource[Any]) -> Any:
    return next(iter(records[resource].values()), None)


def _components(records: Records) -> Components:
    return Components.among(records[watches.COMPONENTS].values())


def locations_from(components: Components, scheduler_text: str | None) -> Locations:
    return components.locations(settings.KOORDINATOR_NAMESPACE, lease_name(scheduler_text))


def detected_options(records: Records, scheduler_text: str | None) -> dict[str, object]:
    webhooks = (_first(records, resource) for resource in (watches.WEBHOOKS, watches.VALIDATING_WEBHOOKS, watches.SLO))
    return _components(records).options() | scheduler_arguments(scheduler_text) | webhook_options(*webhooks)


def scheduler_history(known: SchedulerConfigHistory, records: Records, now: float) -> SchedulerConfigHistory:
    """What koordui knows of the scheduler's configuration, once it has also seen these records."""
    components, config_map = _components(records), _first(records, watches.SCHEDULER)
    history = known.with_text(components.scheduler_text(config_map), config_map and config_map.written, now)
    pods = records[watches.SCHEDULER_PODS].values()
    holders = [lease.identity for lease in records[watches.SCHEDULER_LEASES].values()]
    holder = next((holder for holder in holders if any(pod.holds(holder) for pod in pods)), "")
    return history.for_pods(pods, components.scheduler.container if components.scheduler else "", holder)


def notes(cluster: Cluster, records: Records, scheduler_forbidden: bool) -> Iterator[Problem]:
    """Where the configuration that koordui uses may not be the one that is stored, or the one in effect."""
    components, config = _components(records), cluster.located.scheduler_config
    yield from components.notes(cluster.located)
    if scheduler_forbidden:
        used = "the configuration that it last read" if cluster.scheduler_config.in_effect else "the chart's defaults"
        message = (
            f"koordui uses {used}, so its results may differ from the scheduler's. Grant koordui's account list and "
            f"watch on configmaps named {config.name} in namespace {config.namespace}."
        )
        yield Problem("scheduler_config_forbidden", str(config), "", message)
    elif state := cluster.scheduler_config.restart:
        key = components.scheduler.key if components.scheduler else f"{config.namespace}/koord-scheduler"
        restart = "kubectl rollout restart -n {} deployment/{}".format(*key.split("/"))
        message = f"{_RESTART_MESSAGES[state].format(config=config)} {restart}."
        yield Problem(f"scheduler_restart_{state}", str(config), "", message)


def manager_evidence(records: Records, now: float | None = None) -> str:
    """A sentence that says how koordui knows of a koord-manager. It is empty if there is no sign of one."""
    if manager := _components(records).manager:
        return f"koord-manager is installed (Deployment {manager.key})."
    for lease in records[watches.MANAGER_LEASES].values():
        if lease.expires > (now or time.time()):
            return f"koord-manager is running (it holds the Lease {lease.key})."
    return ""


def current_locations(cluster: Cluster) -> Locations:
    """Where the mirror's Deployments point. While they cannot be read, what they last showed stays in force."""
    watched = WatchStatus.objects.filter(cluster=cluster, resource=watches.COMPONENTS.name, state=State.WATCHING)
    if watched.exists():
        components = Components.among(watches.COMPONENTS.records(cluster).values())
    elif cluster.located.detected:
        return cluster.located
    else:
        components = Components()
    return locations_from(components, cluster.scheduler_config.in_effect)


def has_moved(cluster: Cluster) -> bool:
    """Whether the watches must start again, from other locations."""
    locations = current_locations(cluster)
    if replace(locations, detected=cluster.located.detected) != cluster.located:
        return True
    if locations != cluster.locations:
        cluster.update(locations=locations)
    return False


def relocate(cluster: Cluster) -> None:
    """Stores the `current_locations`, and drops what was mirrored from other ones. No reflector may be running."""
    locations, old = current_locations(cluster), cluster.located
    before = {resource: resource.at(cluster).selection for resource in watches.WATCHED_RESOURCES.values()}
    with transaction.atomic():
        cluster.update(locations=locations)
        if locations.scheduler_config != old.scheduler_config:
            cluster.update(scheduler_config=SchedulerConfigHistory())
        for resource, selection in before.items():
            if resource.at(cluster).selection != selection:
                resource.rows(cluster).delete()
                WatchStatus.objects.filter(cluster=cluster, resource=resource.name).update(listed=False)
                if resource.on_move:
                    resource.on_move(cluster, old)


def update_cluster(cluster: Cluster, now: float | None = None) -> None:
    """Store on the cluster what the mirror shows of Koordinator. `now` is by the API server's clock."""
    # The statuses are read first, so that the records of a resource that counts as watched are complete.
    states = dict(WatchStatus.objects.filter(cluster=cluster).values_list("resource", "state"))
    records = watches.records_of(cluster, SOURCES)
    _update_configuration(cluster, records, states, now or time.time())
    manager, note = _find_manager(records, states, now)
    if (manager, note) != (cluster.manager, cluster.manager_note):
        cluster.update(manager=manager, manager_note=note)
    # Two writers would fight over Nodes, so control mode ends when a koord-manager appears, and stays off.
    if manager == Cluster.KoordManager.PRESENT and cluster.mode == Cluster.Mode.CONTROL:
        with transaction.atomic():
            cluster.update_and_record(KOORDUI, "cluster.update", note, mode=Cluster.Mode.OBSERVE.value)
            enqueue(cluster, EVERYTHING)


def _update_configuration(cluster: Cluster, records: Records, states: Mapping[str, str], now: float) -> None:
    history = known = cluster.scheduler_config
    # Half a list would look like a scheduler without pods, which has no earlier configuration to keep.
    if all(states.get(resource.name) == State.WATCHING for resource in (watches.SCHEDULER, watches.SCHEDULER_PODS)):
        history = scheduler_history(known, records, now)
    elif not known.texts:
        history = SchedulerConfigHistory(
            in_effect=_components(records).scheduler_text(_first(records, watches.SCHEDULER))
        )
    detected = detected_options(records, history.in_effect)
    if (detected, history) != (cluster.detected, known):
        with transaction.atomic():
            if detected != cluster.detected:
                enqueue(cluster, EVERYTHING)
            elif history.in_effect != known.in_effect:
                enqueue(cluster, watches.SCHEDULER.name)
            cluster.update(detected=detected, scheduler_config=history)
    found = list(notes(cluster, records, states.get(watches.SCHEDULER.name) == State.FORBIDDEN))
    if found != cluster.detection_notes:
        cluster.update(detection_notes=found)


def _find_manager(records: Records, states: Mapping[str, str], now: float | None) -> tuple[Cluster.KoordManager, str]:
    if evidence := manager_evidence(records, now):
        return Cluster.KoordManager.PRESENT, evidence
    for name in sorted(MANAGER_EVIDENCE):
        if (state := states.get(name)) != State.WATCHING:
            plural = watches.WATCHED_RESOURCES[name].kind.plural
            forbidden = state == State.FORBIDDEN
            cause = f"it may not list and watch {plural}" if forbidden else f"it has not read all {plural} yet"
            return Cluster.KoordManager.UNKNOWN, f"koordui cannot tell whether koord-manager runs, because {cause}."
    return Cluster.KoordManager.ABSENT, "There is no koord-manager Deployment or live Lease."
