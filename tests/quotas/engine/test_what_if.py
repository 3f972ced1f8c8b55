import json
from random import Random

import pytest

from koordui.cli.evaluate.evaluation import EvaluationInput, _AppliedCluster, _load_cluster, evaluate
from koordui.cli.evaluate.objects import ObjectStore
from koordui.core.manifests import read_manifests
from koordui.core.problems import Invalid
from koordui.core.quantity import UNIT
from koordui.sandbox.resources import manifest
from noderesources.engine.records import GPU_MODEL
from quotas.engine import decorators, what_if_timing
from quotas.engine.admission_inputs import AdmissionInputs
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE
from quotas.engine.records import BUDGETS, ELASTIC_QUOTA
from quotas.engine.what_if import Scenario, what_if
from quotas.engine.what_if_pods import FATES, count_by_quota
from quotas.engine.workload_manifests import read_workload
from tests.builders import job, node, pod, quota
from tests.quotas.engine.worlds import GPU, NOW
from tests.quotas.scene import KOORD

HOST = "kubernetes.io/hostname"


def given(objects, options=(), **fields):
    present = read_manifests(json.dumps({"kind": "List", "items": objects}).encode(), "state", 2**24)
    return EvaluationInput(present, [], [], False, False, dict(options), NOW, [], [], **fields)


def ask(objects, *, options=(), enforced=False, quotas=(), workloads=(), **scenario):
    question = given(objects, options)
    store = ObjectStore(question.present)
    store.enforced = decorators.load([]) if enforced else None
    cluster = _load_cluster(store, store.all(ELASTIC_QUOTA), question)
    present = _AppliedCluster(cluster, cluster, NOW)
    scenario = Scenario(
        quotas={each["metadata"]["name"]: ELASTIC_QUOTA.read(each).spec for each in quotas},
        workloads=lambda state: [read_workload(each, AdmissionInputs(state)) for each in workloads],
        **scenario,
    )
    return what_if(present, present.start_inputs(cluster.state), scenario)


def fates(result):
    return {fate: counts for fate in FATES if (counts := count_by_quota(result.effects.affected, fate))}


def pods(team, count, cpu, node=None, name=None, **options):
    name = name or f"{team}-{node or 'waiting'}"
    options = {"owner": f"Job/{name}"} | options
    return [pod(f"{name}-{index}", quota=team, requests=cpu, node=node, **options) for index in range(count)]


def nodes(*names, size=8):
    return [node(name, allocatable=size, labels={HOST: name}) for name in names]


TEAMS = [quota("a", min=8, max=100), quota("b", min=8, max=100)]


def test_a_drain_costs_the_team_on_the_node_and_not_the_one_that_borrows():
    """A smaller cluster total leaves `b` over its runtime, but nothing evicts its pods. Those of `a` find no room."""
    state = [*nodes("n1", "n2", "n3"), *TEAMS, *pods("a", 8, 1, "n1"), *pods("b", 8, 1, "n2"), *pods("b", 8, 1, "n3")]
    for delete in (False, True):
        result = ask(state, drain=["n1"], delete=delete)
        assert fates(result) == {"stopped": {"a": 8}}
        assert [harm.object for harm in result.effects.harms if harm.code == "pods_stop"] == ["a"]
        assert result.effects.unchecked[:2] == ["PodDisruptionBudgets", "volumes"]


def test_with_revoking_the_borrower_pays_for_a_deleted_node_but_not_for_a_cordoned_one():
    state = [*nodes("n1", "n2", "n3"), *TEAMS, *pods("a", 8, 1, "n1"), *pods("b", 8, 1, "n2"), *pods("b", 8, 1, "n3")]
    options = {"monitorAllQuotas": True}
    assert fates(ask(state, options=options, drain=["n1"])) == {"stopped": {"a": 8}}
    result = ask(state, options=options, drain=["n1"], delete=True)
    assert fates(result) == {"stopped": {"b": 8}, "moved": {"a": 8}}
    assert result.effects.affected[0].evicted_by == "revocation"


