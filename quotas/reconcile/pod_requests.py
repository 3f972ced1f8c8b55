"""Keeps the `PodRequestSum` rows current, so that other code does not have to read pods.

When one pod changes, its whole row is summed again, and a row can cover thousands of pods. So the pods are split into
buckets by the hash of their records, and the process remembers the sums of the buckets that did not change.
"""

import time
from collections.abc import Collection, Iterable, Iterator

import msgspec

from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.memo import Memo
from koordui.core.pods import Pod
from koordui.db.bulk import batches, upsert
from koordui.db.fields import to_json
from quotas.engine.demand import DemandKey, merge_demand, sum_demand
from quotas.engine.gpu_account import merge_gpus, sum_gpus
from quotas.engine.tree import QuotaTree
from quotas.models import NodeAllocatable, PodRequestSum, RequestSums
from quotas.snapshot import decorators, pod_records

_KEY = ("cluster_id", "namespace", "quota_label")
_LARGEST_MEAN_BUCKET = 32
_KEYS_AT_ONCE = _BUCKETS_AT_ONCE = 50
"""These bound the pods that are in memory together: as text, and decoded, which takes several times as much."""
_decode_labels = msgspec.json.Decoder(dict[str, str]).decode
_decode_sums = msgspec.json.Decoder(RequestSums).decode
LabelsByNode = dict[str, dict[str, str]]

_bucket_sums = Memo[int, dict[DemandKey, dict[int, str]]]()
"""For the current `ClusterTotals.sums_version`. `update` can fill it in place, since only one pass runs at a time.

Each is a `RequestSums` as JSON, which takes far less memory than the object.
"""


def update(cluster: Cluster, sums_version: int, keys: Collection[DemandKey]) -> None:
    # With this feature gate, a pod stops counting as time passes, so no sum can be reused.
    reusable = not cluster.config.in_effect.ignore_terminating_pod
    remembered = _bucket_sums.get(cluster.pk, sums_version, lambda _: {}) if reusable else {}
    node_labels, rows = LabelsByNode(), []
    for batch in batches(sorted(keys), _KEYS_AT_ONCE):
        records = grouped(((namespace, label), record) for namespace, label, record in pod_records(cluster, batch))
        buckets = {key: _split_into_buckets(texts) for key, texts in records.items()}
        sums = {bucket: known for key in batch for bucket, known in remembered.pop(key, {}).items()}
        changed = {bucket: texts for key in buckets for bucket, texts in buckets[key].items() if bucket not in sums}
        sums.update(_sum_buckets(cluster, changed, node_labels))
        remembered |= {key: {bucket: sums[bucket] for bucket in buckets[key]} for key in buckets}
        rows += [(cluster.pk, *key, _merge(remembered[key].values())) for key in buckets]
        for namespace, label in set(batch) - buckets.keys():
            PodRequestSum.objects.filter(cluster=cluster, namespace=namespace, quota_label=label).delete()
    upsert(PodRequestSum, _KEY, ("sums",), rows)


def _split_into_buckets(records: list[str]) -> dict[int, list[str]]:
    """Each bucket is keyed by a hash of its contents."""
    # This is a power of two, so it seldom changes.
    count = 1 << (len(records) // _LARGEST_MEAN_BUCKET).bit_length()
    buckets: list[list[str]] = [[] for _ in range(count)]
    for record in records:
        buckets[hash(record) % count].append(record)
    return {hash(frozenset(bucket)): bucket for bucket in buckets if bucket}


def _sum_buckets(
    cluster: Cluster, buckets: dict[int, list[str]], node_labels: LabelsByNode
) -> Iterator[tuple[int, str]]:
    """It adds the labels that it had to read to `node_labels`."""
    for batch in batches(buckets, _BUCKETS_AT_ONCE):
        decoded = {bucket: [pod for pod in map(PODS.decode, buckets[bucket]) if not pod.finished] for bucket in batch}
        nodes = {pod.node for pods in decoded.values() for pod in pods}
        node_labels |= _node_labels(cluster, nodes - node_labels.keys())
        yield from ((bucket, to_json(_sum(pods, node_labels, cluster.config))) for bucket, pods in decoded.items())


def _node_labels(cluster: Cluster, names: set[str]) -> LabelsByNode:
    rows = NodeAllocatable.objects.filter(cluster=cluster).values_list("name", "labels")
    return {name: _decode_labels(text) for batch in batches(names) for name, text in rows.filter(name__in=batch)}


def _sum(pods: list[Pod], labels: LabelsByNode, config: KoordinatorConfig) -> RequestSums:
    now, chain = time.time(), decorators()
    sums = RequestSums(sum_demand(pods, config, now), gpus=sum_gpus(pods, labels, config, now))
    if chain.has_plug_ins:
        decorated = sum_demand((chain.pod(pod, labels.get(pod.node)) for pod in pods), config, now)
        sums.decorated = None if decorated == sums.after_decorators else decorated
    return sums


def _merge(texts: Iterable[str]) -> str:
    buckets = list(map(_decode_sums, texts))
    plain = merge_demand(demand for bucket in buckets for demand in bucket.plain)
    gpus = merge_gpus(bucket.gpus for bucket in buckets)
    if all(bucket.decorated is None for bucket in buckets):
        return to_json(RequestSums(plain, gpus=gpus))
    decorated = merge_demand(demand for bucket in buckets for demand in bucket.after_decorators)
    return to_json(RequestSums(plain, decorated, gpus))


def assign_quotas(cluster: Cluster, tree: QuotaTree) -> None:
    """Updates the quota that each row's pods are charged to."""
    rows = PodRequestSum.objects.filter(cluster=cluster).values_list("namespace", "quota_label", "quota")
    moved = [
        (cluster.pk, namespace, label, quota)
        for namespace, label, old in rows
        if (quota := tree.place((namespace, label)).quota or "") != old
    ]
    upsert(PodRequestSum, _KEY, ("quota",), moved)
