"""Whether workloads start: gangs, quota, preemption and the order of the queue, through ``evaluate``."""

import json
import random

import pytest

from koordui.cli import main
from koordui.core.pods import QUOTA_LABEL
from koordui.sandbox.resources import manifest
from noderesources.engine.scheduling.unchecked import RESERVATION_LOAD
from quotas.engine.start.coscheduling import BEYOND_MINIMUM, LATE_MEMBERS
from quotas.engine.start.cycle import SHARED_ONCE
from tests import builders
from tests.builders import config_map, node, pod, quota, resources

GANG = "gang.scheduling.koordinator.sh/"
GROUP_LABEL = "pod-group.scheduling.sigs.k8s.io"
GPU = "nvidia.com/gpu"


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run(state, applied=(), *options):
        argv = ["evaluate", str(tmp_path / "state.json"), "-o", "json", *options]
        (tmp_path / "state.json").write_text(json.dumps({"kind": "List", "items": state}))
        if applied:
            (tmp_path / "applied.json").write_text(json.dumps({"kind": "List", "apiVersion": "v1", "items": applied}))
            argv += ["--apply", str(tmp_path / "applied.json")]
        main(argv)
        result = json.loads(capsys.readouterr().out)
        assert result["errors"] == []
        return {entry["name"].split("/")[-1]: entry["start"] for entry in result["pending"] + result["workloads"]}

    return run


def machine(name, cpu=8, **more):
    return node(name, allocatable={"cpu": cpu, "pods": 110, **more}, labels={"kubernetes.io/hostname": name})


def job(count, requests=2, *, name="job", quota=None, labels=None, annotations=None, **spec):
    asked = resources(requests)
    container = {"name": "main", "image": "app", "resources": {"requests": asked, "limits": asked}}
    template = {
        "metadata": {
            "labels": ({QUOTA_LABEL: quota} if quota else {}) | (labels or {}),
            "annotations": annotations or {},
        },
        "spec": {"schedulerName": "koord-scheduler", "containers": [container]} | spec,
    }
    return builders.job(name, count, template)


def gang(least, name="g", **more):
    return {f"{GANG}name": name, f"{GANG}min-available": str(least)} | {
        GANG + key: value for key, value in more.items()
    }


def pod_group(least, name="g"):
    metadata, spec = {"name": name, "namespace": "default"}, {"minMember": least}
    return {"apiVersion": "scheduling.sigs.k8s.io/v1alpha1", "kind": "PodGroup", "metadata": metadata, "spec": spec}


def priority_class(name, value, **more):
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    } | more


def outcome(start):
    return start["pods"], [blocker["code"] for blocker in start["blockers"]]


@pytest.mark.parametrize(
    ("least", "expected"),
    [(3, (4, ["resources"])), (4, (4, ["resources"])), (5, (0, ["resources", "gang"])), (7, (0, ["gang"]))],
)
def test_a_gang_starts_only_with_its_minimum(evaluate, least, expected):
    assert outcome(evaluate([machine("n1")], [job(6, annotations=gang(least))])["job"]) == expected
    with_group = evaluate([machine("n1"), pod_group(least)], [job(6, labels={GROUP_LABEL: "g"})])
    assert outcome(with_group["job"]) == expected


def test_a_gang_without_its_pod_group_is_never_tried(evaluate):
    start = evaluate([machine("n1")], [job(2, labels={GROUP_LABEL: "g"}, annotations=gang(1))])["job"]
    assert outcome(start) == (0, ["gang"])
    assert "The PodGroup g does not exist in namespace default" in start["summary"]


@pytest.mark.parametrize(
    ("policy", "starting"), [("once-satisfied", 1), ("waiting-and-running", 1), ("only-waiting", 0)]
)
def test_whether_running_members_count_follows_the_match_policy(evaluate, policy, starting):
    settings = gang(2, **{"match-policy": policy})
    members = [pod("a", requests=1, node="n1", annotations=settings), pod("b", requests=1, annotations=settings)]
    assert evaluate([machine("n1"), *members])["g"]["pods"] == starting


