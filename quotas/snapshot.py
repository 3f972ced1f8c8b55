"""The engine's inputs, from the mirror and the stored sums. A `Snapshot` reads no pods."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TypeVar

import msgspec
from django.conf import settings
from django.db.models import Q
from msgspec.structs import replace

from koordui.accounts.access import quota_path
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import Pod
from koordui.core.resources import Resources
from koordui.db.bulk import batches
from quotas.engine import decorators as plugins
from quotas.engine.demand import Demand, DemandKey
from quotas.engine.preview import FetchPods, PodSelection
from quotas.engine.records import ROOT, Quota
from quotas.engine.status import SchedulerState, compute
from quotas.engine.tree import lineage, load_ancestors
from quotas.engine.webhook import PodLocations
from quotas.models import Allocatable, ClusterTotals, PodRequestSum, RequestSums
from quotas.watches import QUOTAS

T = TypeVar("T")

_GROUPS_A_QUERY = 50
"""The database probes every pair of a query's namespaces and labels."""
_WHICH = {"pending": Q(node=""), "assigned": ~Q(node=""), None: Q()}
_decode_sums = msgspec.json.Decoder(RequestSums).decode


@cache
def decorators() -> plugins.Decorators:
    return plugins.load(settings.DECORATORS)


class _Memo:
    """What this process last worked out for a cluster. Each result is kept with its inputs, so none can be stale."""

    def __init__(self) -> None:
        self.quotas: dict[str, Quota] = {}
        self.decorated_quotas: dict[str, Quota] = {}
        self.sums: dict[str, RequestSums] = {}
        self.states: dict[bool, tuple[list[Quota], SchedulerState]] = {}

    def state(
        self, decorated: bool, quotas: list[Quota], demand: list[Demand], total: Resources, setup: KoordinatorConfig
    ) -> SchedulerState:
        old_quotas, old = self.states.get(decorated) or ([], None)
        # In control mode, batch and mid resources move all the time, whether or not a quota limits them.
        if (
            old
            and (old_quotas, old.demand, old.setup) == (quotas, demand, setup)
            and all(old.total.get(name) == total.get(name) for name in old.top_pools[""].resources)
        ):
            return replace(old, total=total)
        state = compute(quotas, demand, total, setup, self.states[False][1] if decorated else old)
        self.states[decorated] = quotas, state
        return state


@cache
def _memo(cluster_id: int) -> _Memo:
    return _Memo()


def _reuse(known: dict[str, T], texts: Collection[str], make: Callable[[str], T]) -> dict[str, T]:
    return {text: known.get(text) or make(text) for text in texts}


class Snapshot:
    """One reading of a cluster. What it holds is shared between threads, so modify none of it."""

    def __init__(self, cluster: Cluster) -> None:
        self._setup = cluster.setup
        self._memo = memo = _memo(cluster.pk)
        texts = QUOTAS.rows(cluster).order_by("key").values_list("record", flat=True)
        self._quotas = memo.quotas = _reuse(memo.quotas, texts, QUOTAS.decode)
        self.quotas = list(self._quotas.values())
        """Every stored quota, with those that share a name or are being deleted."""
        texts = (
            PodRequestSum.objects.filter(cluster=cluster)
            .order_by("namespace", "quota_label")
            .values_list("sums", flat=True)
        )
        self._sums = memo.sums = _reuse(memo.sums, texts, _decode_sums)
        self._total: Allocatable = (
            ClusterTotals.objects.filter(cluster=cluster).values_list("allocatable", flat=True).first() or Allocatable()
        )

    @cached_property
    def state(self) -> SchedulerState:
        demand = [each for sums in self._sums.values() for each in sums.plain]
        return self._memo.state(False, self.quotas, demand, self._total.plain, self._setup)

    @cached_property
    def decorated(self) -> SchedulerState | None:
        """The state of the decorated objects; None without decorators."""
        if not (active := decorators()):
            return None
        memo = self._memo
        made = _reuse(memo.decorated_quotas, self._quotas, lambda text: active.quota(self._quotas[text]))
        memo.decorated_quotas, quotas = made, list(made.values())
        demand = [each for sums in self._sums.values() for each in sums.after_decorators]
        if (quotas, demand, self._total.decorated) == (self.quotas, self.state.demand, self._total.plain):
            return self.state
        return memo.state(True, quotas, demand, self._total.decorated, self._setup)

    @cached_property
    def decorated_groups(self) -> dict[DemandKey, list[DemandKey]]:
        """For each group whose pods decorators change, the groups that they are in afterwards."""
        changed = (sums for sums in self._sums.values() if sums.plain and sums.decorated)
        return {sums.plain[0].key: [each.key for each in sums.after_decorators] for sums in changed}


