"""Right-sizing with a full history. The part runs this module in another process, to write that history."""

import random
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import django

from benchmarks import report
from benchmarks.cluster import NAME
from benchmarks.console import API, PAGES
from benchmarks.run import BenchmarkRun


def pages(run: BenchmarkRun) -> None:
    """Right-sizing, with 28 days of random demand"""
    console = run.console
    settings = {"KOORDUI_DATA_DIR": str(console.folder), "DJANGO_SETTINGS_MODULE": "koordui.settings"}
    subprocess.run([sys.executable, "-m", __name__], env=console.environment | settings, check=True)
    found = console.json("GET", f"{API}/right-sizing/?limit=1000")
    note = f"{found['count']:,} quotas, {found['results'][0]['recorded_hours']} hours"
    for name, path in {"The page": f"{PAGES}/planning/right-sizing/", "REST": f"{API}/right-sizing/"}.items():
        report.duration(name, report.median(partial(console.get, path), 15), run.target(L=0.3), note)
    [(parent, _)] = Counter(row["parent"] for row in found["results"]).most_common(1)
    proposal = console.json("GET", f"{API}/quotas/{parent}/right-sizing/")
    seconds = report.median(partial(console.get, f"{PAGES}/planning/right-sizing/{parent}/"), 3)
    report.duration(f"A proposal for {len(proposal['siblings']):,} siblings", seconds, note=proposal["outcome"])


def fill(name: str) -> None:
    """Each day is compressed by itself, so copies of one random day have the size of 28 different ones."""
    from msgspec.structs import replace

    from koordui.cluster.models import Cluster
    from koordui.usage.demand import history, readings
    from koordui.usage.demand.records import PERIODS
    from koordui.usage.models import DemandDay, DemandHour
    from koordui.usage.running_totals import DAY, HOUR, current_minute

    cluster, chance, hour_began = Cluster.objects.get(name=name), random.Random(1), current_minute() // HOUR * HOUR
    now, yesterday = readings.current(cluster), hour_began // DAY - 1

    def varied():
        return {
            resource: {
                path: replace(reading, demand=chance.randrange(max(reading.min, 1000) * (1 + index % 4) // 2))
                for index, (path, reading) in enumerate(by_path.items())
            }
            for resource, by_path in now.items()
        }

    history.backfill(cluster, ((yesterday * 24 + hour, varied()) for hour in range(24)))
    rows = list(DemandDay.objects.filter(cluster=cluster, day=yesterday).values("resource", "shard", "data"))
    for day in range(yesterday - max(PERIODS) + 1, yesterday):
        DemandDay.objects.bulk_create(DemandDay(cluster=cluster, day=day, **row) for row in rows)
    size = sum(len(row["data"]) for row in rows) * (max(PERIODS) + 1)
    report.line(f"The history of {sum(map(len, now.values())):,} pairs of a quota and a resource", size / 1e6, "MB")

    DemandHour.objects.filter(cluster=cluster).delete()
    history.store(cluster, hour_began - 2, now)
    for work, minute in {"A sample": hour_began - 1, "The first sample of an hour": hour_began}.items():
        start = time.process_time()
        history.store(cluster, minute, readings.current(cluster))
        report.duration(f"{work}, CPU time", time.process_time() - start)


if __name__ == "__main__":
    django.setup()
    fill(NAME)