@pytest.mark.parametrize(("workers", "expected"), [(3, (1, 3)), (4, (0, 0))])
def test_the_gangs_of_a_group_start_together(evaluate, workers, expected):
    groups = json.dumps(["default/master", "default/workers"])
    master = job(1, name="master", annotations=gang(1, "master", groups=groups))
    rest = job(workers, name="workers", annotations=gang(workers, "workers", groups=groups))
    starts = evaluate([machine("n1")], [master, rest])
    assert (starts["master"]["pods"], starts["workers"]["pods"]) == expected
    assert "default/workers, which does not exist" in evaluate([machine("n1")], [master])["master"]["summary"]


def test_a_planned_job_completes_a_gang_that_waits(evaluate):
    state = [machine("n1"), pod("first", requests=1, annotations=gang(3))]
    assert outcome(evaluate(state)["g"]) == (0, ["gang"])
    assert [start["pods"] for start in evaluate(state, [job(2, annotations=gang(3))]).values()] == [1, 2]


@pytest.mark.parametrize(("mode", "later"), [("Strict", 1), ("NonStrict", 0)])
def test_only_a_gang_that_is_not_strict_holds_nodes_while_it_waits(evaluate, mode, later):
    members = [pod(f"m{index}", requests=4, priority=1, annotations=gang(3, mode=mode)) for index in range(3)]
    starts = evaluate([machine("n1"), *members, pod("later", requests=4, priority=1)])
    assert (starts["g"]["pods"], starts["later"]["pods"]) == (0, later)


def test_the_last_room_goes_to_the_higher_priority_and_not_to_a_planned_job(evaluate):
    state = [machine("n1"), pod("low", requests=6, priority=1), pod("high", requests=6, priority=2)]
    starts = evaluate(state, [job(2)])
    assert {name: start["pods"] for name, start in starts.items()} == {"low": 0, "high": 1, "job": 1}


def test_full_nodes_come_before_a_runtime_that_is_low_because_of_them(evaluate):
    teams = [quota(name, min={GPU: least}, max={GPU: 24}) for name, least in (("a", 24), ("b", 0))]
    running = [pod(f"r{index}", quota="a", requests={GPU: 8}, node=f"n{index}") for index in range(3)]
    state = [*(machine(f"n{index}", **{GPU: 8}) for index in range(3)), *teams, *running]
    assert outcome(evaluate(state, [job(1, {GPU: 1}, quota="b")])["job"]) == (0, ["resources", "quota"])


def test_a_max_that_is_too_low_comes_before_full_nodes(evaluate):
    state = [machine("n1"), quota("a", max=2), pod("r", requests=7, node="n1")]
    assert outcome(evaluate(state, [job(1, 4, quota="a")])["job"]) == (0, ["quota", "resources"])


LENDING = [machine("n1"), quota("lender", min=4, max=8), quota("borrower", min=4, max=8)]


def test_a_lender_waits_for_its_borrower(evaluate):
    borrowing = [pod(f"b{index}", quota="borrower", requests=4, node="n1") for index in range(2)]
    start = evaluate([*LENDING, *borrowing], [job(1, 4, quota="lender")])["job"]
    assert outcome(start) == (0, ["borrowed", "resources"])
    assert "borrower by 4 cores of cpu" in start["summary"]


def test_a_borrower_on_other_nodes_is_not_blamed(evaluate):
    borrowing = [pod(f"b{index}", quota="borrower", requests=4, node="n1") for index in range(2)]
    elsewhere = job(1, 4, quota="lender", nodeSelector={"kubernetes.io/hostname": "gone"})
    assert outcome(evaluate([*LENDING, *borrowing], [elsewhere])["job"]) == (0, ["selector"])


CLASSES = [priority_class("high", 900), priority_class("patient", 900, preemptionPolicy="Never")]
FULL = [machine("n1"), *(pod(f"r{index}", requests=2, node="n1", priority=index) for index in range(4)), *CLASSES]


