"""Derives `QuotaVersion`s and their totals from the series that earlier releases sampled. The series stay as they are.

A series includes the quota's descendants, so a parent's own pods are what is left after taking those away.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
from django.db import migrations

NOT_QUOTAS = ("/", "koordinator-root-quota")
WHOLE_CARDS = ("nvidia.com/gpu", "amd.com/gpu", "dcu.com/gpu")
SHARED_CARDS = ("koordinator.sh/gpu", "koordinator.sh/gpu-core", "koordinator.sh/gpu-memory-ratio")
DAY = 24 * 60
NOTHING = (0, 0, 0, 0)
Totals = dict[str, tuple[int, ...]]
Shard = dict[str, tuple[str, int, int, Totals]]
"""By key: the path, the first and the last minute, and the totals of own, borrowed, runtime and min."""
decode = msgspec.msgpack.Decoder(Shard).decode


def migrate(apps: Any, editor: Any) -> None:
    samples = apps.get_model("usage", "Sample").objects
    for cluster in set(samples.values_list("cluster", flat=True)):
        # The lock keeps a worker of the earlier release from thinning them out in the meantime.
        kept = list(samples.filter(cluster=cluster).select_for_update().order_by("minute"))
        # The very first sample was thinned out. If all that the oldest one has counted fits its day, start there.
        midnight = (kept[0].minute - 1) // DAY * DAY
        if 0 < kept[0].sampled_minutes <= kept[0].minute - midnight:
            kept.insert(0, samples.create(cluster_id=cluster, minute=midnight, sampled_minutes=0, tier=DAY))
        migrate_cluster(apps, cluster, kept)
    # A restore runs all migrations in one transaction, and PostgreSQL cannot alter a table with unchecked rows.
    editor.connection.check_constraints(table_names=[samples.model._meta.db_table])


def migrate_cluster(apps: Any, cluster: int, samples: list[Any]) -> None:
    version_model, totals_model = apps.get_model("usage", "QuotaVersion"), apps.get_model("usage", "ResourceTotals")
    versions: dict[str, Any] = {}
    totals: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
    old, previous = None, samples[0]

    def end(keys: list[str], minute: int) -> None:
        for version in [versions.pop(key) for key in keys]:
            version.last_minute = minute
            version.final = {name: by_id.pop(version.pk) for name, by_id in totals.items() if version.pk in by_id}
            version.save(update_fields=["last_minute", "final"])

    for sample, following in zip(samples, [*samples[1:], None], strict=True):
        shards = sample.shards.values_list("data", flat=True)
        new = {key: series for data in shards for key, series in decode(zlib.decompress(data)).items()}
        since = min(previous.minute + 1, sample.minute)
        paths = {key: path for key, (path, _, last, _) in new.items() if last >= since and key not in NOT_QUOTAS}
        end([key for key, version in versions.items() if paths.get(key) != version.path], previous.minute)
        started = {
            key: version_model(cluster_id=cluster, path=path, labels="", first_minute=previous.minute)
            for key, path in paths.items()
            if key not in versions
        }
        version_model.objects.bulk_create(started.values())
        versions |= started
        # What the first sample has counted belongs to no period that can be named.
        for key, resource, measures in own_pods(
            paths, new if old is None else old, new, sample.sampled_minutes - previous.sampled_minutes
        ):
            own, borrowed, minimum = totals[resource].get(pk := versions[key].pk, (0, 0, 0))
            # From thousandths to `quota_totals.SCALE`.
            totals[resource][pk] = own + measures[0] * 1024, borrowed + measures[1] * 1024, minimum + measures[2] * 1024
        if not following:
            end(list(versions), sample.minute)
        totals_model.objects.bulk_create(
            totals_model(sample=sample, resource=resource, data=compress(by_id))
            for resource, by_id in totals.items()
            if by_id
        )
        sample.has_quota_totals, sample.next_minute = True, following and next_minute(sample, following)
        sample.save(update_fields=["has_quota_totals", "next_minute"])
        old, previous = new, sample


def compress(by_id: dict[int, tuple[int, ...]]) -> bytes:
    return zlib.compress(msgspec.json.encode([list(by_id), *zip(*by_id.values(), strict=True)]), 1)


def next_minute(sample: Any, following: Any) -> Any:
    """If the next sample is gone, the tier still tells that it came after the next boundary of that tier."""
    if following.sampled_minutes == sample.sampled_minutes:
        return following.minute
    return -(-sample.minute // sample.tier) * sample.tier + 1


def own_pods(paths: dict[str, str], old: Shard, new: Shard, minutes: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yields each quota's key with a resource, and how much its own pods' usage and its min grew."""
    below: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0, 0]))
    """By parent and resource: what its descendants used, its children's mins, and how many descendants have it."""
    found: dict[str, Totals] = {}
    excess: Counter[str] = Counter()
    """By resource: how much more is charged than the top-level quotas used."""
    for key in sorted(paths, key=lambda key: -paths[key].count("/")):
        path, first, _, after = new[key]
        old_path, old_first, _, before = old.get(key, (path, first, 0, {}))
        grown = found[key] = {}
        under = below.get(key, {})
        is_top = 2 in (path.count("/"), old_path.count("/"))
        top_resources = new.get(path.split("/")[1], new[key])[3]
        for resource, (own, borrowed, _, minimum) in after.items():
            was = before.get(resource, NOTHING) if old_first == first else NOTHING
            own, borrowed, minimum = own - was[0], borrowed - was[1], minimum - was[3]
            excess[resource] -= own + borrowed if is_top else 0
            if resource in under:
                used, assigned, count = under[resource]
                # Each level was rounded to a thousandth.
                left = rest if (rest := own + borrowed - used) > count * minutes else 0
                own = min(left, max(minimum - assigned, 0))
                borrowed = left - own
            grown[resource] = own, borrowed, minimum
            excess[resource] += own + borrowed if resource in top_resources else 0
        # A quota that moved between the two samples is charged to its new place, and must not stay in its old one.
        ancestors = path.split("/")[1:-2]
        for ancestor in {*ancestors, *old_path.split("/")[1:-2]}:
            for resource, (own, borrowed, minimum) in grown.items():
                sums = below[ancestor][resource]
                sums[0] += own + borrowed
                sums[1] += minimum if ancestors and ancestor == ancestors[-1] else 0
                sums[2] += 1
    for resource, amount in excess.items():
        if amount > 0:
            take_from_parents([found[key] for key in found if resource in below.get(key, ())], resource, amount)
    for key, grown in found.items():
        for resource, measures in (grown | cards(grown)).items():
            yield key, resource, measures


