"""The stored sums of pods, which spare every other reader from looking at them.

One changed pod makes its whole group dirty, and a group can hold thousands. So a group is summed in parts, chosen by
the hash of each record, and the process remembers the sums of the parts.
"""

import time
from collections.abc import Collection
from functools import cache

import msgspec

from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine.demand import DemandKey, merge_demand, sum_demand
from quotas.engine.tree import QuotaTree
from quotas.models import NodeAllocatable, PodRequestSum, RequestSums
from quotas.snapshot import decorators, pod_records

_GROUP_KEY = ("cluster_id", "namespace", "quota_label")
_decode_labels = msgspec.json.Decoder(dict[str, str]).decode
Labels = dict[str, dict[str, str]]


class _Memory:
    def __init__(self) -> None:
        self.sums_version: int | None = None
        self.parts: dict[DemandKey, dict[int, RequestSums]] = {}


@cache
def _memory(cluster_id: int) -> _Memory:
    return _Memory()


def update(cluster: Cluster, sums_version: int, groups: Collection[DemandKey]) -> None:
    memory, setup = _memory(cluster.pk), cluster.setup
    # Under this gate, a pod stops counting as time passes.
    if memory.sums_version != sums_version or setup.ignore_terminating_pod:
        memory.sums_version, memory.parts = sums_version, {}
    labels: Labels = {}
    for batch in batches(sorted(groups), 200):
        records: dict[DemandKey, list[str]] = {}
        for namespace, label, record in pod_records(cluster, batch):
            records.setdefault((namespace, label), []).append(record)
        known = {key: sums for group in batch for key, sums in memory.parts.pop(group, {}).items()}
        parts = {group: _parts(texts) for group, texts in records.items()}
        unknown = {key: _live(texts) for each in parts.values() for key, texts in each.items() if key not in known}
        if decorators():
            labels |= _node_labels(cluster, {pod.node for pods in unknown.values() for pod in pods} - labels.keys())
        known |= {key: _sum(pods, labels, setup) for key, pods in unknown.items()}
        memory.parts |= {group: {key: known[key] for key in keys} for group, keys in parts.items()}
        rows = [(cluster.pk, *group, to_json(_merged(memory.parts[group].values()))) for group in parts]
        upsert(PodRequestSum, _GROUP_KEY, ("sums",), rows)
        for namespace, label in set(batch) - parts.keys():
            PodRequestSum.objects.filter(cluster=cluster, namespace=namespace, quota_label=label).delete()


def _parts(records: list[str]) -> dict[int, list[str]]:
    """By a hash of their contents. Their number is a power of two near the root of the size, and so seldom changes."""
    count = 1 << len(records).bit_length() // 2
    parts: list[list[str]] = [[] for _ in range(count)]
    for record in records:
        parts[hash(record) % count].append(record)
    return {hash(frozenset(part)): part for part in parts if part}


def _live(records: list[str]) -> list[Pod]:
    return [pod for pod in map(PODS.decode, records) if not pod.finished]


def _node_labels(cluster: Cluster, names: set[str]) -> Labels:
    rows = NodeAllocatable.objects.filter(cluster=cluster).values_list("name", "labels")
    return {name: _decode_labels(text) for batch in batches(names) for name, text in rows.filter(name__in=batch)}


def _sum(pods: list[Pod], labels: Labels, setup: KoordinatorConfig) -> RequestSums:
    now, active = time.time(), decorators()
    decorated = [active.pod(pod, labels.get(pod.node)) for pod in pods] if active else pods
    return RequestSums(sum_demand(pods, setup, now), None if decorated == pods else sum_demand(decorated, setup, now))


def _merged(parts: Collection[RequestSums]) -> RequestSums:
    plain = merge_demand(each for part in parts for each in part.plain)
    if all(part.decorated is None for part in parts):
        return RequestSums(plain)
    return RequestSums(plain, merge_demand(each for part in parts for each in part.after_decorators))


def place(cluster: Cluster, tree: QuotaTree) -> None:
    rows = PodRequestSum.objects.filter(cluster=cluster).values_list("namespace", "quota_label", "quota")
    moved = [
        (cluster.pk, namespace, label, quota)
        for namespace, label, old in rows
        if (quota := tree.place((namespace, label)).quota or "") != old
    ]
    upsert(PodRequestSum, _GROUP_KEY, ("quota",), moved)
