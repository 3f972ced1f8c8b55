"""What schedules need to know about quotas: their amounts, the sums of their mins, and what the end of a loan does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from koordui.changes.operations import Document
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.grouping import grouped
from koordui.core.pods import request_of
from koordui.core.problems import Problem
from koordui.core.quantity import format_quantity, parse_quantity
from koordui.core.resources import Resources, add_to, format_resources, total
from quotas.changes.operations import spec_of, to_document
from quotas.changes.preview import SHOWN_QUOTAS, QuotaChangePreview
from quotas.engine import fields, gpu_field
from quotas.engine.amounts import excess_over, format_amounts
from quotas.engine.records import ROOT, Quota, quota_from
from quotas.engine.webhook import is_forced
from quotas.snapshot import Snapshot, exclude_terminating

_AMOUNT_FIELDS = ("min", "max", "shared_weight", "budgets")


def amounts(name: str, document: dict[str, Any]) -> dict[str, int]:
    shown = fields.spec_to_fields(name, spec_of(document))
    texts = {f"{side}.{key}": text for side in _AMOUNT_FIELDS for key, text in shown[side].items()}
    return {path: amount for path, text in texts.items() if isinstance(amount := fields.amount_at(path, text), int)}


def with_amounts(name: str, document: dict[str, Any], new: Mapping[str, int]) -> Document:
    patch: dict[str, dict[str, str]] = {}
    for path, amount in new.items():
        side, _, key = path.partition(".")
        patch.setdefault(side, {})[key] = format_quantity(amount, key)
    return to_document(fields.apply_unchecked_patch(name, spec_of(document), patch))


def gpu_groups(differences: Mapping[str, int]) -> Iterator[tuple[str, int, list[str]]]:
    """A side's GPU keys count as one amount if they all change by the same number of cards."""
    for side in gpu_field.SIDES:
        keys = {key: size for key in gpu_field.MEASURED_NAMES if (size := differences.get(f"{side}.{key}"))}
        cards = set(gpu_field.cards_by_name(keys).values())
        if len(keys) > 1 and len(cards) == 1 and 0 not in cards:
            yield f"{gpu_field.FIELD}.{side}", cards.pop(), [f"{side}.{key}" for key in keys]


def min_check(cluster: Cluster, bases: Mapping[str, Document]) -> Callable[[Mapping[str, Document]], Iterator[Problem]]:
    """Returns a check of whether the mins of some parent's children exceed its own, once these documents are stored."""

    def parsed(documents: Mapping[str, Document]) -> dict[str, Quota | None]:
        return {name: quota_from(name, spec_of(document)) if document else None for name, document in documents.items()}

    quotas = {quota.name: quota for quota in exclude_terminating(Snapshot(cluster).quotas)} | parsed(bases)
    children = grouped((quota.parent, quota) for quota in quotas.values() if quota)

    def check(documents: Mapping[str, Document]) -> Iterator[Problem]:
        edited = parsed(documents)
        for name in sorted({*edited, *(quota.parent for quota in edited.values() if quota)} - {ROOT}):
            parent = edited.get(name, quotas.get(name))
            written = [quota for quota in edited.values() if quota and quota.parent == name]
            if not parent or (written and all(map(is_forced, written))):
                continue
            below = [*written, *(quota for quota in children.get(name, ()) if quota.name not in edited)]
            for resource, amount in total(quota.min for quota in below).items():
                if amount > (available := parent.min.get(resource, 0)):
                    needed, has = format_amounts(resource, amount, available)
                    message = f"The {resource} mins below {name} would then add up to {needed}, but its min is {has}."
                    yield Problem("min_sum", name, f"min.{resource}", message, tuple(quota.name for quota in written))

    return check


class QuotaAtEnd(Struct):
    """One quota when a loan ends. REST returns this as it is."""

    quota: str
    runtime_during: dict[str, str]
    runtime_after: dict[str, str]
    used: dict[str, str]
    """What it uses now, and what the pods that start during the loan request."""
    started_pods: int
    excess: dict[str, str]
    """How far that is above what it may use after the end."""

    def rows(self) -> Iterator[tuple[str, int, int, int, int]]:
        """For the page: each resource that the end affects, with the four amounts above."""
        sides = (self.runtime_during, self.runtime_after, self.used, self.excess)
        for resource in self.runtime_during | self.excess:
            during, after, used, excess = (parse_quantity(side.get(resource, 0)) for side in sides)
            if during != after or excess:
                yield resource, during, after, used, excess


class QuotaEnding(Struct):
    quotas: list[QuotaAtEnd]
    """The first quotas whose runtime changes at the end, beginning with those that are then over it."""
    revoking: bool


def ending(cluster: Cluster, start: QuotaChangePreview) -> QuotaEnding:
    """The end restores today's runtimes, while the pods that the start let in are still running.

    `start` holds only what its reader may see, so the result does too.
    """
    started = {key: workload.quota for workload in start.started for key in workload.pods}
    started |= {pod.pod: pod.quota for pod in start.only_admitted()}
    requests: dict[str | None, Resources] = {}
    for key, pod in PODS.records(cluster, started).items() if started else ():
        add_to(requests.setdefault(started[key], {}), request_of(pod, cluster.config))
    counts, state, found = grouped((quota, key) for key, quota in started.items()), Snapshot(cluster).state, []
    for quota in start.quotas:
        if not (quota.after and (status := state.statuses.get(quota.name))) or status.quota.is_parent:
            continue
        used = total([status.used, {k: v for k, v in requests.get(quota.name, {}).items() if k in status.quota.max}])
        amounts_at_end = (status.runtime, used, excess_over(used, state.limit(status)))
        after, held, excess = map(format_resources, amounts_at_end)
        at_end = QuotaAtEnd(quota.name, quota.after.runtime, after, held, len(counts.get(quota.name, ())), excess)
        found += [at_end] if any(at_end.rows()) else []
    return QuotaEnding(sorted(found, key=lambda quota: not quota.excess)[:SHOWN_QUOTAS], start.revoking)
