"""Sharing the policy ConfigMap with Helm.

Helm 4 refuses to change a key that another field manager owns, and the API server makes whoever changes a key its
owner. So koordui gives up each key in a second request, right after it has written it.
"""

import logging
from collections.abc import Collection, Iterator

from django.core.cache import cache
from django.db import transaction

from koordui.changes import helm_pins
from koordui.changes.apply import is_mirror_current
from koordui.changes.models import Change
from koordui.cluster.client import FIELD_MANAGER, ApiClient, LiveObject, api_for
from koordui.cluster.connection import ApiError
from koordui.cluster.models import Cluster
from koordui.cluster.watches import SLO
from koordui.core.configmaps import CONFIG_MAP, ConfigMap
from koordui.core.problems import Problem
from koordui.core.wording import listed
from noderesources.changes import client
from noderesources.changes.operations import KIND, documents_in
from noderesources.engine.fields import CONFIG_KEYS

log = logging.getLogger(__name__)

PAUSE_AFTER_FAILURE = 300
"""In seconds."""


def disown(api: ApiClient, live: LiveObject[ConfigMap], keys: Collection[str]) -> bool:
    """Returns whether it worked. A failure does not undo the write before it, and `mend` tries again later."""
    try:
        client.disown_keys(api, live, keys)
    except ApiError as error:
        log.warning("koordui still owns %s in the ConfigMap %s: %s", listed(keys), live.metadata.key, error)
        return False
    return True


def needs_mending(cluster: Cluster) -> bool:
    record = SLO.first(cluster) if cluster.may_automate else None
    return bool(record and record.helm and _own_keys(record)) and not cache.get(_pause_key(cluster))


def mend(cluster: Cluster) -> None:
    """Gives up the keys that koordui still owns, after a crash or because an earlier release wrote them."""
    in_progress = Change.objects.in_progress().filter(cluster=cluster)
    if not (record := SLO.first(cluster)) or not is_mirror_current(cluster) or in_progress.exists():
        return
    api = api_for(cluster)
    try:
        live = api.get(CONFIG_MAP, record.namespace, record.name)
    except ApiError as error:
        log.warning("The ConfigMap %s/%s cannot be read: %s", record.namespace, record.name, error)
        cache.set(_pause_key(cluster), True, PAUSE_AFTER_FAILURE)
        return
    if not live or live.record != record:
        return
    keys, documents = _own_keys(record), documents_in(record.data)
    # The pins come first, because Helm 4 can reset a key as soon as koordui has given it up.
    with transaction.atomic():
        for name, key in CONFIG_KEYS.items():
            if key in keys and cluster.restore_after_helm:
                helm_pins.ensure(cluster, KIND, name, documents[name])
    if not disown(api, live, keys):
        cache.set(_pause_key(cluster), True, PAUSE_AFTER_FAILURE)


def _own_keys(record: ConfigMap) -> list[str]:
    return [key for key, managers in record.owners.items() if FIELD_MANAGER in managers]


def _pause_key(cluster: Cluster) -> str:
    return f"helm-mend/{cluster.pk}"


def upgrade_warnings(cluster: Cluster, record: ConfigMap | None, written: Collection[str] = ()) -> Iterator[Problem]:
    """What the next `helm upgrade` will do, once koordui has written the keys in `written`."""
    if not record or not record.helm:
        return
    when = "once an admin resumes the cluster" if cluster.held else "within seconds"
    when = "once the cluster is no longer frozen" if cluster.frozen else when
    then = (
        f"koordui restores what you save here {when}, and until then Koordinator uses the chart's values."
        if cluster.restore_after_helm
        else "Restoring after Helm is off in this cluster's settings, so koordui restores only a pinned policy."
    )
    message = f"Helm manages this ConfigMap, so an upgrade of the release {record.helm} resets the chart's policies."
    replacing = "Do not upgrade with --force or --force-replace, which delete the policies that the chart lacks."
    yield Problem("helm_resets", "", "", f"{message} {then} {replacing}")
    if edited := {key: tools for key, tools in record.owners.items() if key not in {*written, *record.from_helm}}:
        tools = listed(sorted({tool for tools in edited.values() for tool in tools}))
        which = "that key" if len(edited) == 1 else "one of those keys"
        message = (
            f"Kubernetes records {tools} as the owner of {listed(edited)}. If the chart has another value for {which}, "
            "Helm 4 can refuse to upgrade unless you pass --force-conflicts."
        )
        yield Problem("helm_conflict", "", "", message)