def test_preemption_takes_the_fewest_and_least_important_pods(evaluate):
    start = evaluate(FULL, [job(1, 4, priorityClassName="high")])["job"]
    assert (start["pods"], start["preempts"], sorted(start["victims"])) == (1, True, ["default/r0", "default/r1"])
    patient = evaluate(FULL, [job(1, 4, priorityClassName="patient")])["job"]
    assert (outcome(patient), patient["preempts"]) == ((0, ["resources"]), False)


@pytest.mark.parametrize(("count", "expected"), [(2, (2, 2)), (4, (4, 4)), (5, (0, 4))])
def test_a_gang_preempts_even_if_it_then_cannot_start(evaluate, count, expected):
    start = evaluate(FULL, [job(count, priorityClassName="high", annotations=gang(count))])["job"]
    assert (start["pods"], len(start["victims"])) == expected
    assert [note["code"] for note in start["notes"]] == ([] if start["pods"] else ["preempts_in_vain"])


def test_a_gang_preempts_for_its_minimum_although_not_all_its_pods_fit(evaluate):
    start = evaluate(FULL, [job(9, priorityClassName="high", annotations=gang(3))])["job"]
    assert (outcome(start), len(start["victims"])) == ((4, ["resources"]), 4)


def test_a_gang_that_cannot_start_warns_that_its_retries_may_delete_pods(evaluate):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "x"}}}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    state = [machine("n1"), pod("r", requests=1, node="n1", priority=1), *CLASSES]
    for priority, notes in (("high", ["may_preempt_in_vain"]), ("patient", [])):
        pair = job(2, labels={"app": "x"}, annotations=gang(2), affinity=apart, priorityClassName=priority)
        start = evaluate(state, [pair])["job"]
        assert (start["pods"], start["victims"], [note["code"] for note in start["notes"]]) == (0, [], notes)


@pytest.mark.parametrize(("count", "victims"), [(1, []), (2, ["default/r"])])
def test_each_pod_that_its_quota_refuses_is_nominated_and_so_may_need_a_victim(evaluate, count, victims):
    state = [machine("n1"), quota("a", max=1), pod("r", requests=4, node="n1", priority=1), *CLASSES]
    start = evaluate(state, [job(count, 4, quota="a", priorityClassName="high")])["job"]
    assert (outcome(start), start["victims"]) == ((0, ["quota"]), victims)


def test_races_that_can_start_more_pods_are_unchecked(evaluate):
    start = evaluate([machine("n1")], [job(3, annotations=gang(2, **{"match-policy": "only-waiting"}))])["job"]
    assert (start["pods"], start["unchecked"]) == (2, [LATE_MEMBERS])

    spec = {"owners": [{"labelSelector": {"matchLabels": {"app": "x"}}}], "template": job(1)["spec"]["template"]}
    status = {"phase": "Available", "nodeName": "n1", "allocatable": {"cpu": "2"}}
    state = [machine("n1"), manifest("Reservation", "r", spec=spec | {"ttl": "0s"}, status=status)]
    required = {"scheduling.koordinator.sh/reservation-affinity": json.dumps({"name": "r"})}
    for count, unchecked in ((1, []), (2, [SHARED_ONCE])):
        start = evaluate(state, [job(count, labels={"app": "x"}, annotations=required)])["job"]
        assert (start["pods"], start["unchecked"]) == (1, unchecked)


@pytest.mark.parametrize(("least", "running", "doubted"), [(3, 0, False), (2, 0, True), (2, 2, True)])
def test_pending_pods_beyond_the_minimum_of_their_gang_may_be_forgotten(evaluate, least, running, doubted):
    members = [
        pod(f"p{index}", requests=1, node="n1" if index < running else None, annotations=gang(least))
        for index in range(3)
    ]
    start = evaluate([machine("n1"), *members])["g"]
    assert (start["pods"], start["unchecked"]) == (3 - running, [BEYOND_MINIMUM] if doubted else [])


