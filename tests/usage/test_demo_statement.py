"""A month of the demo's cluster, beside a sum that is made from the manifests alone, with none of koordui's code."""

import random
import re
import time
from collections import Counter, defaultdict
from datetime import date
from decimal import Decimal
from fractions import Fraction
from math import floor

from koordui.sandbox.demo.fill import manifests
from koordui.sandbox.demo.prices import price_list_fields
from koordui.sandbox.demo.size import Size
from koordui.usage import running_totals, statements
from koordui.usage.models import PriceList, Sample
from tests.people import API
from tests.usage.conftest import csv_rows, minute_of

PARENT, QUOTA = "quota.scheduling.koordinator.sh/parent", "quota.scheduling.koordinator.sh/name"
SUFFIXES = {"": 1, "m": Fraction(1, 1000), "k": 1000, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
GPU_NAMES = {"nvidia.com/gpu": 1, "koordinator.sh/gpu": 100, "koordinator.sh/gpu-memory-ratio": 100}

# Berlin's clocks go back on the 25th, so this October has 745 hours.
START, END = minute_of("2026-10-01T00:00+02:00"), minute_of("2026-11-01T00:00+01:00")
GAP = range(minute_of("2026-10-07T03:00Z"), minute_of("2026-10-08T09:00Z"))
MOVE, RELABEL = minute_of("2026-10-12T10:00Z"), minute_of("2026-10-20T15:00Z")
NEW_PRICES = minute_of("2026-10-27T00:00+01:00")
CHANGED = {("gpu", "H100"): ("2.75", "1.333"), ("cpu", ""): ("0.0345", "0.011")}


def amounts(quantities):
    """In cores, GiB and cards."""
    found = {}
    for name, text in quantities.items():
        number, suffix = re.fullmatch(r"([\d.]+)(\D*)", str(text)).groups()
        per_unit = 2**30 if name.endswith("memory") else 1000 if name.endswith("-cpu") else GPU_NAMES.get(name, 1)
        key = "gpu" if name in GPU_NAMES else name
        found[key] = max(found.get(key, 0), Fraction(number) * SUFFIXES[suffix] / per_unit)
    return {name: amount for name, amount in found.items() if "/gpu" not in name}


def held_now(quotas, pods, models):
    """Own and borrowed amounts by the quota's path, its cost centre, the resource and the model."""
    held = defaultdict(Counter)
    for pod in pods:
        namespace = pod["metadata"]["namespace"]
        quota = pod["metadata"]["labels"].get(QUOTA) or (
            namespace if namespace in quotas else "koordinator-default-quota"
        )
        for name, amount in amounts(pod["spec"]["containers"][0]["resources"]["requests"]).items():
            held[quota, name][models[pod["spec"]["nodeName"]] if name == "gpu" else ""] += amount
    found = {}
    for (quota, resource), by_model in held.items():
        lineage = [quota]
        while (parent := quotas[lineage[-1]]["metadata"].get("labels", {}).get(PARENT)) in quotas.keys() - {
            "koordinator-root-quota"
        }:
            lineage.append(parent)
        centres = (quotas[name]["metadata"].get("labels", {}).get("cost-centre") for name in lineage)
        place = "/".join(reversed(lineage)), next(filter(None, centres), "(none)")
        own_share = min(1, amounts(quotas[quota]["spec"].get("min", {})).get(resource, 0) / by_model.total())
        for model, amount in by_model.items():
            found[*place, resource, model] = amount * own_share, amount * (1 - own_share)
    return found


def test_a_month_of_the_demo_matches_a_sum_made_from_its_manifests(mirror, cluster, clock, api, monkeypatch):
    # One sample stands for an hour here, so that the month takes seconds.
    for module in running_totals, statements:
        monkeypatch.setattr(module, "MAX_STEP", 60)
    objects = [
        item for item in manifests(Size(nodes=10), time.time()) if item["kind"] in ("Node", "ElasticQuota", "Pod")
    ]
    for item in objects:
        mirror.create(item)
    quotas = {item["metadata"]["name"]: item for item in objects if item["kind"] == "ElasticQuota"}
    nodes = (item["metadata"] for item in objects if item["kind"] == "Node")
    models = {node["name"]: node["labels"].get("node.koordinator.sh/gpu-model") for node in nodes}
    running = [item for item in objects if item["kind"] == "Pod" and item["spec"]["nodeName"]]
    stopped = []

    PriceList.objects.create(cluster=cluster, **price_list_fields(date(2026, 10, 1)))
    listed = api.get(f"{API}/prices/").json()["prices"]
    old_prices = {(price["resource"], price["model"]): (price["price"], price["borrowed_price"]) for price in listed}
    listed += [
        {"resource": resource, "model": model, "since": "2026-10-27", "price": own, "borrowed_price": borrowed}
        for (resource, model), (own, borrowed) in CHANGED.items()
    ]
    body = {"time_zone": "Europe/Berlin", "prices": listed}
    assert api.patch(f"{API}/prices/?confirm=true", body).status_code == 200

    def relabel(name, labels):
        quotas[name]["metadata"]["labels"] = quotas[name]["metadata"]["labels"] | labels
        mirror.patch("ElasticQuota", name, {"metadata": {"labels": labels}}, quotas[name]["metadata"]["namespace"])

    chance, expected, changed = random.Random(1), defaultdict(Fraction), True
    for minute in range(START - 120, END + 120, 60):
        if minute % (37 * 60) == 0:
            changed = True
            for pod in stopped[: len(stopped) // 2]:
                mirror.create(pod)
                running.append(stopped.pop(0))
            for pod in chance.sample(running, 12):
                mirror.delete("Pod", pod["metadata"]["name"], pod["metadata"]["namespace"])
                stopped.append(running.pop(running.index(pod)))
        if minute == MOVE:
            relabel("vision", {PARENT: "commerce"})
        if minute == RELABEL:
            relabel("data", {"cost-centre": "cc-350"})
        if changed or minute in (MOVE, RELABEL):
            mirror.settle()
            held, changed = held_now(quotas, running, models), False
        if minute not in GAP:
            clock.minute = minute
            clock.sample(None, 60, step=60)
        if minute not in GAP and START <= minute < END:
            for key, (own, borrowed) in held.items():
                is_new = minute >= NEW_PRICES and key[2:] in CHANGED
                price, borrowed_price = map(Fraction, (CHANGED if is_new else old_prices)[key[2:]])
                expected[*key, is_new] += own * price + borrowed * borrowed_price

    query = "month=2026-10&label=cost-centre"
    at_first = api.get(f"{API}/statement/?{query}").json()
    clock.sample("2027-09-01T00:00Z", 0)
    statement = api.get(f"{API}/statement/?{query}").json()
    rows = csv_rows(api, f"statement.csv?{query}")

    assert Sample.objects.count() < 120
    assert statement | {"gaps": []} == at_first | {"gaps": []}
    cents = {key: Decimal(floor(amount * 100 + Fraction(1, 2))) / 100 for key, amount in expected.items()}
    found = {
        (
            *(row["path"], row["label_value"], row["resource"], row["model"]),
            (row["price"], row["borrowed_price"]) == CHANGED.get((row["resource"], row["model"])),
        ): Decimal(row["amount"])
        for row in rows
    }
    assert (found, len(rows)) == (cents, len(cents))
    assert Decimal(statement["total"]) == sum(cents.values()) > 10_000
    centres = Counter()
    for key, amount in cents.items():
        centres[key[1]] += amount
    assert {group["name"]: Decimal(group["amount"]) for group in statement["results"]} == centres
    assert {"cc-300", "cc-350", "(none)"} <= centres.keys()
    assert {"research/perception/vision", "product/commerce/vision"} <= {row["path"] for row in rows}
    assert (statement["hours"], statement["sampled_hours"]) == (745, 745 - 30)
    assert [gap["missing_hours"] for gap in statement["gaps"]] == [30]
    assert (statement["boundaries"], statement["unpriced"], statement["complete"]) == ([], False, True)
    by_quota = api.get(f"{API}/statement/?month=2026-10").json()
    assert by_quota["total"] == statement["total"]
    tops = [Decimal(group["amount_with_descendants"]) for group in by_quota["results"] if not group["parent"]]
    assert sum(tops) == Decimal(statement["total"])