def scheduler_state(cluster: Cluster) -> SchedulerState:
    """The figures now. They include every write that the mirror has, computed or not."""
    return Snapshot(cluster).state


def pods_of(cluster: Cluster, groups: Collection[DemandKey], which: PodSelection) -> Iterator[Pod]:
    """The unfinished pods of some groups that are pending, or assigned."""
    return (PODS.decode(record) for _, _, record in pod_records(cluster, groups, which))


def pod_records(
    cluster: Cluster, groups: Collection[DemandKey], which: PodSelection | None = None
) -> Iterator[tuple[str, str, str]]:
    """The namespace, label and undecoded record of each pod. With no `which`, finished ones too."""
    rows = PODS.rows(cluster).filter(_WHICH[which]).values_list("namespace", "quota_label", "record")
    if which:
        rows = rows.filter(finished=False)
    # Pending pods are few and have an index of their own, so one query serves any number of groups.
    for batch in batches(sorted(set(groups)), len(groups) if which == "pending" else _GROUPS_A_QUERY):
        wanted, part = set(batch), rows
        if len(batch) <= _GROUPS_A_QUERY:
            part = rows.filter(namespace__in={each[0] for each in batch}, quota_label__in={each[1] for each in batch})
        yield from (row for row in part.iterator() if row[:2] in wanted)


def pod_fetcher(cluster: Cluster) -> FetchPods:
    """The `fetch` that a preview takes."""
    return partial(pods_of, cluster)


@dataclass
class _Present:
    """The values of a column of the pod groups, read when first asked for."""

    cluster: Cluster
    column: str

    @cached_property
    def _values(self) -> set[str]:
        return set(PodRequestSum.objects.filter(cluster=self.cluster).values_list(self.column, flat=True))

    def __contains__(self, value: object) -> bool:
        return value in self._values


def pod_locations(cluster: Cluster) -> PodLocations:
    """Where pods are, for the webhook's rules."""
    return PodLocations(_Present(cluster, "quota_label"), _Present(cluster, "namespace"))


def exclude_terminating(quotas: Iterable[Quota]) -> list[Quota]:
    """A deleted quota that a finalizer holds is gone, for Koordinator and for koordui."""
    return [quota for quota in quotas if not quota.observed.deleting]


def quotas_by_name(cluster: Cluster, names: Iterable[str]) -> dict[str, list[Quota]]:
    """From the mirror, the quotas with each name. The first is the one that the figures follow."""
    found: dict[str, list[Quota]] = {}
    # No quota has such a name, and PostgreSQL refuses to look for one.
    named = QUOTAS.named(cluster, (name for name in names if name.isprintable()))
    for quota in sorted(exclude_terminating(named), key=lambda quota: quota.namespace):
        found.setdefault(quota.name, []).append(quota)
    return found


def paths(cluster: Cluster, names: Iterable[str]) -> dict[str, str]:
    """The path of each of these quotas that exists. This reads only their ancestors, with one query for each level."""

    def read_parents(names: Iterable[str]) -> dict[str, str]:
        return {name: quotas[0].parent for name, quotas in quotas_by_name(cluster, names).items()}

    existing = read_parents(set(names) - {ROOT})
    parents = load_ancestors(existing, read_parents)
    return {name: quota_path(reversed(lineage(name, parents))) for name in existing}
