"""Where the scheduler and the webhooks of v1.5, v1.6 and v1.7 differ from those of v1.8."""

from random import Random

import pytest
from msgspec.structs import replace

from koordui.core.capabilities import KNOWN_RELEASES, MAIN, release_of
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.core.resources import format_resources, total
from koordui.core.scheduler_profiles import SCHEDULER, SCHEDULER_LABEL, read_profiles
from quotas.engine import records
from quotas.engine.admission import admit
from quotas.engine.assessment import unread_annotations
from quotas.engine.demand import demand_of, is_pending, sum_demand
from quotas.engine.explanations import explain
from quotas.engine.plan import plan_change
from quotas.engine.records import ELASTIC_QUOTA, Observed, quota_from
from quotas.engine.start.scheduler import start_of
from quotas.engine.status import compute, recompute_lineage, with_changes
from quotas.engine.webhook import QuotaTopology, WebhookRules
from quotas.engine.workloads import group_pods
from tests.builders import node, pod, quota
from tests.quotas.engine.changes import NO_PODS, group, leaf, refusal
from tests.quotas.engine.worlds import GPU, NOW, inputs_of, read, runtimes, state_of, uneven_cluster

BIG = {"cpu": 100, "memory": "100Gi", GPU: 8, "pods": 100}


def admitted(version, *manifests, **options):
    """Whether the quota admits the last of the manifests."""
    state = state_of(*manifests, cluster=BIG, version=version, **options)
    return admit(state, POD.read(manifests[-1])).admitted


def start(version, *manifests, **options):
    (workload,) = group_pods(filter(is_pending, read(POD, manifests)))
    return start_of(inputs_of(manifests, version=version, **options), workload)


@pytest.mark.parametrize(("version", "cores"), [("v1.7", "1"), ("v1.8", "6")])
def test_pod_level_requests_count_from_v1_8(version, cores):
    big = pod("p", quota="a", requests=1, spec={"resources": {"requests": {"cpu": "6"}}})
    assert runtimes(state_of(quota("a", max=10), big, version=version)) == {"a": cores}


@pytest.mark.parametrize(("version", "used"), [("v1.5", {"cpu": "1", GPU: "2"}), ("v1.6", {"cpu": "1"})])
def test_v1_5_counts_resources_that_the_max_does_not_name(version, used):
    state = state_of(quota("a", max=10), pod("p", quota="a", requests={"cpu": 1, GPU: 2}, node="n"), version=version)
    assert format_resources(state.statuses["a"].used) == used


def test_in_v1_5_a_quota_that_is_over_on_gpus_still_admits_a_pod_without_any():
    over = quota("a", max={"cpu": 10, GPU: 1}), pod("running", quota="a", requests={GPU: 2}, node="n")
    assert admitted("v1.5", *over, pod("p", quota="a", requests=1))
    assert not admitted("v1.6", *over, pod("p", quota="a", requests=1))


def test_v1_5_refuses_a_resource_that_only_a_sibling_limits_unless_the_weight_names_it():
    other, wanting = quota("b", max={"cpu": 10, GPU: 4}), pod("p", quota="a", requests={GPU: 1})
    assert admitted("v1.6", quota("a", max=10), other, wanting)
    assert admitted("v1.5", quota("a", max=10), wanting)
    assert admitted("v1.5", quota("a", max=10, weight={"cpu": 1, GPU: 1}), other, wanting)
    state = state_of(quota("a", max=10), other, wanting, cluster=BIG, version="v1.5")
    (cause,) = explain(state, [POD.read(wanting)]).causes
    assert cause.message.startswith(f"a has no max for {GPU}. Koordinator v1.5 limits that resource all the same")


def test_a_limit_that_v1_5_applies_only_at_times_is_named_as_unchecked():
    tree = quota("top", max=10, is_parent=True), quota("a", max=10, parent="top"), quota("b", max={GPU: 4})
    manifests = node("n", allocatable=BIG), *tree, pod("p", quota="a", requests={GPU: 1})
    assert start("v1.5", *manifests).unchecked == [f"whether Koordinator v1.5 limits {GPU} in this quota"]
    assert start("v1.6", *manifests).unchecked == []


