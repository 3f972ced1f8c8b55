"""Times the record of evictions on a scratch database, in CPU time: ``python -m benchmarks.evictions``."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import django
from msgspec.structs import replace

from benchmarks import report
from koordui.core.pods import QUOTA_LABEL, Disruption, Pod, PodRequest
from koordui.core.quantity import UNIT
from quotas.engine.evictions import BY_SCHEDULER

PODS_STORED, TEAMS, BATCH = 150_000, 5000, 500


def _cpu(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def _pod(number: int) -> Pod:
    labels, request = {QUOTA_LABEL: f"team-{number % TEAMS}"}, PodRequest({"cpu": UNIT})
    return Pod("work", f"worker-{number}", f"node-{number % TEAMS}", request=request, labels=labels, uid=f"{number}")


def measure() -> None:
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client

    from koordui.accounts.models import Grant, Role
    from koordui.bootstrap import collect_static
    from koordui.cluster.leases import lease
    from koordui.cluster.mirror import Mirror
    from koordui.cluster.models import Cluster
    from koordui.cluster.watches import PODS
    from quotas.engine.records import Spec, quota_from
    from quotas.evictions import retention
    from quotas.watches import QUOTAS

    call_command("migrate", verbosity=0)
    collect_static()
    cluster = Cluster.objects.create(name="bench", listed=True, synced=True)
    pods = [_pod(number) for number in range(PODS_STORED)]
    with lease("benchmark") as held:
        assert held
        quotas = [quota_from(f"team-{number}", Spec("work")) for number in range(TEAMS)]
        Mirror(cluster, QUOTAS, held).store([(f"work/{quota.name}", quota) for quota in quotas], False)
        mirror = Mirror(cluster, PODS, held)
        updates = [(pod.key, pod) for pod in pods]
        report.duration(f"Store {PODS_STORED:,} changed pods", _cpu(partial(mirror.store, updates, True)))
        report.duration(
            "The part of that spent looking for evictions", _cpu(partial(mirror._selected_changes, updates))
        )
        mark, costs = Disruption(BY_SCHEDULER, "", time.time()), []
        for first in range(0, retention.MAX_PER_CLUSTER + 4 * BATCH, BATCH):
            victims = [(pod.key, replace(pod, disruption=mark, deleted=mark.time)) for pod in pods[first:][:BATCH]]
            costs.append(_cpu(partial(mirror.store, victims, True)))
    report.duration(f"Store and record {BATCH} evictions in {BATCH} quotas", statistics.median(costs))
    report.duration("Cut the record to its limit", _cpu(partial(retention.expire, cluster)))
    client = Client(headers={"host": "localhost"})
    for name, quota in {"viewer": "", "team-lead": "team-7"}.items():
        user = User.objects.create_user(name)
        Grant.objects.create(user=user, role=Role.VIEWER, cluster=cluster, quota=quota)
        client.force_login(user)
        for query in ("", "search=worker-45007", "pod=worker-45007"):
            read = partial(client.get, f"/clusters/bench/evictions/?{query}")
            assert 'id="eviction-table"' in read().text
            report.duration(f"The page of a full record, as {name} {query}", _cpu(read))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DATABASE_URL="", KOORDUI_DATA_DIR=folder, DJANGO_SETTINGS_MODULE="koordui.settings")
        django.setup()
        measure()
