"""Quotas sized from the pods that were laid out, so that the demo shows the same situations at every size and seed."""

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from koordui.core.koordinator_config import UNLIMITED_MAX
from koordui.core.quantity import UNIT
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, Resources, add_to, format_resources, mask, total
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.layout import CARDS, FORBIDDEN_MODEL, GANG_MEMBERS, GI, LENT_CARDS, Layout
from koordui.sandbox.demo.nodes import compact
from koordui.sandbox.demo.teams import Team
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, Manifest, manifest
from quotas.engine import records
from quotas.engine.records import DEFAULT, ROOT, SYSTEM

_STEPS = {"cpu": UNIT, "memory": 4 * GI, CARDS: UNIT, BATCH_CPU: 1000 * UNIT, BATCH_MEMORY: 4 * GI}
_EXTRA_KEYS = {"research": (CARDS,), "product": (CARDS,), "data": (BATCH_CPU, BATCH_MEMORY)}
_GANG_ROOM = 2
"""How many of the gang's pods its quota has room for."""


@dataclass
class QuotaSizing:
    """The amounts of one team's quota."""

    used: Resources = field(default_factory=dict)
    pending: Resources = field(default_factory=dict)
    min: Resources = field(default_factory=dict)
    max: Resources = field(default_factory=dict)
    cards: Counter[str] = field(default_factory=Counter)
    """Its budget of each GPU model."""


def _group_of(name: str) -> str:
    return next(team.parent for team in teams.FIXED_TEAMS if team.name == name)


def _scaled(resources: Resources, factor: float) -> Resources:
    return {name: math.ceil(amount * factor / _STEPS[name]) * _STEPS[name] for name, amount in resources.items()}


class QuotaPlan:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.shares: dict[str, QuotaSizing] = defaultdict(QuotaSizing)
        self._random = random.Random(layout.size.seed)
        for planned in layout.running():
            add_to(self.shares[planned.team.name].used, planned.request)
        for planned in layout.pending:
            add_to(self.shares[planned.team.name].pending, planned.request)
        for planned in itertools.chain(layout.running(), layout.pending):
            if planned.cards:
                self.shares[planned.team.name].cards[planned.gpu_model] += len(planned.cards)
        keys: dict[str, tuple[str, ...]] = {ROOT: ("cpu", "memory")}
        for team in layout.teams:
            keys[team.name] = keys[team.parent] + _EXTRA_KEYS.get(team.name, ())
            if not team.is_parent:
                self._size_leaf(self.shares[team.name], keys[team.name])
        self._set_up_examples()
        for team in reversed(layout.teams):
            share, parent = self.shares[team.name], self.shares[team.parent]
            if team.name == _group_of(teams.WAITING_LENDER):
                # The group cannot grow, so the lender can only get the cards that the borrower holds.
                share.max[CARDS] = share.min[CARDS]
            if team.name == _group_of(teams.KEEPS_ITS_MIN):
                # This group cannot grow either, so an idle min that is not lent holds back the other team.
                share.max["cpu"] = share.min["cpu"]
            add_to(parent.min, share.min)
            add_to(parent.max, share.max)
            parent.cards += share.cards

    def _size_leaf(self, share: QuotaSizing, keys: tuple[str, ...]) -> None:
        share.used = {name: share.used.get(name, 0) for name in keys}
        request = mask(total((share.used, share.pending)), keys)
        # The min of cards is exactly the request, since sharing them out can lose one to the scheduler's rounding.
        share.min = request | _scaled(mask(request, ("cpu", "memory")), self._random.uniform(1.02, 1.2))
        share.max = total((_scaled(share.min, self._random.choice((1.5, 2))), mask(_STEPS, ("cpu", "memory"))))
        share.cards.update(dict.fromkeys(share.cards, 2))

    def _set_up_examples(self) -> None:
        borrower, lender = self.shares[teams.BORROWER], self.shares[teams.LENDER]
        for name in "cpu", "memory":
            loan = borrower.min[name] - borrower.used[name] // (2 * _STEPS[name]) * _STEPS[name]
            borrower.min[name] -= loan
            lender.min[name] += loan
            lender.max[name] += loan

        over = self.shares[teams.OVER_LIMIT]
        # Its group has room for all that it requests, so that raising its own max is enough.
        self.shares[_group_of(teams.OVER_LIMIT)].max["cpu"] = over.min["cpu"]
        over.max["cpu"] = int(over.used["cpu"] * 0.8) // UNIT * UNIT or over.used["cpu"] // 2
        over.min["cpu"] = over.max["cpu"] // (2 * UNIT) * UNIT

        gang = self.shares[teams.GANG]
        gang.min[CARDS] = gang.max[CARDS] = gang.used[CARDS] + gang.pending[CARDS] * _GANG_ROOM // GANG_MEMBERS

        beyond = self.shares[teams.BEYOND_MIN]
        beyond.min["cpu"] = (beyond.used["cpu"] // UNIT + 2) * UNIT

        keeper = self.shares[teams.KEEPS_ITS_MIN]
        idle = self.shares[teams.NEEDS_MORE_MIN].min["cpu"] * 2 // (3 * UNIT) * UNIT
        keeper.min["cpu"] += idle
        keeper.max["cpu"] += idle

        self.shares[teams.GPU_BORROWER].min[CARDS] -= LENT_CARDS * UNIT

        if self.layout.size.enforced:
            self.shares[teams.LACKS_BUDGET].cards[FORBIDDEN_MODEL] = 0

        for name in {planned.team.name for planned in self.layout.pending if planned.waits_for == "quota"}:
            full = self.shares[name]
            full.min["cpu"] = full.max["cpu"] = (full.used["cpu"] // UNIT + 1) * UNIT

    def manifests(self) -> Iterator[Manifest]:
        """Parents first."""
        labels = {records.IS_PARENT: "true", records.ALLOW_LENT: "false", records.PARENT: ""}
        yield manifest("ElasticQuota", ROOT, KOORDINATOR_NAMESPACE, labels, spec={})
        for name in SYSTEM, DEFAULT:
            yield manifest(
                "ElasticQuota",
                name,
                KOORDINATOR_NAMESPACE,
                spec={"max": {"cpu": UNLIMITED_MAX, "memory": UNLIMITED_MAX}},
            )
        yield from map(self._manifest, self.layout.teams)

    def _manifest(self, team: Team) -> Manifest:
        share = self.shares[team.name]
        spec = {"min": format_resources(share.min), "max": format_resources(share.max)}
        labels = {records.PARENT: team.parent, records.IS_PARENT: compact(team.is_parent)}
        annotations = {records.SHARED_WEIGHT: compact(spec["max"])}
        if team.name in teams.COST_CENTRES:
            labels["cost-centre"] = teams.COST_CENTRES[team.name]
        if team.name == teams.KEEPS_ITS_MIN:
            labels[records.ALLOW_LENT] = "false"
        if team.name == teams.BORROWER:
            annotations[records.NAMESPACES] = compact([teams.BORROWER_STAGING])
        if share.cards:
            annotations[records.BUDGETS] = compact({model: str(share.cards[model]) for model in sorted(share.cards)})
        return manifest("ElasticQuota", team.name, team.namespace, labels, annotations, spec=spec)
