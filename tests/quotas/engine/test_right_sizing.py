"""Proposals and back-tests, against the webhook's rules and against computing the whole tree for each hour."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from koordui.core.capabilities import MAIN
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.quantity import MILLI, UNIT, format_quantity
from koordui.core.resources import total
from quotas.engine import right_sizing
from quotas.engine.back_test import Moment, Replay, Shortage, back_test
from quotas.engine.demand import Demand
from quotas.engine.gpu_field import GpuOffer, cards_in
from quotas.engine.records import BUILT_IN, DEFAULT, ELASTIC_QUOTA, ROOT, quota_from
from quotas.engine.right_sizing import Mover, propose, summed
from quotas.engine.status import compute
from quotas.engine.webhook import PodLocations, QuotaTopology, WebhookRules
from tests.builders import quota
from tests.quotas.engine.worlds import GPU, read

RATIO = "koordinator.sh/gpu-memory-ratio"


class World:
    """Siblings with random limits and demand, at the top level or under a parent that has a rival."""

    def __init__(self, seed, cards=False, rival=False):
        chance = self.chance = random.Random(seed)
        self.keys = {GPU: 1, RATIO: 100} if cards else {"cpu": 1}
        self.parent = "parent" if rival or chance.random() < 0.6 else None
        options = {"enableMinQuotaScale": chance.random() < 0.7, "version": chance.choice(["v1.8.0", MAIN])}
        self.config = KoordinatorConfig().with_options(options)
        self.names = [f"q{number}" for number in range(chance.randint(2, 6))]
        mins = {name: chance.choice([0, 1, 4, 9, 20, 40]) for name in self.names}
        manifests = [
            quota(
                name,
                parent=self.parent,
                min=self.limits(low),
                max=self.limits(low + chance.choice([0, 3, 30, 100])),
                weight=chance.choice([None, None, self.limits(chance.randint(0, 9))]),
                lends=chance.random() < 0.7,
            )
            for name, low in mins.items()
        ]
        promised = sum(mins.values())
        if self.parent:
            limits = {"min": self.limits(promised), "max": self.limits(promised + chance.choice([0, 10, 500]))}
            manifests.append(quota("parent", is_parent=True, lends=chance.random() < 0.8, **limits))
        if rival:
            manifests.append(quota("rival", min=self.limits(20), max=self.limits(200)))
        self.quotas = read(ELASTIC_QUOTA, manifests)
        size = max(promised + chance.choice([-5, 0, 0, 15]) + 20 * rival, 1)
        self.total = {key: size * each * UNIT for key, each in self.keys.items()}
        askers = {name: chance.choice([1, 5, 20, 50]) for name in (*self.names, "rival" if rival else DEFAULT)}
        grain = UNIT if cards else 250 * MILLI
        self.asked = [
            {
                name: {key: chance.randint(0, most * each * UNIT // grain) * grain for key, each in self.keys.items()}
                for name, most in askers.items()
            }
            for _ in range(20)
        ]
        self.keep = "busy" if seed % 2 else "peak"
        self.state = compute(self.quotas, [], self.total, self.config)

    def limits(self, amount):
        return {key: amount * each for key, each in self.keys.items()}

    def state_at(self, asked, quotas):
        demand = [Demand("work", name, 1, 1, request) for name, request in asked.items()]
        return compute(quotas, demand, self.total, self.config)

    def replay(self):
        members, hours = self.state.tree.children[self.parent or ROOT], []
        for asked in self.asked:
            statuses = self.state_at(asked, self.quotas).statuses
            parent, moments = statuses.get(self.parent), {}
            for key in self.keys:
                room = max(parent.runtime[key], parent.scaled_min[key]) if parent else self.total[key]
                demand = [statuses[name].child_request.get(key, 0) for name in members]
                moments[key] = Moment(room, demand, [0] * len(members))
            hours.append(moments)
        statuses = self.state.statuses
        return Replay(
            self.config, statuses.get(self.parent), [statuses[name] for name in members], hours, GPU in self.keys
        )

    def with_mins(self, mins):
        def edited(one):
            written = {key: format_quantity(amount, key) for key, amount in mins.get(one.name, {}).items()}
            return quota_from(one.name, replace(one.spec, min=one.spec.min | written))

        return list(map(edited, self.quotas))

    def whole_tree_shortages(self, mins):
        found, quotas = {name: Shortage() for name in self.names}, self.with_mins(mins)
        for asked in self.asked:
            statuses = self.state_at(asked, quotas).statuses
            for name in self.names:
                status = statuses[name]
                lacking = [
                    (min(asked[name][key], status.quota.max[key]) - status.runtime[key]) // each
                    for key, each in self.keys.items()
                ]
                if max(lacking) > 0:
                    found[name].hours += 1
                    found[name].amount += max(lacking)
        return found

    def proposal(self):
        siblings, movers, key = [self.state.statuses[name] for name in self.names], [], next(iter(self.keys))
        quotas = [status.quota for status in siblings]
        steps = right_sizing.card_steps(quotas, GpuOffer()) if key == GPU else right_sizing.resource_steps(key, quotas)
        for status in siblings:
            demand = sorted(asked[status.quota.name][key] for asked in self.asked)
            if (minimum := steps.min_of(status.quota)) is not None:
                children, pinned = (self.chance.choice([0, 0, 0, minimum // 2, minimum]) for _ in range(2))
                children_min = {name: children * each for name, each in self.keys.items()}
                movers.append(Mover(status, minimum, demand[9], demand[18], demand[19], pinned, children_min))
        return propose(self.replay(), movers, steps, self.keep), movers, steps


def by_name(replay, shortages):
    pairs = zip(replay.siblings, shortages, strict=True)
    return {status.quota.name: shortage for status, shortage in pairs if status.quota.name not in BUILT_IN}


@pytest.mark.parametrize("cards", [False, True])
def test_a_back_test_is_what_computing_the_whole_tree_gives(cards):
    short = 0
    for seed in range(60):
        world = World(seed, cards)
        replay, mins = world.replay(), world.proposal()[0].mins
        assert by_name(replay, back_test(replay, {})) == world.whole_tree_shortages({}), seed
        short += summed(back_test(replay, {})).hours
        # A parent that borrowed all that it asked for may have been able to borrow more, which is not recorded.
        if not world.parent or all(world.state.statuses[name].lends for name in mins):
            assert by_name(replay, back_test(replay, mins)) == world.whole_tree_shortages(mins), seed
    assert short > 500


def test_the_recorded_runtime_of_the_parent_stands_in_for_its_rivals():
    for seed in range(60):
        world = World(seed, rival=True)
        replay, mins = world.replay(), world.proposal()[0].mins
        assert by_name(replay, back_test(replay, {})) == world.whole_tree_shortages({}), seed
        assert summed(world.whole_tree_shortages(mins).values()).hours <= summed(back_test(replay, mins)).hours, seed


@pytest.mark.parametrize("cards", [False, True])
def test_a_proposal_keeps_the_sum_passes_the_webhook_and_is_no_worse(cards):
    outcomes = Counter()
    for seed in range(200):
        world = World(seed, cards)
        division, movers, steps = world.proposal()
        outcomes[division.outcome] += 1
        assert bool(division.mins) == (division.outcome == "proposed")
        if not division.mins:
            continue
        quotas = world.with_mins(division.mins)
        rules = WebhookRules(QuotaTopology(quotas), PodLocations(), world.config)
        assert total(one.min for one in quotas) == total(one.min for one in world.quotas)
        assert not [problem for pair in zip(world.quotas, quotas, strict=True) for problem in rules.step(*pair)]
        was, now = summed(division.before), summed(division.after)
        assert now.hours <= was.hours and now.amount <= was.amount * 1.001
        for mover in movers:
            new = steps.min_of(rules.topology.quotas[mover.status.quota.name])
            assert (new - mover.min) % steps.size == 0
            if new < mover.min:
                assert new >= getattr(mover, world.keep)
                assert new >= max(mover.busy, mover.non_preemptible_peak, min(mover.children_min.values()), steps.size)
            elif new > mover.min:
                assert new < (mover.busy if mover.status.lends else mover.typical) + steps.size
    assert outcomes["proposed"] > 30
    assert outcomes.keys() >= {"proposed", "worse", "nothing_idle", "nothing_wanted"}


def test_a_sibling_with_no_record_lends_nothing_and_stuck_pods_take_runtime():
    quotas = read(ELASTIC_QUOTA, [quota(name, min=10, max=20) for name in "ab"])
    state = compute(quotas, [], {"cpu": 20 * UNIT}, KoordinatorConfig())

    def missing(demand, stuck):
        hour = {"cpu": Moment(20 * UNIT, [15 * UNIT, demand], [0, stuck * UNIT])}
        found = back_test(Replay(state.config, None, [state.statuses[name] for name in "ab"], [hour]), {})
        return [shortage.amount / UNIT for shortage in found]

    assert (missing(0, 0), missing(None, 0), missing(0, 20)) == ([0, 0], [5, 0], [5, 0])


def test_a_quota_whose_gpu_keys_disagree_has_no_min_in_cards():
    maximum = {GPU: 8, RATIO: 800}
    mins = {
        "a": {GPU: 2, RATIO: 200},
        "b": {GPU: 1, RATIO: 100},
        "none": {},
        "odd": {GPU: 2, RATIO: 50},
        "half": {GPU: 2},
    }
    quotas = read(ELASTIC_QUOTA, [quota(name, min=low, max=maximum) for name, low in mins.items()])

    steps = right_sizing.card_steps(quotas, GpuOffer())

    assert cards_in(steps.keys, "min") == UNIT
    assert list(map(steps.min_of, quotas)) == [2 * UNIT, UNIT, 0, None, None]
