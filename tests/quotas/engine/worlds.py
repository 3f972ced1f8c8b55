"""Engine states from manifests, and generated clusters for property tests."""

from hypothesis import settings
from hypothesis import strategies as st

from koordui.core.capabilities import KNOWN_RELEASES, MAIN
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.resources import format_resources
from koordui.core.scheduler_profiles import read_profiles
from noderesources.engine.scheduling.snapshot import snapshot_from
from quotas.engine.demand import demand_key, demand_of
from quotas.engine.enforcement import Enforcement
from quotas.engine.explanations import explain_planned
from quotas.engine.gangs import POD_GROUP
from quotas.engine.preview import compare
from quotas.engine.records import ELASTIC_QUOTA, quota_from
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import compute, compute_from, with_changes
from tests.builders import node, pod, quota

NOW = 1_800_000_000.0
GPU = "nvidia.com/gpu"
quick = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def read(kind, manifests):
    return [kind.read(manifest) for manifest in manifests if manifest["kind"] == kind.name]


def state_of(*manifests, cluster=100, **options):
    nodes = read(NODE, manifests) or [NODE.read(node("n", allocatable=cluster))]
    config = KoordinatorConfig().with_options(options)
    return compute_from(read(ELASTIC_QUOTA, manifests), read(POD, manifests), nodes, config, NOW)


def inputs_of(manifests, enforced=None, **options):
    """What the start engine needs, under the chart's scheduler configuration. `enforced` is a `Decorators`."""
    config, nodes, pods = KoordinatorConfig().with_options(options), read(NODE, manifests), read(POD, manifests)

    def fetch(keys, selection):
        return [one for one in pods if demand_key(one) in keys and bool(one.node) == (selection == "assigned")]

    return StartInputs(
        compute_from(read(ELASTIC_QUOTA, manifests), pods, nodes, config, NOW),
        snapshot_from(nodes, pods, {}, {}, [], {}, read_profiles(None, config.scheduler), config, NOW),
        {group.key: group for group in read(POD_GROUP, manifests)},
        fetch,
        NOW,
        enforcement=enforced and Enforcement(enforced, enforced.compute([], pods, nodes, config, NOW).demand),
    )


def explain_new(state, new, replicas=1):
    return explain_planned(state, with_changes(state, {}, [demand_of(new, replicas, state.config)]), [(new, replicas)])


def runtimes(state, resource="cpu"):
    return {
        name: format_resources(status.runtime)[resource] for name, status in state.statuses.items() if status.runtime
    }


def with_specs(state, specs):
    return [quota_from(name, specs[name]) if name in specs else old for name, old in state.tree.quotas.items()]


def preview(before, quotas, fetch, total=None):
    """The impact of replacing all the quotas and, if it is given, the cluster total."""
    after = compute(quotas, before.demand, before.total if total is None else total, before.config, before)
    return compare(before, after, fetch, NOW)


@st.composite
def clusters(draw):
    """The manifests of a valid quota tree with pods, and the scheduler's options."""

    def amounts(top):
        return {name: draw(st.integers(0, top[name])) for name in ("cpu", GPU)}

    def up_to(number):
        return {"cpu": number, GPU: number}

    unassigned, manifests, leaves = {None: up_to(40)}, [node("n", allocatable=up_to(draw(st.integers(1, 90))))], []
    for index in range(draw(st.integers(1, 7))):
        name, parent = f"q{index}", draw(st.sampled_from(list(unassigned)))
        low, is_parent = amounts(unassigned[parent]), draw(st.booleans())
        unassigned[parent] = {key: unassigned[parent][key] - low[key] for key in low}
        high = {key: low[key] + extra for key, extra in amounts(up_to(30)).items()}
        weight = amounts(up_to(5)) if draw(st.booleans()) else None
        lends = draw(st.booleans())
        manifests.append(quota(name, parent=parent, is_parent=is_parent, min=low, max=high, weight=weight, lends=lends))
        if is_parent:
            unassigned[name] = low
        else:
            leaves.append(name)
    for index in range(draw(st.integers(1, 8)) if leaves else 0):
        where = {"quota": draw(st.sampled_from(leaves)), "node": draw(st.sampled_from([None, "n"]))}
        manifests.append(pod(f"p{index}", requests=amounts(up_to(15)), preemptible=draw(st.booleans()), **where))
    options = {
        "version": draw(st.sampled_from([*KNOWN_RELEASES, MAIN])),
        "enableCheckParentQuota": draw(st.booleans()),
        "enableMinQuotaScale": draw(st.booleans()),
        "enableRuntimeQuota": draw(st.sampled_from([True, True, True, False])),
    }
    return manifests, options


def uneven_cluster(random):
    """The manifests of quotas that limit different resources, with pods that request others too, and some options."""
    names = ["cpu", "memory", GPU]

    def some():
        return [name for name in names if random.random() < 0.7]

    def amounts(keys, low, high):
        return {key: random.randint(low, high) for key in keys}

    manifests, parents, leaves = [node("n", allocatable=amounts(names, 1, 90))], {}, [None]
    for index in range(random.randint(1, 8)):
        name, parent, is_parent = f"q{index}", random.choice([None, *parents]), random.random() < 0.4
        keys = parents[parent] if parent else {"cpu", *some()}
        weight = amounts(some(), 0, 5) if random.random() < 0.4 else None
        limits = {"min": amounts(sorted(keys), 0, 12), "max": amounts(sorted(keys), 12, 40), "weight": weight}
        manifests.append(quota(name, parent=parent, is_parent=is_parent, lends=random.random() < 0.7, **limits))
        if is_parent:
            parents[name] = keys
        else:
            leaves += [name] * 3
    for index in range(random.randint(1, 12)):
        where = {"quota": random.choice(leaves), "node": random.choice([None, "n"])}
        manifests.append(pod(f"p{index}", requests=amounts(some(), 0, 15), preemptible=random.random() < 0.8, **where))
    options = {
        "enableCheckParentQuota": random.random() < 0.3,
        "enableMinQuotaScale": random.random() < 0.7,
        "enableRuntimeQuota": random.random() < 0.85,
        "ElasticQuotaGuaranteeUsage": random.random() < 0.2,
    }
    return manifests, options