@pytest.mark.parametrize(("reserved", "unchecked"), [("8", []), ("48", [RESERVATION_LOAD])])
def test_a_reservation_that_would_overload_its_node_if_counted_is_unchecked(evaluate, reserved, unchecked):
    spec = {"owners": [{"labelSelector": {"matchLabels": {"app": "x"}}}], "ttl": "0s"}
    spec["template"] = job(1, reserved)["spec"]["template"]
    status = {"phase": "Available", "nodeName": "n1", "allocatable": {"cpu": reserved}}
    report = {"updateTime": "2027-01-01T00:00:00Z", "nodeMetric": {"nodeUsage": {"resources": {"cpu": "1"}}}}
    state = [
        machine("n1", 64, memory="256Gi"),
        manifest("Reservation", "r", spec=spec, status=status),
        manifest("NodeMetric", "n1", spec={}, status=report),
    ]
    start = evaluate(state, [job(1)], "--now", report["updateTime"])["job"]
    assert (start["pods"], start["unchecked"]) == (1, unchecked)


def test_a_nomination_holds_no_room_against_a_pod_with_a_node_name(evaluate):
    assert outcome(evaluate(nominated_pod(1), [job(1, 6)])["job"]) == (0, ["resources"])
    assert outcome(evaluate(nominated_pod(1), [job(1, 6, nodeName="n1")])["job"]) == (1, [])


def nominated_pod(limit):
    waiting = pod("w", requests=6, quota="a", priority=500)
    waiting["status"]["nominatedNodeName"] = "n1"
    return [machine("n1"), quota("a", max=limit), waiting, *CLASSES]


def test_a_nominated_pod_that_its_quota_refuses_holds_room_against_all_but_higher_priorities(evaluate):
    start = evaluate(nominated_pod(limit=1), [job(4)])["job"]
    assert outcome(start) == (1, ["resources"])
    assert [(note["code"], "default/w" in note["message"]) for note in start["notes"]] == [("nominated_pods", True)]
    assert outcome(evaluate(nominated_pod(limit=1), [job(4, priorityClassName="high")])["job"]) == (4, [])


def test_a_nominated_pod_that_starts_takes_its_room_once(evaluate):
    starts = evaluate(nominated_pod(limit=6), [job(4)])
    assert (outcome(starts["w"]), outcome(starts["job"]), starts["job"]["notes"]) == ((1, []), (1, ["resources"]), [])


def test_job_preemption_keeps_a_quota_from_preempting_its_own_pods(evaluate):
    state = [machine("n1"), quota("a", max=4), pod("r", quota="a", requests=4, node="n1", priority=1), *CLASSES]
    urgent = [job(1, 4, quota="a", priorityClassName="high")]
    assert outcome(evaluate(state, urgent)["job"]) == (0, ["quota"])
    plugins = [{"name": "Coscheduling", "args": {"enablePreemption": False}}]
    text = json.dumps({"profiles": [{"schedulerName": "koord-scheduler", "pluginConfig": plugins}]})
    start = evaluate([*state, config_map("koord-scheduler-config", {"koord-scheduler-config": text})], urgent)["job"]
    assert (start["pods"], start["victims"]) == (1, ["default/r"])


def test_kube_scheduler_ignores_quota_and_gangs_but_another_scheduler_is_unknown(evaluate):
    state = [machine("n1"), quota("a", max=2)]
    start = evaluate(state, [job(3, quota="a", annotations=gang(9), schedulerName="default-scheduler")])["job"]
    assert (outcome(start), [note["code"] for note in start["notes"]]) == ((3, []), ["other_scheduler"])
    start = evaluate(state, [job(3, schedulerName="volcano")])["job"]
    assert (outcome(start), start["unchecked"]) == ((0, ["scheduler"]), ["the scheduler volcano"])
    assert start["summary"].startswith("koordui cannot tell whether the pods start.")


def test_a_gated_pod_waits(evaluate):
    start = evaluate([machine("n1")], [job(1, schedulingGates=[{"name": "example.com/wait"}])])["job"]
    assert outcome(start) == (0, ["gated"])
    assert "example.com/wait" in start["summary"]


def test_an_answer_claims_no_more_than_was_checked(evaluate):
    claim = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    start = evaluate([machine("n1")], [job(2, volumes=claim)])["job"]
    assert start["summary"] == "All 2 pods may start. koordui does not check volumes."


