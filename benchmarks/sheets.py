"""Times spreadsheets of 5,000 quotas on a scratch database, in CPU time: ``python -m benchmarks.sheets``."""

import os
import re
import tempfile
import time

import django

from benchmarks import report
from koordui.core.manifests import MAX_UPLOAD_BYTES
from quotas.engine.records import IS_PARENT, PARENT, Quota, Spec, quota_from

DEPARTMENTS, TEAMS = 100, 49
API = "/api/v1/clusters/bench"


def _quota(name: str, cores: int, labels: dict[str, str]) -> Quota:
    def amounts(count: int) -> dict[str, str | int | float]:
        return {"cpu": str(count), "memory": f"{4 * count}Gi", "nvidia.com/gpu": str(count)}

    return quota_from(name, Spec("work", amounts(cores), amounts(2 * cores), labels))


def measure() -> None:
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client
    from django.utils import timezone

    from koordui.accounts.models import Grant, Role
    from koordui.bootstrap import collect_static
    from koordui.cluster import workqueue
    from koordui.cluster.leases import lease
    from koordui.cluster.mirror import Mirror
    from koordui.cluster.models import Cluster
    from quotas.watches import QUOTAS

    call_command("migrate", verbosity=0)
    collect_static()
    cluster = Cluster.objects.create(name="bench", listed=True, synced=True)
    parents = [_quota(f"dept-{number}", 900, {IS_PARENT: "true"}) for number in range(DEPARTMENTS)]
    teams = [_quota(f"{dept.name}-team-{n}", 10, {PARENT: dept.name}) for dept in parents for n in range(TEAMS)]
    with lease("benchmark") as held:
        assert held
        Mirror(cluster, QUOTAS, held).store([(f"work/{quota.name}", quota) for quota in parents + teams], False)
    workqueue.enqueue(cluster, workqueue.EVERYTHING)
    for name in workqueue.RECONCILERS:
        workqueue.reconcile(cluster.pk, name)
    client = Client(headers={"host": "localhost"})
    user = User.objects.create_user("editor")
    Grant.objects.create(user=user, role=Role.EDITOR, cluster=cluster)
    client.force_login(user)

    for _ in range(2):
        start = time.process_time()
        sheet = b"".join(client.get(f"{API}/export/", headers={"accept": "text/csv"}))
    report.duration("Export", time.process_time() - start, note=f"{len(sheet) // 1024} KiB")
    team_min = re.compile(rb"(-team-\d+,dept-\d+),10,")
    for work, body, status in (
        ("Preview the unedited export", sheet, 200),
        ("Preview an edit of one row", team_min.sub(rb"\1,9,", sheet, count=1), 200),
        (f"Preview an edit of {len(teams):,} rows", team_min.sub(rb"\1,9,", sheet), 200),
        ("Refuse too many rows", b"name,min.cpu\n" + b"a,1\n" * 2_000_000, 400),
        ("Refuse too many blank rows", b"name,min.cpu".ljust(MAX_UPLOAD_BYTES, b"\n"), 400),
        ("Refuse too many columns", b"name,min.cpu" + b",a" * 4_000_000, 400),
    ):
        cluster.update(seen=timezone.now())
        start = time.process_time()
        response = client.post(f"{API}/import/?dry_run=true", body, content_type="text/csv")
        assert response.status_code == status, response.text[:500]
        report.duration(work, time.process_time() - start)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DATABASE_URL="", KOORDUI_DATA_DIR=folder, DJANGO_SETTINGS_MODULE="koordui.settings")
        django.setup()
        measure()