def test_only_a_deleted_node_leaves_the_total_but_neither_covers_a_min():
    state = [*nodes("n1", "n2"), *TEAMS, *pods("a", 1, 8), *pods("b", 1, 8)]
    kept, deleted = ask(state, drain=["n1"]), ask(state, drain=["n1"], delete=True)
    assert kept.effects.runtimes == []
    assert [(one.quota, one.after) for one in deleted.effects.runtimes] == [("a", 4 * UNIT), ("b", 4 * UNIT)]
    for result in (kept, deleted):
        unfit = [(one.quota, one.before // UNIT, one.after // UNIT) for one in result.effects.unfit]
        assert unfit == [("a", 8, 4), ("b", 8, 4)]
    assert (fates(kept), fates(deleted)) == ({"stalled": {"b": 1}}, {"stalled": {"a": 1, "b": 1}})


def test_each_kind_of_pod_has_its_own_fate():
    leaving = pod("leaving", quota="a", requests=1, node="n1", owner="Job/old")
    leaving["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    state = [
        *(*nodes("n1", "n2"), *TEAMS, leaving),
        pod("owned", quota="a", requests=1, node="n1", owner="ReplicaSet/web"),
        pod("bare", quota="b", requests=1, node="n1"),
        pod("foreign", quota="b", requests=1, node="n1", owner="Job/x", spec={"schedulerName": "volcano"}),
        pod("done", quota="b", requests=1, node="n1", phase="Succeeded"),
        pod("daemon", quota="a", requests=1, node="n1", owner="DaemonSet/agent"),
        pod("static", quota="a", requests=1, node="n1", owner="Node/n1"),
    ]
    for delete in (False, True):
        found = [
            (one.fate, one.pods, one.nodes, one.cause)
            for one in ask(state, drain=["n1"], delete=delete).effects.affected
        ]
        assert found == [
            ("stopped", ["default/bare"], [], "no_controller"),
            ("unknown", ["default/foreign"], [], "scheduler"),
            ("moved", ["default/owned"], ["n2"], ""),
        ]


def test_a_pod_that_already_waits_takes_the_quota_that_an_evicted_one_frees():
    state = [*nodes("n1", "n2"), quota("a", max=4), *pods("a", 1, 4, "n1"), *pods("a", 1, 4)]
    result = ask(state, drain=["n1"])
    assert fates(result) == {"stopped": {"a": 1}, "started": {"a": 1}}
    assert result.effects.affected[0].cause == "quota"


@pytest.mark.parametrize(
    ("second", "room", "warned"), [("b", 4, True), ("a", 4, False), ("b", 8, False), ("b", 1, False)]
)
def test_it_warns_if_the_order_decides_which_workload_gets_the_last_room(second, room, warned):
    drained = [
        pod(f"p{index}", quota=team, requests=4, node="n1", owner=f"Job/{team}")
        for index, team in enumerate(("a", second))
    ]
    result = ask([*nodes("n1"), node("n2", allocatable=room), *TEAMS, *drained], drain=["n1"])
    assert [warning.code for warning in result.effects.warnings] == ["order_decides"] * warned


@pytest.mark.parametrize(("spare", "at_risk"), [(2, True), (4, False)])
def test_it_warns_if_everything_moves_only_when_the_large_pods_come_first(spare, at_risk):
    state = [*nodes("n1"), node("n2", allocatable=4), node("n3", allocatable=spare + 1), *TEAMS]
    state += [*pods("a", 1, 4, "n1"), *pods("b", 1, 2, "n1"), pod("agent", requests=1, node="n3")]
    result = ask(state, drain=["n1"])
    assert fates(result) == {"moved": {"a": 1, "b": 1}}
    found = [(one.code, one.mentions, "a would lose 1 pod more" in one.message) for one in result.effects.warnings]
    assert found == [("order_decides", ("a",), True)] * at_risk


def test_it_says_that_it_tries_no_second_order_for_very_many_pods(monkeypatch):
    state = [*nodes("n1", "n2"), *TEAMS, *pods("a", 2, 1, "n1"), *pods("b", 1, 1, "n1")]
    for limit, skipped in (3, False), (2, True):
        monkeypatch.setattr(what_if_timing, "MAX_REORDERED", limit)
        assert ("whether the pods also fit in another order" in ask(state, drain=["n1"]).effects.unchecked) == skipped


def test_it_warns_that_a_pod_which_lacks_quota_without_its_node_may_start_before_that_is_deleted():
    state = [*nodes("n1", "n2"), quota("a", max=100), quota("b", min=8, max=100), *pods("a", 1, 4, "n1")]
    state += pods("b", 1, 8, spec={"nodeSelector": {"pool": "none"}})
    assert (fates(cordoned := ask(state, drain=["n1"])), cordoned.effects.warnings) == ({"moved": {"a": 1}}, [])
    deleted = ask(state, drain=["n1"], delete=True)
    assert fates(deleted) == {"stopped": {"a": 1}}
    assert "Pods of a lack quota once the nodes are deleted" in deleted.effects.warnings[0].message


def test_it_does_not_blame_the_deletion_for_a_pod_that_is_over_its_max():
    result = ask([*nodes("n1", "n2"), quota("a", max=2), *pods("a", 1, 4, "n1")], drain=["n1"], delete=True)
    assert (fates(result), result.effects.warnings) == ({"stopped": {"a": 1}}, [])


def test_it_warns_that_pods_which_preempt_and_still_lack_quota_start_if_their_victims_are_replaced_slowly():
    """Until the victim's replacement exists, `b` requests less, and lends the rest to `a`."""
    state = [*nodes("n1", "n2"), quota("a", max=100), quota("b", min=16, max=100), *pods("b", 1, 8, priority=100)]
    state += [*pods("a", 1, 8, "n1", priority=900, spec=KOORD), *pods("b", 1, 8, "n2", priority=100, spec=KOORD)]
    result = ask(state, drain=["n1"])
    [warning] = result.effects.warnings
    assert fates(result)["stopped"] == {"a": 1, "b": 1}
    assert (warning.code, warning.mentions) == ("order_decides", ("a",))
    assert "Pods of a preempt others and still lack quota" in warning.message


def test_preemption_passes_the_loss_down_to_the_lowest_priority():
    state = [*nodes("n1", "n2", "n3"), *TEAMS, quota("c", min=8, max=8)]
    state += pods("a", 1, 8, "n1", priority=900, spec={"affinity": avoiding("n3")})
    state += [*pods("b", 1, 8, "n2", priority=500), *pods("c", 2, 4, "n3", priority=100)]
    result = ask(state, drain=["n1"])
    assert fates(result) == {"stopped": {"c": 2}, "moved": {"a": 1, "b": 1}}
    assert [one.evicted_by for one in result.effects.affected] == ["preemption", "drain", "preemption"]


def avoiding(name):
    term = {"matchExpressions": [{"key": HOST, "operator": "NotIn", "values": [name]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


def test_a_gang_moves_whole_or_not_at_all_and_one_that_loses_members_is_named():
    gang = {"annotations": {GANG_ANNOTATION: "train", MIN_AVAILABLE: "2"}}
    state = [*nodes("n1", "n2"), *TEAMS, *pods("a", 2, 4, "n1", **gang), *pods("b", 1, 4, "n2")]
    assert fates(ask(state, drain=["n1"])) == {"stopped": {"a": 2}}
    split = ask(
        [*nodes("n1", "n2"), *TEAMS, *pods("a", 1, 6, "n1", **gang), *pods("a", 1, 6, "n2", **gang)], drain=["n1"]
    )
    assert (fates(split), [one.code for one in split.effects.warnings]) == ({"stopped": {"a": 1}}, ["gang_broken"])


def gpu_machine(name, model, cards=4):
    card = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
    devices = [{"type": "gpu", "minor": minor, "health": True, "resources": card} for minor in range(cards)]
    offered = {"cpu": 8, GPU: cards} | dict.fromkeys(card, cards * 100)
    made = node(name, allocatable=offered, labels={GPU_MODEL: model, HOST: name})
    return [made, manifest("Device", name, spec={"devices": devices})]


def test_an_enforced_budget_keeps_an_evicted_pod_off_another_model_and_gives_back_what_it_held():
    team = quota("a", max={GPU: 8}, annotations={BUDGETS: '{"A100": 2, "H100": 0}'})
    state = [*gpu_machine("n1", "A100"), *gpu_machine("n2", "H100"), team, *pods("a", 2, {GPU: 1}, "n1")]
    assert fates(ask(state, drain=["n1"])) == {"moved": {"a": 2}}
    result = ask(state, drain=["n1"], enforced=True)
    assert fates(result) == {"stopped": {"a": 2}}
    assert fates(ask(state, drain=["n1"], delete=True, add={"n1": 1}, enforced=True)) == {"moved": {"a": 2}}


def test_a_copy_has_the_cards_taints_and_daemons_of_its_model_but_not_its_cordon_or_other_pods():
    machine, device = gpu_machine("n1", "A100")
    device["spec"]["devices"][3]["health"] = False
    machine["spec"] = {"unschedulable": True, "taints": [{"key": "gpu", "effect": "NoSchedule"}]}
    machine["spec"]["taints"].append({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"})
    tolerant = {"spec": {"tolerations": [{"key": "gpu", "operator": "Exists"}]}}
    state = [machine, device, pod("agent", requests=2, node="n1", owner="DaemonSet/agent"), *pods("x", 1, 6, "n1")]
    state += [*pods("x", 9, {GPU: 1}, name="cards", **tolerant), *pods("x", 9, 2, name="cores", **tolerant)]
    affected = ask([*state, *pods("x", 1, 0, name="intolerant")], add={"n1": 2}).effects.affected
    assert [(one.workload, one.count, one.nodes) for one in affected] == [
        (f"default/Job/{name}", 6, ["n1-new-1", "n1-new-2"]) for name in ("cards", "cores")
    ]


def test_a_new_workload_queues_by_its_priority_among_the_evicted_pods_under_the_edited_quotas():
    state = [*nodes("n1", "n2"), quota("a", min=8, max=8), quota("b", max=0), *pods("a", 2, 4, "n1")]
    urgent = job("urgent", 3, pod("p", quota="b", requests=4, priority_class="koord-prod", spec=KOORD))
    assert fates(ask(state, drain=["n1"], workloads=[urgent]))["waiting"] == {"b": 3}
    result = ask(state, drain=["n1"], workloads=[urgent], quotas=[quota("b", min=8, max=8)])
    assert fates(result) == {"stopped": {"a": 2}, "waiting": {"b": 1}, "started": {"b": 2}}


def test_a_profile_gives_its_tree_only_the_nodes_that_are_left():
    spec = {"quotaName": "pool", "nodeSelector": {"matchExpressions": [{"key": HOST, "operator": "Exists"}]}}
    state = [*nodes("n1", "n2"), manifest("ElasticQuotaProfile", "pool", "default", spec=spec), *pods("pool", 1, 20)]
    result = ask(state, options={"MultiQuotaTree": True}, drain=["n1"], delete=True, add={"n2": 2})
    assert [(one.quota, one.before // UNIT, one.after // UNIT) for one in result.effects.runtimes] == [("pool", 16, 20)]


def test_a_workload_that_exists_gains_only_the_places_beyond_those_that_it_has():
    state = [*nodes("n1", "n2"), *TEAMS, *pods("a", 2, 4, "n1", name="train")]
    scaled = job("train", 3, pod("p", quota="a", requests=4, spec=KOORD))
    assert fates(ask(state, workloads=[scaled])) == {"moved": {"a": 2}, "started": {"a": 1}}
    assert fates(ask(state, workloads=[scaled], drain=["n1"])) == {"waiting": {"a": 1}, "moved": {"a": 2}}
    assert fates(ask(state, workloads=[scaled], drain=["n1", "n2"])) == {"stopped": {"a": 2}, "waiting": {"a": 1}}


def test_the_fewest_nodes_and_what_no_number_of_them_starts():
    state = [*nodes("n1"), *TEAMS, quota("capped", max=1), *pods("a", 1, 8, "n1"), *pods("a", 11, 4)]
    state += [*pods("b", 1, 9, name="huge"), *pods("capped", 1, 2)]
    result = ask(state, fewest_like="n1")
    # Six would hold the pods, but the runtime of `a` is short while the other teams request their share.
    assert (result.needed.count, result.needed.pods, result.added) == (7, 11, 7)
    assert fates(result) == {"started": {"a": 11}}
    assert {one.quota: one.cause for one in result.needed.unhelped} == {"b": "resources", "capped": "quota"}
    assert ask([*nodes("n1"), *TEAMS, *pods("a", 1, 1)], fewest_like="n1").needed.count == 0


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ({"drain": ["n9"]}, "no node named n9"),
        ({"add": {"n9": 1}}, "no node named n9"),
        ({"fewest_like": "n9"}, "no node named n9"),
        ({"selector": "pool=none"}, "No node matches"),
        ({"selector": ","}, "No node matches"),
        ({"selector": "a=(b"}, "not a label selector"),
        ({"add": {"n1": 1001}}, "at most 1,000"),
        ({"quotas": [quota("a", min=9, max=1)]}, "max"),
    ],
)
def test_a_scenario_that_cannot_be_tried_says_why(scenario, words):
    with pytest.raises(Invalid, match=words):
        ask([*nodes("n1"), *TEAMS], **scenario)


def random_cluster(random):
    names = [f"n{index}" for index in range(random.randint(2, 5))]
    state = [*nodes(*names), *(quota(team, min=random.randint(0, 8), max=random.randint(8, 30)) for team in "abc")]
    for index, where in enumerate([*names, *names, None, None, None]):
        options = {"priority": random.choice([0, 0, 100, 500]), "name": f"w{index:02}"}
        options |= random.choice([{}, {}, {}, {"owner": None}, *([{"owner": "DaemonSet/d"}] if where else [])])
        if random.random() < 0.25:
            options["annotations"] = {GANG_ANNOTATION: options["name"], MIN_AVAILABLE: "2"}
        state += pods(random.choice("abc"), 2, random.randint(1, 2 if where else 5), where, **options)
    return state, names, {"monitorAllQuotas": random.random() < 0.3}


@pytest.mark.parametrize("seed", range(60))
def test_properties_of_a_random_scenario(seed):
    random = Random(seed)
    state, names, options = random_cluster(random)
    assert ask(state, options=options).effects.affected == []

    drained, delete = random.sample(names, random.randint(1, 2)), random.random() < 0.5
    effects = ask(state, options=options, drain=drained, delete=delete).effects
    listed = [key for one in effects.affected for key in one.pods]
    assert len(listed) == len(set(listed))
    assert not {name for one in effects.affected for name in one.nodes} & set(drained)
    # ``evaluate`` edits the objects and sums them again, where the engine edits the sums.
    afresh = evaluate(given(state, options, **{"delete_nodes" if delete else "drain": drained})).change.effects
    assert [(one.fate, one.pods) for one in afresh.affected] == [(one.fate, one.pods) for one in effects.affected]
    assert (afresh.runtimes, afresh.unfit) == (effects.runtimes, effects.unfit)


@pytest.mark.parametrize("seed", range(8))
def test_the_fewest_nodes_start_more_than_one_fewer_does(seed):
    random = Random(seed)
    state = [*nodes("n1"), quota("a", min=random.randint(0, 8), max=random.randint(20, 300))]
    state += [
        each for index in range(5) for each in pods("a", random.randint(1, 9), random.randint(1, 9), name=f"w{index}")
    ]
    needed = ask(state, fewest_like="n1").needed

    def started(number):
        return {
            key for one in ask(state, add={"n1": number}).effects.affected if one.fate == "started" for key in one.pods
        }

    assert started(needed.count) == started(100) != started(needed.count - 1)
    assert len(started(needed.count)) == needed.pods