def test_a_daemon_set_wants_one_pod_on_each_node(evaluate):
    spec = {"selector": {"matchLabels": {"app": "x"}}, "template": job(1, 4, labels={"app": "x"})["spec"]["template"]}
    agent = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "agent"}, "spec": spec}
    start = evaluate([machine("n1"), machine("n2"), machine("n3"), pod("r", requests=6, node="n3")], [agent])["agent"]
    assert (start["count"], outcome(start), start["blockers"][0]["nodes"]) == (3, (2, ["resources"]), 1)


def test_an_applied_workload_takes_the_place_of_its_own_pods(evaluate):
    own = [pod(f"job-{index}", quota="a", requests=4, node="n1", owner="Job/job") for index in range(2)]
    start = evaluate([machine("n1"), quota("a", max=8), *own], [job(4, quota="a")])["job"]
    assert (outcome(start), start["preempts"]) == ((4, []), False)


@pytest.mark.parametrize("seed", range(30))
def test_equal_pods_start_as_far_as_the_quota_the_nodes_and_the_gang_allow(evaluate, seed):
    chance = random.Random(seed)
    sizes, cpu, limit = [chance.randint(1, 16) for _ in range(4)], chance.randint(1, 6), chance.randint(1, 40)
    count = chance.randint(1, 12)
    least = chance.randint(1, count)
    state = [*(machine(f"n{index}", size) for index, size in enumerate(sizes)), quota("a", max=limit)]
    start = evaluate(state, [job(count, cpu, quota="a", annotations=gang(least))])["job"]
    room = min(count, limit // cpu, sum(size // cpu for size in sizes))
    assert start["pods"] == (room if room >= least else 0)
    assert bool(start["blockers"]) == (start["pods"] < count)


def test_the_words_say_when_the_room_is_taken_by_pods_that_have_yet_to_start(evaluate):
    summary = evaluate([machine("n1")], [job(5, annotations=gang(5))])["job"]["summary"]
    assert "needs 5 pods to start at once, but only 4 can. Once the first 4 pods have a node, " in summary
    summary = evaluate([machine("n1"), quota("a", max=4)], [job(3, quota="a")])["job"]["summary"]
    assert "With the pods ahead of this one, it would use 4 cores" in summary


def many_full_nodes(**fields):
    """So many that replicas share one ranking of the nodes. Each has two pods of 4 cores, and one can be preempted."""
    nodes = [machine(f"n{index}") for index in range(70)]
    pods = [
        pod(f"r{index}-{priority}", requests=4, node=f"n{index}", priority=priority, **fields)
        for index in range(70)
        for priority in (index % 3, 1000)
    ]
    return [*nodes, *pods, *CLASSES]


@pytest.mark.parametrize("scheduler", ["koord-scheduler", "default-scheduler"])
@pytest.mark.parametrize(("count", "started", "victims"), [(99, 99, 50), (141, 140, 70)])
def test_replicas_preempt_node_after_node(evaluate, scheduler, count, started, victims):
    start = evaluate(many_full_nodes(), [job(count, priorityClassName="high", schedulerName=scheduler)])["job"]
    assert (start["pods"], len(set(start["victims"])), start["unchecked"]) == (started, victims, [])
    assert not any(victim.endswith("-1000") for victim in start["victims"])


def test_a_daemon_set_preempts_on_each_node(evaluate):
    template = job(1, labels={"app": "x"}, priorityClassName="high")["spec"]["template"]
    spec = {"selector": {"matchLabels": {"app": "x"}}, "template": template}
    agent = {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "agent"}, "spec": spec}
    start = evaluate([*many_full_nodes(), machine("idle")], [agent])["agent"]
    assert (start["pods"], len(start["victims"])) == (71, 70)


def test_a_search_for_victims_that_is_cut_short_says_so(evaluate):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    start = evaluate(many_full_nodes(labels={"app": "db"}), [job(1, priorityClassName="high", affinity=affinity)])[
        "job"
    ]
    assert (start["pods"], start["unchecked"]) == (0, ["preemption on every node"])