@pytest.mark.parametrize(("version", "expected"), [("v1.5", False), ("v1.6", False), ("v1.7", True)])
def test_the_check_of_ancestors_fails_outside_the_default_tree_before_v1_7(version, expected):
    labels = {records.TREE_ID: "t", records.IS_ROOT: "true"}
    top = quota("a", min=5, max=10, labels=labels, annotations={records.TOTAL_RESOURCE: '{"cpu": "10"}'})
    manifests = node("n", allocatable=BIG), top, pod("p", quota="a", requests=1)
    assert admitted(version, *manifests, MultiQuotaTree=True)
    assert admitted(version, *manifests, MultiQuotaTree=True, enableCheckParentQuota=True) == expected
    assert start(version, *manifests, MultiQuotaTree=True, enableCheckParentQuota=True).pods == expected


@pytest.mark.parametrize(("version", "cores"), [("v1.6", "50"), ("v1.7", "80")])
def test_mins_always_scale_before_v1_7(version, cores):
    manifests = [make for name in "ab" for make in (quota(name, min=80, max=90), pod(name, quota=name, requests=80))]
    assert runtimes(state_of(*manifests, version=version, enableMinQuotaScale=False)) == {"a": cores, "b": cores}


def test_each_gate_follows_the_release_of_the_program_that_reads_it():
    config = KoordinatorConfig(version="v1.5", manager_version="v1.8", priority_transformer=True)
    config = replace(config, enable_quota_admission=True)
    assert (config.in_effect.priority_transformer, config.in_effect.enable_quota_admission) == (False, True)
    assert not config.in_effect.disable_default_quota_preemption
    swapped = replace(config, version="v1.8", manager_version="v1.5").in_effect
    assert (swapped.priority_transformer, swapped.enable_quota_admission) == (True, False)