def take_from_parents(parents: list[Totals], resource: str, excess: int) -> None:
    """A quota may have been under a parent that neither sample shows. Its usage there looks like the parent's pods."""
    parents = [grown for grown in parents if resource in grown]
    if total := sum(sum(grown[resource][:2]) for grown in parents):
        left = max(total - excess, 0)
        for grown in parents:
            own, borrowed, minimum = grown[resource]
            grown[resource] = own * left // total, borrowed * left // total, minimum


def cards(grown: Totals) -> Totals:
    """The names may describe the same cards, so the largest counts and not their sum. The model is unknown."""
    candidates = [grown[name] for name in SHARED_CARDS if name in grown]
    if whole := [grown[name] for name in WHOLE_CARDS if name in grown]:
        candidates.append(tuple(map(sum, zip(*whole, strict=True))))
    if not candidates:
        return {}
    own, borrowed, _ = max(candidates, key=lambda measures: measures[0] + measures[1])
    all_cards: Totals = {"gpu": (own, borrowed, max(measures[2] for measures in candidates))}
    return all_cards | ({"gpu:": (own, borrowed, 0)} if own or borrowed else {})


class Migration(migrations.Migration):
    dependencies = [("usage", "0003_statements")]

    operations = [migrations.RunPython(migrate, migrations.RunPython.noop)]
