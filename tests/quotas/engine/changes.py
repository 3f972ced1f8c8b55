"""Specs, random trees and a step-by-step replay, for the tests of the write side."""

import json

import pytest
from msgspec.structs import replace

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Invalid
from quotas.engine import records
from quotas.engine.plan import plan_change
from quotas.engine.records import ROOT, Spec, quota_from
from quotas.engine.webhook import PodLocations, QuotaTopology, WebhookRules, with_defaults

PLAIN = KoordinatorConfig()
KEY_GATE = KoordinatorConfig(enable_update_resource_key=True)
NO_PODS = PodLocations()
ROOMY = {"cpu": 100, "memory": "100Gi"}


def leaf(parent=ROOT, *, max=ROOMY, namespaces=(), labels=(), annotations=(), namespace="quotas", **min):
    annotations = dict(annotations) | ({records.NAMESPACES: json.dumps(list(namespaces))} if namespaces else {})
    return Spec(namespace, min, max, {records.PARENT: parent, **dict(labels)}, annotations)


def group(parent=ROOT, *, labels=(), **fields):
    return leaf(parent, labels={records.IS_PARENT: "true", **dict(labels)}, **fields)


def stored(specs):
    return [quota_from(name, spec) for name, spec in specs.items()]


def refusal(specs, name, spec, config=PLAIN, occupied=NO_PODS):
    """The first problem with one request, judged on a freshly built index."""
    topology = QuotaTopology(stored(specs))
    after = spec and quota_from(name, spec)
    return next(WebhookRules(topology, occupied, config).step(topology.put(name, after), after), None)


def planned(specs, change, config=PLAIN, occupied=NO_PODS):
    """The steps of a change, after checking that each passes, that none parks a quota, and where they end."""
    plan = plan_change(stored(specs), change, occupied, config)
    final = {quota.name: quota.spec for quota in plan.quotas}
    state = dict(specs)
    for step in plan.steps:
        assert state.get(step.name) == step.before
        assert refusal(state, step.name, step.after, config, occupied) is None
        if step.after is None:
            del state[step.name]
            continue
        state[step.name] = step.after
        ends = [end[step.name].labels for end in (specs, final) if step.name in end]
        for label in (records.PARENT, records.ALLOW_FORCE_UPDATE, records.IS_ROOT):
            assert step.after.labels.get(label) in [labels.get(label) for labels in ends]
    assert state == final
    return plan.steps


def errors(specs, change, config=PLAIN, occupied=NO_PODS):
    with pytest.raises(Invalid) as raised:
        plan_change(stored(specs), change, occupied, config)
    return raised.value.problems


def random_write(random, specs, names, force=False):
    """One request, which often passes and often just fails: small numbers, few names."""
    name = random.choice(names)
    old = specs.get(name)
    if old and random.random() < 0.12:
        return name, None
    parents = [other for other, spec in specs.items() if spec.labels.get(records.IS_PARENT) == "true"]
    spec = old or (group if random.random() < 0.6 else leaf)(random.choice([ROOT, *parents, *parents]))
    if not old and (parent := specs.get(spec.labels[records.PARENT])):
        spec = replace(spec, max=parent.max)
    for _ in range(random.randint(1, 3)):
        key, kind = random.choice(["cpu", "cpu", "memory", "gpu"]), random.randrange(12)
        if kind < 5:
            top = 12 if spec.labels[records.PARENT] == ROOT else 6
            spec = replace(spec, min={k: random.randint(0, top) for k in spec.max if random.random() < 0.9})
        elif kind < 8:
            spec = replace(spec, labels=spec.labels | {records.PARENT: random.choice([ROOT, *parents, *parents])})
        elif kind == 8:
            most = {k: v for k, v in spec.max.items() if k != key} if key in spec.max else spec.max | {key: 100}
            spec = replace(spec, max=most, min={k: v for k, v in spec.min.items() if k in most})
        elif kind == 9:
            spec = replace(spec, labels=spec.labels | {records.IS_PARENT: random.choice(["true", "false"])})
        elif kind == 10:
            namespaces = json.dumps(random.sample(["x", "y", "z"], random.randint(0, 2)))
            spec = replace(spec, annotations=spec.annotations | {records.NAMESPACES: namespaces})
        elif force:
            spec = replace(spec, labels=spec.labels | {records.ALLOW_FORCE_UPDATE: random.choice(["true", "false"])})
    return name, spec if old else with_defaults(
        QuotaTopology(stored(specs)), quota_from(name, spec), PLAIN.manager
    ).spec


def random_walk(random, specs, tries, config, *, names="abcdefgh", once=False, force=False):
    """The state after those of some random requests that pass."""
    specs, names = dict(specs), list(names)
    for _ in range(tries):
        name, spec = random_write(random, specs, names, force)
        if refusal(specs, name, spec, config) is None:
            specs = {other: kept for other, kept in (specs | {name: spec}).items() if kept}
            if once and len(names) == 1:
                break
            if once:
                names.remove(name)
    return specs


def difference(before, after):
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def full_tree(random, names="abcdefgh", drop_keys=False):
    """A valid tree in which parents have little or no min to spare."""
    names = random.sample(list(names), random.randint(len(names) // 2, len(names)))
    specs, spare, namespaces = {}, {}, random.sample("uvwxyz", 6)
    for name in names:
        parent = random.choice(list(spare)) if spare and random.random() < 0.9 else ROOT
        room = spare.get(parent, {"cpu": 30, "memory": 30})
        keys = specs[parent].max if parent in specs else ROOMY
        most = {key: 100 for key in keys if not drop_keys or random.random() < 0.85}
        least = {
            k: random.choice([v, random.randint(0, v)]) for k, v in room.items() if k in most and random.random() < 0.95
        }
        room.update({key: room[key] - amount for key, amount in least.items()})
        make = group if random.random() < 0.6 else leaf
        own = [namespaces.pop()] if namespaces else []
        weights = {records.SHARED_WEIGHT: json.dumps(most)}
        specs[name] = make(parent, max=most, namespaces=own, annotations=weights, **least)
        if make is group:
            spare[name] = dict(least)
    return specs
