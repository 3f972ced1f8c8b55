"""Times notifications on a scratch database, in CPU time: ``python -m benchmarks.notifications``."""

import os
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

import django

from benchmarks import report
from koordui.sandbox.resources import manifest

QUOTAS, SUBSCRIBERS, OPERATORS, TEAMS_PER_PARENT = 5000, 200, 20, 20


def _cpu(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def _quota(name: str, parent: str = "") -> dict:
    prefix = "quota.scheduling.koordinator.sh"
    labels = {f"{prefix}/parent": parent} if parent else {f"{prefix}/is-parent": "true"}
    made = manifest("ElasticQuota", name, namespace="work", spec={"max": {"cpu": "10"}})
    made["metadata"]["labels"] = labels
    return made


def _pod(number: int) -> dict:
    container = {"name": "main", "resources": {"requests": {"cpu": "20"}}}
    made = manifest("Pod", f"waits-{number}", namespace="work", spec={"containers": [container]})
    made["spec"]["schedulerName"] = "koord-scheduler"
    made["metadata"]["labels"] = {"quota.scheduling.koordinator.sh/name": f"team-{number}"}
    return made


def measure() -> None:
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.utils import timezone

    from koordui.accounts.models import Grant, Role
    from koordui.changes.models import Change
    from koordui.cluster import workqueue
    from koordui.cluster.leases import lease
    from koordui.cluster.mirror import Mirror
    from koordui.cluster.models import Cluster, WatchStatus
    from koordui.cluster.watches import PODS, WATCHED_RESOURCES
    from koordui.notifications import events, finding_events, tasks
    from koordui.notifications.models import Destination, Event, Message, SeenFindings
    from koordui.notifications.notices import Writer
    from quotas import watches

    call_command("migrate", verbosity=0)
    cluster = Cluster.objects.create(name="bench", listed=True, synced=True)
    for name in WATCHED_RESOURCES:
        WatchStatus.objects.create(cluster=cluster, resource=name, state=WatchStatus.State.WATCHING, listed=True)
    parents = QUOTAS // TEAMS_PER_PARENT
    quotas = [_quota(f"dept-{number}") for number in range(parents)]
    quotas += [_quota(f"team-{number}", f"dept-{number % parents}") for number in range(QUOTAS - parents)]
    with lease("benchmark") as held:
        assert held
        for resource, items in ((watches.QUOTAS, quotas), (PODS, list(map(_pod, range(1000))))):
            records = [(f"work/{item['metadata']['name']}", resource.kind.read(item)) for item in items]
            Mirror(cluster, resource, held).store(records, False)
    workqueue.enqueue(cluster, workqueue.EVERYTHING)
    for name in workqueue.RECONCILERS:
        workqueue.reconcile(cluster.pk, name)

    def timed(work: str, action: Callable[[], object]) -> None:
        cluster.update(seen=timezone.now() + timedelta(seconds=14), behind_since=None)
        report.duration(work, _cpu(action))

    timed("Both timers, with no subscriber", lambda: (tasks.sweep(), tasks.check_findings()))
    for number in range(SUBSCRIBERS):
        user = User.objects.create_user(f"user-{number}")
        quota = f"dept-{number}" if number >= OPERATORS else ""
        Grant.objects.create(user=user, role=Role.EDITOR, cluster=cluster, quota=quota)
        Destination.objects.create(user=user, kind="email", address=f"{user}@example.com", events=Event.values)
    assert finding_events.findings_of("dept-99", cluster)
    tasks.sweep()
    timed(f"The sweep of every 5 s, with {SUBSCRIBERS} subscribers and no news", tasks.sweep)
    Change.objects.create(cluster=cluster, operations=[], state=Change.State.FAILED, scope="/dept-99/")
    timed("The same, after a change has failed", lambda: events.collect(cluster))
    writers = [(Writer(one.destination, {}), one) for one in Message.objects.all()]
    timed(f"Writing its {len(writers)} messages", lambda: [writer.notice(one) for writer, one in writers])
    timed("The check of findings of every 30 s", tasks.check_findings)
    report.line(f"Subtrees checked in it, of {SUBSCRIBERS - OPERATORS}", SeenFindings.objects.count() - 1, "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DATABASE_URL="", KOORDUI_DATA_DIR=folder, DJANGO_SETTINGS_MODULE="koordui.settings")
        django.setup()
        measure()
