"""The simulation keeps columns, counts and windows of nodes. This model keeps only a list of pods, and recounts."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from koordui.core.quantity import UNIT
from noderesources.engine.scheduling import search
from tests.noderesources.scheduling.scene import (
    GPU,
    HOST,
    away,
    cluster,
    device,
    near,
    node,
    pod,
    requiring,
    reservation,
    spread,
    term,
)

APPS = ("web", "db", "mine")


def random_node(rng, name):
    labels = {"pool": rng.choice("xy")} | ({"zone": rng.choice("abc")} if rng.random() < 0.9 else {})
    offers = {"cpu": rng.choice((4, 8)), "pods": rng.choice((3, 110)), GPU: rng.choice((0, 4))}
    taints = ["team=ml:NoSchedule"] * (rng.random() < 0.2)
    return node(name, offers, labels=labels, taints=taints, cordoned=rng.random() < 0.1)


def random_pod(rng, **fields):
    def terms(chance):
        return [term(rng.choice((HOST, "zone")), rng.choice(APPS)) for _ in range(2) if rng.random() < chance]

    app, pool = rng.choice(APPS), rng.choice("xy")
    policies = {"nodeTaintsPolicy": rng.choice(("Honor", "Ignore")), "minDomains": rng.choice((1, 1, 3))}
    constraints = [
        spread(key, rng.randint(1, 2), **policies) | term(key, app) for key in (HOST, "zone") if rng.random() < 0.2
    ]
    return pod(
        {"cpu": rng.randint(0, 3), GPU: rng.choice((0, 0, 1, 2)) * (not fields)},
        namespace=rng.choice(("apps", "apps", "other")),
        labels={"app": app},
        ports=[{"hostPort": 80}] * (rng.random() < 0.15),
        tolerations=[{"key": "team", "operator": "Exists"}] * (rng.random() < 0.5),
        nodeSelector={"pool": pool} if rng.random() < 0.2 else {},
        affinity=near(*terms(0.1))
        | away(*terms(0.08))
        | (requiring([("pool", "NotIn", pool)]) if rng.random() < 0.1 else {}),
        topologySpreadConstraints=constraints,
        **fields,
    )


def selects(affinity_term, other):
    return other.namespace in affinity_term.namespaces and affinity_term.label_selector.matches(other.labels)


def is_selected(new, candidate):
    excluded = new.node_affinity.node_selector_terms[0].match_expressions[0].values if new.node_affinity else ()
    return new.node_selector.items() <= candidate.labels.items() and candidate.labels["pool"] not in excluded


def breaks_spread(new, candidate, nodes, bound, constraint):
    key = constraint.topology_key
    if key not in candidate.labels:
        return True
    included = [
        other
        for other in nodes.values()
        if all(each.topology_key in other.labels for each in new.spread)
        and is_selected(new, other)
        and not (constraint.honor_taints and other.taints and not new.tolerations)
    ]
    counts = Counter({other.labels[key]: 0 for other in included})
    for other in bound:
        counted = other.namespace == new.namespace and constraint.label_selector.matches(other.labels)
        if counted and nodes[other.node] in included:
            counts[nodes[other.node].labels[key]] += 1
    fewest = min(counts.values()) if len(counts) >= constraint.min_domains else 0
    return counts[candidate.labels[key]] + 1 - fewest > constraint.max_skew


def breaks_affinity(new, candidate, nodes, bound):
    def beside(other, key):
        return key in candidate.labels and nodes[other.node].labels.get(key) == candidate.labels[key]

    if any(
        selects(each, other) and beside(other, each.topology_key) for other in bound for each in new.pod_anti_affinity
    ):
        return True
    if any(
        selects(each, new) and beside(other, each.topology_key) for other in bound for each in other.pod_anti_affinity
    ):
        return True
    keys = [each.topology_key for each in new.pod_affinity]
    wanted = [other for other in bound if all(selects(each, other) for each in new.pod_affinity)]
    if all(any(beside(other, key) for other in wanted) for key in keys):
        return False
    is_first = not any(key in nodes[other.node].labels for other in wanted for key in keys)
    return not (
        is_first and all(selects(each, new) for each in new.pod_affinity) and candidate.labels.keys() >= {*keys}
    )


def rejection(new, candidate, nodes, bound):
    """The first filter that rejects the node, or None."""
    here = [other for other in bound if other.node == candidate.name]
    short = (len(here) + 1) * UNIT > candidate.allocatable["pods"] or any(
        amount and sum(other.request.containers[name] for other in [new, *here]) > candidate.allocatable[name]
        for name, amount in new.request.containers.items()
    )
    checks = {
        "cordoned": candidate.cordoned,
        "taint": candidate.taints and not new.tolerations,
        "selector": not is_selected(new, candidate),
        "ports": new.host_ports and any(other.host_ports for other in here),
        "resources": short,
        "spread": any(breaks_spread(new, candidate, nodes, bound, constraint) for constraint in new.spread),
        "pod_affinity": breaks_affinity(new, candidate, nodes, bound),
    }
    return next((code for code, rejects in checks.items() if rejects), None)


def random_scene(rng):
    nodes = {name: random_node(rng, name) for name in "abcdefghij"[: rng.randint(1, 10)]}
    existing = [random_pod(rng, name=f"old-{number}", on=rng.choice(list(nodes))) for number in range(len(nodes))]
    devices = [device(name, 4) for name, record in nodes.items() if record.allocatable[GPU]]
    return nodes, existing, devices, [random_pod(rng) for _ in range(4)]


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    """With these, ten nodes are a large cluster."""
    monkeypatch.setattr(search, "_WINDOW", 2)
    monkeypatch.setattr(search, "_RENEW_EVERY", 3)


@pytest.mark.parametrize("seed", range(60))
def test_every_answer_is_that_of_the_model(seed):
    rng = random.Random(seed)
    nodes, existing, devices, replicas = random_scene(rng)
    simulation, bound, checkpoints = cluster(nodes.values(), existing, devices=devices), list(existing), []
    for _ in range(40):
        new, old, action = rng.choice(replicas), rng.choice(existing), rng.random()
        codes = {name: rejection(new, candidate, nodes, bound) for name, candidate in nodes.items()}
        feasible = [name for name, code in codes.items() if code is None]
        assert simulation.feasible_nodes(new) == feasible == [name for name in nodes if simulation.fits(new, name)]
        steps = [step for step in simulation.diagnose(new).filters if step.rejected]
        assert Counter(step.code for step in steps for _ in range(step.rejected)) == Counter(
            filter(None, codes.values())
        )
        assert all(step.message.endswith(".") for step in steps)
        if action < 0.65:
            assignment = simulation.place(new)
            assert assignment.node in feasible if feasible else assignment is None
            bound += [replace(new, node=assignment.node)] if assignment else []
        elif action < 0.85 and old in bound:
            simulation.evict(old)
            bound.remove(old)
        elif action < 0.85:
            simulation.restore(old)
            bound.append(old)
        elif action < 0.93 or not checkpoints:
            checkpoints.append((simulation.checkpoint(), list(bound)))
        else:
            checkpoint, bound = checkpoints.pop()
            simulation.rollback(checkpoint)


@pytest.mark.parametrize("seed", range(40))
def test_with_reservations_a_simulation_agrees_with_a_new_one_of_the_same_pods(seed):
    rng = random.Random(seed)
    nodes, existing, devices, replicas = random_scene(rng)
    reservations = [
        reservation(
            f"r{number}",
            rng.choice(list(nodes)),
            {"cpu": rng.randint(1, 4)},
            allocateOnce=rng.random() < 0.5,
            allocatePolicy=rng.choice(("Aligned", "Restricted")),
            template={"metadata": {"namespace": "apps", "labels": {"app": "mine"}}, "spec": {"affinity": away(term())}},
        )
        for number in range(4)
    ]
    simulation, bound = cluster(nodes.values(), existing, devices=devices, reservations=reservations), list(existing)
    untouched = [simulation.feasible_nodes(new) for new in replicas]
    for number in range(20):
        new = rng.choice(replicas)
        feasible = cluster(nodes.values(), bound, devices=devices, reservations=reservations).feasible_nodes(new)
        assert simulation.feasible_nodes(new) == feasible
        assignment = simulation.place(new)
        assert assignment.node in feasible if feasible else assignment is None
        if assignment:
            bound.append(replace(new, name=str(number), node=assignment.node, annotations=assignment.annotations))
    simulation.rollback(0)
    assert [simulation.feasible_nodes(new) for new in replicas] == untouched


@pytest.mark.parametrize("seed", range(40))
def test_every_node_that_evictions_would_free_is_a_candidate(seed):
    rng = random.Random(seed)
    nodes, existing, devices, replicas = random_scene(rng)
    simulation = cluster(nodes.values(), existing, devices=devices)
    for new in (replace(replica, priority=1, pod_affinity=()) for replica in replicas):
        freed = {
            name
            for name in {old.node for old in existing}
            if not rejection(new, nodes[name], nodes, [old for old in existing if old.node != name])
        }
        assert freed <= set(simulation.preemption_candidates(new))