@pytest.mark.parametrize(("version", "pods"), [("v1.5", 1), ("v1.6", 0)])
def test_v1_5_counts_terminating_pods_whatever_the_gate(version, pods):
    leaving = pod("p", quota="a", requests=1, node="n")
    leaving["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    state = state_of(quota("a", max=10), leaving, version=version, ElasticQuotaImmediateIgnoreTerminatingPod=True)
    assert state.statuses["a"].pods == pods


@pytest.mark.parametrize("version", [*KNOWN_RELEASES, MAIN])
def test_the_shortcuts_agree_with_a_whole_computation(version):
    def nonzero(amounts):
        return {name: amount for name, amount in amounts.items() if amount}

    for seed in range(60):
        random = Random(seed)
        manifests, options = uneven_cluster(random)
        state = state_of(*manifests, version=version, **options)
        old, rise = random.choice(read(ELASTIC_QUOTA, manifests)), {"cpu": random.randint(0, 9) * UNIT}
        edits = {old.name: replace(old, min=total((old.min, rise)), max=total((old.max, rise)))}
        quotas, (gone, *kept) = (state.tree.quotas | edits).values(), read(POD, manifests)
        new = POD.read(pod("new", requests={"cpu": 3, GPU: 1}, quota=random.choice([None, old.name]), node="n"))

        changed = with_changes(state, edits, [demand_of(new, 1, state.config), demand_of(gone, -1, state.config)])
        demand = sum_demand([new, *kept], state.config, NOW)
        expected = compute(quotas, demand, state.total, state.config)
        assert compute(quotas, demand, state.total, state.config, state).statuses == expected.statuses
        for name, status in expected.statuses.items():
            assert changed.statuses[name].runtime == status.runtime, seed
            for field in ("request", "used", "guaranteed", "non_preemptible_used"):
                assert nonzero(getattr(changed.statuses[name], field)) == nonzero(getattr(status, field)), seed

        edited = compute(quotas, state.demand, state.total, state.config)
        for status in recompute_lineage(state, old.name, edits, ["cpu", "memory", GPU]):
            assert status.runtime == edited.statuses[status.quota.name].runtime, seed


def manager(version, **fields):
    """The scheduler stays at the newest release, since it must not matter to the webhook."""
    return KoordinatorConfig(manager_version=version, **fields)


@pytest.mark.parametrize(
    ("version", "amount", "code"), [("v1.5", 0, None), ("v1.5", 1, "min_above_parent"), ("v1.6", 0, "min_keys_differ")]
)
def test_in_v1_5_a_parents_missing_min_counts_as_zero(version, amount, code):
    problem = refusal({"top": group(cpu=4)}, "a", leaf("top", memory=amount), manager(version))
    assert (problem and problem.code) == code


def test_in_v1_5_a_parent_cannot_drop_a_min_that_its_children_use():
    specs = {"top": group(cpu=4, memory=4), "a": leaf("top", memory=1)}
    assert refusal(specs, "top", group(cpu=4), manager("v1.5")).code == "min_below_children"


def test_v1_5_has_no_gate_for_differing_max_keys():
    write = {"top": group()}, "a", leaf("top", max={"cpu": 1})
    assert refusal(*write, manager("v1.6", enable_update_resource_key=True)) is None
    assert "(new in v1.6)" in refusal(*write, manager("v1.5", enable_update_resource_key=True)).message


@pytest.mark.parametrize(("version", "keys"), [("v1.5", {"cpu", GPU}), ("v1.6", {"cpu", "memory"})])
def test_v1_5_leaves_a_given_weight_as_it_is(version, keys):
    spec = leaf(annotations={records.SHARED_WEIGHT: f'{{"cpu": "1", "{GPU}": "1"}}'})
    (created,) = plan_change([], {"a": spec}, NO_PODS, manager(version)).quotas
    assert created.shared_weight.keys() == keys


@pytest.mark.parametrize(("version", "codes"), [("v1.6", ["unread_annotation"]), ("v1.7", ["max_below_used"])])
def test_the_strict_max_is_read_from_v1_7(version, codes):
    spec = leaf(max={"cpu": 1}, annotations={records.STRICT_KEYS: '["cpu"]'})
    strict = quota_from("a", spec, Observed(used={"cpu": 2 * UNIT}))
    rules = WebhookRules(QuotaTopology([strict]), NO_PODS, manager(version))
    problems = *rules.own_values(strict), *unread_annotations(strict, release_of(version))
    assert [problem.code for problem in problems] == codes


@pytest.mark.parametrize(("version", "jobs"), [("v1.5", False), ("v1.6", False), ("v1.7", True), ("v1.8", True)])
def test_the_chart_preempts_by_job_from_v1_7(version, jobs):
    profile = read_profiles(None, release_of(version))[SCHEDULER]
    assert profile.coscheduling.enable_preemption == jobs
    assert profile.enabled("postFilter", "DefaultPreemption") != jobs


@pytest.mark.parametrize(("maximum", "pods", "victims"), [(4, 1, 1), (1, 0, 0)])
def test_default_preemption_counts_only_for_a_pod_that_its_quota_admits(maximum, pods, victims):
    nodes = [node(name, allocatable=BIG | {"cpu": 4}) for name in "xyz"]
    running = [pod(name, quota="b", requests=4, node=name, priority=1) for name in "xyz"]
    quotas = quota("a", min=maximum, max=maximum), quota("b", max=12)
    found = start("v1.6", *nodes, *running, *quotas, pod("p", quota="a", requests=4, priority=9))
    assert (found.pods, len(found.victims)) == (pods, victims)


@pytest.mark.parametrize(
    ("lacking", "knowing", "fields", "subject"),
    [
        ("v1.5", "v1.6", {"requests": {"amd.com/gpu": 1}}, "amd.com/gpu"),
        ("v1.5", "v1.6", {"labels": {"scheduling.koordinator.sh/reservation-ignored": "true"}}, "Reservations"),
        ("v1.6", "v1.7", {"requests": {"huawei.com/npu-core": 1}}, "huawei.com/npu-core"),
        (
            "v1.6",
            "v1.7",
            {"labels": {SCHEDULER_LABEL: SCHEDULER}, "spec": {"schedulerName": "other"}},
            f"the label {SCHEDULER_LABEL}",
        ),
    ],
)
def test_what_an_older_scheduler_does_not_know_is_unchecked(lacking, knowing, fields, subject):
    manifests = node("n", allocatable=BIG), pod("p", **fields)
    assert f"how Koordinator {lacking} treats {subject}" in start(lacking, *manifests).unchecked
    assert not any("Koordinator" in name for name in start(knowing, *manifests).unchecked)
