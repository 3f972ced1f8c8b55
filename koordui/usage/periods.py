"""Reads what quotas held between two samples. It is the only way from a request to `QuotaVersion`s and their totals."""

from collections.abc import Collection, Iterable
from datetime import datetime
from functools import cached_property

import msgspec
from django.db.models import Q
from msgspec import Struct

from koordui.accounts.access import Access
from koordui.accounts.models import QuotaIdentity, Role
from koordui.cluster.models import Cluster
from koordui.usage import quota_totals
from koordui.usage.models import InheritedLabels, QuotaVersion, ResourceTotals, SampleTime
from koordui.usage.quota_levels import NO_QUOTA
from koordui.usage.quota_totals import TotalsByVersion
from koordui.usage.running_totals import to_datetime

Path = tuple[str, ...]
"""The identity keys of a quota's ancestors that the reader may see, from the top down, and then its own."""

_decode_labels = msgspec.json.Decoder(InheritedLabels).decode


class VisibleVersion(Struct, gc=False):
    """What the reader may know of a `QuotaVersion`."""

    path: Path
    hidden_ancestors: int
    stored_labels: str
    first_minute: int
    last_minute: int | None

    @property
    def labels(self) -> dict[str, str]:
        """Without those that come from an ancestor that the reader may not see."""
        inherited = _decode_labels(self.stored_labels or "{}")
        return {label: value for label, (value, source) in inherited.items() if source in self.path}


def quota_name(path: Path) -> str:
    return QuotaIdentity.name_in(path[-1])


def parent_name(path: Path) -> str:
    return QuotaIdentity.name_in(path[-2]) if len(path) > 1 else ""


def parents_first(paths: Iterable[Path]) -> list[Path]:
    """Each quota is followed by its subtree, and the pods outside any quota come last."""
    return sorted(paths, key=lambda path: (path[0] == NO_QUOTA, path))


class Period:
    """A user with a role on a subtree sees each quota for the time that it was in that subtree."""

    def __init__(self, access: Access, cluster: Cluster, start: SampleTime, end: SampleTime) -> None:
        self.cluster, self.start, self.end = cluster, start, end
        self._granted = None if access.has(Role.VIEWER, cluster) else access.subtree_keys(Role.VIEWER, cluster)
        self.versions: dict[int, VisibleVersion] = {}
        self._final: dict[str, list[tuple[int, int, quota_totals.Measures]]] = {}
        """By resource: the id, the last minute and the totals of each version that has ended."""
        self._latest_paths: dict[str, Path] = {}
        rows = QuotaVersion.objects.filter(Q(last_minute=None) | Q(last_minute__gt=start.minute), cluster=cluster)
        columns = ("pk", "path", "labels", "first_minute", "last_minute", "final")
        for pk, stored_path, labels, first, last, final in rows.order_by("pk").values_list(*columns):
            keys = tuple(stored_path.split("/")[1:-1]) or (NO_QUOTA,)
            path = self._latest_paths[keys[-1]] = keys if self._granted is None else self._visible_part(keys)
            if path and first <= end.minute:
                self.versions[pk] = VisibleVersion(path, len(keys) - len(path), labels, first, last)
                for resource, measures in final.items() if final and last is not None else ():
                    self._final.setdefault(resource, []).append((pk, last, measures))

    def _visible_part(self, keys: Path) -> Path:
        return next((keys[index:] for index, key in enumerate(keys) if key in (self._granted or ())), ())

    @cached_property
    def resources(self) -> Collection[str]:
        """All that any quota had by the end, so do not show one without finding it in `totals`."""
        stored = ResourceTotals.objects.filter(sample=self.end.pk).values_list("resource", flat=True)
        return {*stored, *self._final}

    def totals(self, sample: SampleTime, resource: str) -> TotalsByVersion:
        rows = ResourceTotals.objects.filter(sample=sample.pk, resource=resource)
        totals = rows.by_resource().get(resource, {}) if sample.pk else {}
        totals.update((pk, final) for pk, last, final in self._final.get(resource, ()) if last <= sample.minute)
        return {pk: totals[pk] for pk in self.versions if pk in totals}

    @property
    def migrated_until(self) -> datetime | None:
        """Up to then, the period's history is from a release that recorded neither labels nor GPU models."""
        ends = [version.last_minute or 0 for version in self.versions.values() if not version.stored_labels]
        return to_datetime(min(max(ends), self.end.minute)) if ends else None

    def has_moved(self, path: Path) -> bool:
        """Whether the quota, or an ancestor of it, has since been given another parent."""
        return self._latest_paths.get(path[-1], path) != path

    def is_deleted(self, path: Path) -> bool:
        """What became of a quota after it moved is not said, since the reader may not see its new place."""
        return path[-1] in self._deleted_keys and not self.has_moved(path)

    @cached_property
    def _deleted_keys(self) -> set[str]:
        ended = QuotaIdentity.objects.filter(cluster=self.cluster).exclude(current=True, deleted=None)
        return set(ended.values_list("key", flat=True))
