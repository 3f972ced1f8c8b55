"""The size of 400 days of usage history, and the time of a statement: ``python -m benchmarks.usage``.

Four hundred days of samples would take hours to store. So it stores a few with totals of that age, and multiplies the
size of each kind by the number of such samples that thinning keeps.
"""

import os
import random
import tempfile
import time
from datetime import timedelta
from decimal import Decimal
from unittest.mock import patch

import django

from benchmarks import report

QUOTAS, RUNS = 5000, 5
ZONE = "Europe/Berlin"
RESOURCES = ("cpu", "memory"), ("cpu", "memory", "gpu", "kubernetes.io/batch-cpu")


def levels(resources):
    """7 departments, 400 groups, and teams that all use every resource. One in three borrows."""
    from koordui.usage.running_totals import Levels

    chance, found = random.Random(1), {}
    for number in range(QUOTAS):
        names = [f"department-{number % 400 % 7}", f"group-{number % 400}", f"team-{chance.getrandbits(32):x}"]
        names = [f"department-{number - 400}"] if 400 <= number < 407 else names[:2] if number < 400 else names
        values = {}
        for resource in resources:
            own, borrowed = chance.uniform(0, 500), chance.uniform(0, 500) * (chance.random() < 1 / 3)
            usage = [own, borrowed] if len(names) == 3 else [0, 0]
            values[resource] = [*usage, chance.uniform(0, 500), chance.randrange(500)]
            if resource == "gpu" and len(names) == 3:
                values["nvidia.com/gpu"], values[f"gpu:model-{number % 3}"] = values[resource], [*usage, 0, 0]
        labels = {"cost-centre": f"cc-{number}"} if len(names) == 2 else {}
        found[names[-1]] = Levels("/" + "".join(f"{name}/" for name in names), values, labels)
    return found


def kept_samples(now):
    """How many whole samples are kept, and how many only as boundaries."""
    from koordui.usage import calendars
    from koordui.usage.running_totals import DAY, TIERS

    whole = {minute for step, kept in TIERS.items() for minute in range((now - kept) // step * step, now, step)}
    zone, quarters = calendars.parse_zone(ZONE), range((now - TIERS[DAY]) // 15 * 15, now, 15)
    return len(whole), sum(calendars.has_boundary(minute, minute + 1, zone) for minute in set(quarters) - whole)


def size_of(sample):
    return sum(len(data) for rows in (sample.shards, sample.totals) for data in rows.values_list("data", flat=True))


def measure(resources, client):
    from koordui.cluster.models import Cluster
    from koordui.usage import calendars, running_totals, sampling
    from koordui.usage.models import Price, PriceList, Sample

    cluster, zone = Cluster.objects.create(name=f"c{len(resources)}", configured=True), calendars.parse_zone(ZONE)
    now = running_totals.current_minute()
    this_month = calendars.month_of(now, zone)
    month = (this_month - timedelta(days=1)).replace(day=1)
    days = (month - timedelta(days=330), month, month.replace(day=15), this_month)
    prices = [Price(name, "", days[0], Decimal("0.032"), Decimal("0.02")) for name in resources]
    prices.append(Price("cpu", "", days[2], Decimal("0.035")))
    PriceList.objects.create(cluster=cluster, currency="EUR", time_zone=ZONE, prices=prices)
    current, title = levels(resources), f"{QUOTAS:,} quotas of {len(resources)} resources"
    with patch.object(running_totals, "MAX_STEP", 10**6):
        for minute in [*(calendars.midnight(day, zone) for day in days), now - 1]:
            sampling.store(cluster, minute, current)
    start = time.process_time()
    sampling.store(cluster, now, current)
    report.line(f"{title}: storing a sample", (time.process_time() - start) * 1000, "ms")

    samples = Sample.objects.filter(cluster=cluster).order_by("minute")
    boundary, whole = samples.filter(tier=running_totals.DAY).last(), samples.last()
    counts, whole_size = kept_samples(now), size_of(whole)
    sampling._keep_as_boundary(boundary.pk)
    size = counts[0] * whole_size + counts[1] * size_of(boundary)
    report.line(f"{title}: {counts[0]} samples and {counts[1]} boundaries", size / 1e6, "MB")

    pages, rest, query = f"/clusters/{cluster.name}", f"/api/v1/clusters/{cluster.name}", f"?month={month:%Y-%m}"
    for path in (
        *(f"{pages}/usage/statement/{query}", f"{pages}/usage/statement/{query}&label=cost-centre"),
        *(f"{rest}/statement/{query}", f"{rest}/statement.csv{query}", f"{pages}/usage/"),
    ):
        assert client.get(path).status_code == 200
        start = time.process_time()
        for _ in range(RUNS):
            client.get(path).getvalue()
        report.line(f"{title}: {path}", (time.process_time() - start) / RUNS * 1000, "ms")


def main():
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client

    from koordui.accounts import tokens
    from koordui.accounts.models import Grant, Role
    from koordui.bootstrap import collect_static

    call_command("migrate", verbosity=0)
    collect_static()
    admin = Grant.objects.create(user=User.objects.create(username="admin"), role=Role.ADMIN).user
    client = Client(headers={"host": "localhost", "authorization": f"Bearer {tokens.issue(admin, 'benchmark')}"})
    client.force_login(admin)
    for resources in RESOURCES:
        measure(resources, client)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DATABASE_URL="", KOORDUI_DATA_DIR=folder, DJANGO_SETTINGS_MODULE="koordui.settings")
        django.setup()
        main()
