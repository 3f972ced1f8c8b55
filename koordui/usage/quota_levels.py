"""What each quota's pods hold now, and which part of that is borrowed."""

from collections import defaultdict
from collections.abc import Mapping

import msgspec

from koordui.accounts.access import quota_path
from koordui.cluster.models import Cluster
from koordui.core.quantity import UNIT
from koordui.core.resources import Resources, add_to, subtract
from koordui.core.units import scaled
from koordui.usage.resources import cards_of_model, split
from koordui.usage.running_totals import Levels
from noderesources.engine.cards import CARDS, GPU_ALIASES, cards_of
from noderesources.engine.names import GPU_MEMORY
from quotas.engine.gpu_account import CardsByModel
from quotas.engine.records import ROOT, is_users_key
from quotas.engine.status import QuotaStatus
from quotas.engine.tree import build_tree
from quotas.models import PodRequestSum, Quota, RequestSums

NO_QUOTA = "(no quota)"
"""The key and the name of the pods that are charged to no quota."""
_RELEASE_LABELS = ("helm.sh/chart", "app.kubernetes.io/version")
"""These change at each deployment, and would start a `QuotaVersion` each time."""

_decode_sums = msgspec.json.Decoder(RequestSums).decode


def quota_levels(cluster: Cluster, keys: Mapping[str, str]) -> dict[str, Levels]:
    """By identity key. `keys` has the key of each name."""
    rows = Quota.objects.filter(cluster=cluster).values_list("name", "path", "status").iterator()
    quotas = {name: (path.split("/")[1:-1], status) for name, path, status in rows}
    held, cards = _held(cluster, {name: status for name, (_, status) in quotas.items()})
    return levels_of(quotas, held, cards, keys)


def levels_of(
    quotas: Mapping[str, tuple[list[str], QuotaStatus]],
    held: Mapping[str, Resources],
    cards: Mapping[str, CardsByModel],
    keys: Mapping[str, str],
) -> dict[str, Levels]:
    """`quotas` has the names in each quota's path, and its status. `held` and `cards` must have every name."""
    assigned: dict[str, Resources] = defaultdict(dict)
    for names, status in quotas.values():
        if len(names) > 1:
            add_to(assigned[names[-2]], _with_cards(status.quota.min))
    found = {}
    for name, (names, status) in quotas.items():
        mins, runtimes = _with_cards(status.quota.min), status.runtime
        # A parent's own pods have only the part of its min that it has not assigned to its children.
        values = _usage(held[name], cards[name], subtract(mins, assigned[name]))
        for resource in _with_cards(status.quota.max).keys() | values.keys():
            limits = (_scaled(amounts.get(resource, 0), resource) for amounts in (runtimes, mins))
            values[resource] = [*values.get(resource, (0, 0)), *limits]
        labels = status.quota.spec.labels if name != ROOT else {}
        labels = {key: value for key, value in labels.items() if is_users_key(key) and key not in _RELEASE_LABELS}
        found[keys.get(name, name)] = Levels(quota_path(keys.get(part, part) for part in names), values, labels)
    outside = _usage(held[NO_QUOTA], cards[NO_QUOTA], {})
    return found | {NO_QUOTA: Levels("/", {resource: [*usage, 0, 0] for resource, usage in outside.items()})}


def _held(cluster: Cluster, statuses: Mapping[str, QuotaStatus]) -> tuple[dict[str, Resources], dict[str, Resources]]:
    """The resources and the cards that pods on nodes hold, by the name of their quota."""
    # `PodRequestSum.quota` would not do: it is empty for a moment in a new row.
    tree = build_tree((status.quota for status in statuses.values()), cluster.config)
    held: dict[str, Resources] = defaultdict(dict)
    cards: dict[str, CardsByModel] = defaultdict(dict)
    rows = PodRequestSum.objects.filter(cluster=cluster).values_list("namespace", "quota_label", "sums")
    for namespace, label, text in rows.iterator():
        sums, quota = _decode_sums(text), tree.place((namespace, label)).quota
        name = quota if quota and quota in statuses else NO_QUOTA
        add_to(cards[name], sums.gpus.held)
        for demand in sums.plain:
            add_to(held[name], demand.used)
    return held, cards


def _with_cards(limits: Resources) -> Resources:
    """Adds the number of cards to a min or a max that has GPUs. Bytes of GPU memory are no number of cards."""
    named = {name: amount for name, amount in limits.items() if split(name)[0] != CARDS}
    if GPU_ALIASES.isdisjoint(named):
        return named
    return named | {CARDS: cards_of({name: amount for name, amount in named.items() if name != GPU_MEMORY})}


def _usage(held: Resources, cards: CardsByModel, mins: Resources) -> dict[str, list[float]]:
    """Own and borrowed usage by resource. The min in cards is spread over the models in proportion to their cards."""
    values = {}
    for resource, amount in (held | {CARDS: sum(cards.values())}).items():
        if amount > 0:
            own = min(amount, max(mins.get(resource, 0), 0))
            values[resource] = [_scaled(own, resource), _scaled(amount - own, resource)]
    for model, amount in cards.items():
        values[cards_of_model(model)] = [part * amount / sum(cards.values()) for part in values[CARDS]]
    return values


def _scaled(amount: int, resource: str) -> float:
    return amount / UNIT if resource == CARDS else scaled(amount, resource)
