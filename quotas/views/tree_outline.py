"""The shape of the tree that a user sees, and which of its rows a page shows."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
from django.db.models import ExpressionWrapper, F, QuerySet, TextField
from msgspec import Struct

from koordui.core.resources import Resources
from koordui.core.units import by_importance
from quotas.engine.records import ROOT
from quotas.models import Quota
from quotas.scope import parents_first

OPEN_ROWS = 60
"""Levels start open for as long as they add up to no more rows than this."""


class _Limits(Struct, gc=False):
    min: Resources = {}
    max: Resources = {}


class Sizes(Struct, gc=False):
    """The few of a quota's figures that are needed of every quota. Decoding skips the rest."""

    quota: _Limits
    used: Resources
    runtime: Resources


_decode_sizes = msgspec.json.Decoder(Sizes).decode


@dataclass
class Line:
    name: str
    level: int
    children: int
    open: bool
    match: bool


class Outline:
    def __init__(self, rows: QuerySet[Quota]) -> None:
        text = ExpressionWrapper(F("status"), output_field=TextField())
        # The root only sums up the others, so it is shown just if something is wrong with it.
        found = rows.exclude(name=ROOT, defective=False).values_list("path", "name", text)
        self.sizes: dict[str, Sizes] = {}
        self.parents: dict[str, str] = {}
        """The tops have an empty parent."""
        self.children: dict[str, list[str]] = {"": []}
        self.levels: dict[str, int] = {}
        for path, name, figures in sorted(found, key=lambda row: parents_first(row[0])):
            above = path.rsplit("/", 3)[-3]
            parent = self.parents[name] = above if above in self.sizes else ""
            self.children.setdefault(parent, []).append(name)
            self.levels[name] = self.levels.get(parent, -1) + 1
            self.sizes[name] = _decode_sizes(figures)

    def resources(self) -> list[str]:
        return by_importance({resource for sizes in self.sizes.values() for resource in sizes.quota.max})

    def open_levels(self) -> int:
        counts, rows = Counter(self.levels.values()), 0
        for level in sorted(counts):
            if (rows := rows + counts[level]) > OPEN_ROWS:
                return max(level - 1, 0)
        return len(counts)

    def lines(self, open_levels: int, toggled: Collection[str], matches: set[str] | None) -> list[Line]:
        """With `matches`, only those and their ancestors."""
        kept = self.sizes.keys() if matches is None else self._with_ancestors(matches)
        lines, opened = [], {""}
        for name, level in self.levels.items():
            if name in kept and self.parents[name] in opened:
                children = sum(child in kept for child in self.children.get(name, ()))
                if is_open := (level < open_levels) != (name in toggled):
                    opened.add(name)
                lines.append(Line(name, level, children, is_open, matches is None or name in matches))
        return lines

    def _with_ancestors(self, names: set[str]) -> set[str]:
        kept: set[str] = set()
        for name in names & self.parents.keys():
            while name and name not in kept:
                kept.add(name)
                name = self.parents[name]
        return kept
