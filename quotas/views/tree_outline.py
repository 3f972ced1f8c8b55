"""The shape of the tree that a user sees, and which of its rows are expanded."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from koordui.core.units import by_importance
from noderesources.engine.cards import CARD_NAMES
from quotas.engine.records import ROOT
from quotas.engine.tree import children_by_parent, depth_first, with_ancestors
from quotas.filters import QuotaFilter
from quotas.forms.tree import TreeOptionsForm
from quotas.models import STATUS_JSON, QuotaQuerySet, QuotaSizes

MAX_OPEN_ROWS = 60
"""When the page opens, it expands as many levels as fit in this number of rows."""
_decode_sizes = msgspec.json.Decoder(QuotaSizes).decode


@dataclass
class OutlineRow:
    name: str
    level: int
    child_count: int = 0
    """Zero if the row cannot be expanded or collapsed."""
    expanded: bool = True
    matches: bool = True
    """False for an ancestor that is shown only because a quota below it matches the filter."""


class Outline:
    def __init__(self, quotas: QuotaQuerySet) -> None:
        # The root only sums up the other quotas, so it is shown only if it has a defect.
        rows = list(quotas.exclude(name=ROOT, defective=False).values_list("name", "path", STATUS_JSON))
        self.sizes = {name: _decode_sizes(text) for name, _, text in rows}
        parents = {name: path.rsplit("/", 3)[-3] for name, path, _ in rows}
        self.parents = {name: parent if parent in parents else "" for name, parent in parents.items()}
        """The parent is "" for a quota at the top of what is shown."""
        self.children = children_by_parent(self.parents)
        self.levels = depth_first("", self.children, -1)
        del self.levels[""]

    def resources(self) -> list[str]:
        return by_importance({resource for sizes in self.sizes.values() for resource in sizes.quota.max})

    def default_resources(self) -> list[str]:
        """The same, for choosing the one to show first. A max has several GPU names, and pods use only some."""
        used = {resource for sizes in self.sizes.values() for resource, amount in sizes.used.items() if amount}
        return sorted(self.resources(), key=lambda name: name in CARD_NAMES and name not in used)

    def rows_for(self, filters: QuotaFilter, options: TreeOptionsForm) -> list[OutlineRow]:
        """The rows that a page's query string asks for."""
        if filters.applied:
            return self.matching_rows(set(filters.qs.values_list("name", flat=True)))
        return self.rows(options.value("expand"), options.value("toggle"))

    def rows(self, expand: str, toggled: Collection[str]) -> list[OutlineRow]:
        """`expand` is "all", "none", or empty for the default. The quotas in `toggled` do the opposite."""
        open_levels = {"all": len(self.levels), "none": 0, "": self._default_open_levels()}[expand]
        rows, expanded = [], {""}
        for name, level in self.levels.items():
            if self.parents[name] in expanded:
                if (level < open_levels) != (name in toggled):
                    expanded.add(name)
                rows.append(OutlineRow(name, level, len(self.children.get(name, ())), name in expanded))
        return rows

    def matching_rows(self, names: set[str]) -> list[OutlineRow]:
        """These quotas and their ancestors. Nothing is collapsed, so no match can be hidden."""
        shown = names | with_ancestors(names, self.parents)
        return [OutlineRow(name, level, matches=name in names) for name, level in self.levels.items() if name in shown]

    def _default_open_levels(self) -> int:
        counts, rows = Counter(self.levels.values()), 0
        for level in sorted(counts):
            if (rows := rows + counts[level]) > MAX_OPEN_ROWS:
                return max(level - 1, 0)
        return len(counts)
