import random
from itertools import combinations

import pytest
from msgspec.structs import replace

from koordui.core.pods import POD
from koordui.core.problems import Invalid
from koordui.sandbox.demo.nodes import timestamp
from quotas.engine.decorators import Decorators
from quotas.engine.gangs import GANG_ANNOTATION, MIN_AVAILABLE
from quotas.engine.reclaim.review import review
from quotas.engine.reclaim.search import MAX_VICTIMS, choose_victims
from quotas.engine.reclaim.trials import Goal, Trials
from quotas.engine.start.scheduler import started_pods
from quotas.engine.workloads import group_pods
from tests.builders import node, pod, quota
from tests.quotas.engine import budget_worlds
from tests.quotas.engine.test_advice import ask
from tests.quotas.engine.worlds import GPU, NOW, inputs_of, read


def gpus(count):
    return {GPU: count}


def team(name, low, **options):
    return quota(name, min=gpus(low), max=gpus(1000), **options)


def machine(name, cards=8, **options):
    return node(name, allocatable={"cpu": 100, GPU: cards}, **options)


def job(name, team_name, cards, where=None, age=100, **options):
    options = {"owner": f"Job/{name}", "requests": gpus(cards), "spec": {}} | options
    options["spec"] = {"schedulerName": "koord-scheduler"} | options["spec"]
    made = pod(name, quota=team_name, node=where, **options)
    made["metadata"]["creationTimestamp"] = timestamp(NOW - age)
    return made


def gang(name, size):
    return {"annotations": {GANG_ANNOTATION: name, MIN_AVAILABLE: str(size)}}


def trials_of(manifests, workload="", **options):
    terminating = [one for one in read(POD, manifests) if one.deleted]
    return Trials(inputs_of(manifests, **options), Goal("owed", workload), terminating)


def reclaim(*manifests, spared=(), **options):
    """The names of the victims, and what a fresh review says of them."""
    victims = choose_victims(trials_of(manifests, **options), spared)
    return [victim.name for victim in victims], review(trials_of(manifests, **options), victims)


def why_not(*manifests, **options):
    with pytest.raises(Invalid) as raised:
        reclaim(*manifests, **options)
    return raised.value.problems[0].code


def codes(problems):
    return [problem.code for problem in problems]


TEAMS = (machine("n"), team("owed", 4), team("holder", 0))
SMALL = [job(f"small-{index}", "holder", 1, "n") for index in range(4)]
WAITING = job("waiting", "owed", 4)


def test_one_large_pod_goes_instead_of_four_small_ones():
    victims, result = reclaim(*TEAMS, *SMALL, job("large", "holder", 4, "n"), WAITING)
    assert victims == ["large"]
    assert result.outcome == "Evicting 1 pod makes room, and 1 pod of owed starts."
    assert (result.fewest, result.certain, codes(result.harms)) == (True, True, ["evicts"])
    assert [(one.workload, one.pods) for one in result.started] == [("default/Job/waiting", ["default/waiting"])]


def test_it_warns_that_the_scheduler_revokes_too():
    _, result = reclaim(*TEAMS, job("all", "holder", 8, "n"), WAITING, monitorAllQuotas=True)
    assert codes(result.warnings) == ["revoking"]


def test_a_spared_workload_keeps_its_pods_and_the_rest_are_not_called_the_fewest():
    manifests = *TEAMS, *SMALL, job("large", "holder", 4, "n"), WAITING
    victims, result = reclaim(*manifests, spared=["default/Job/large"])
    assert (len(victims), result.fewest) == (4, False)
    assert why_not(*TEAMS, job("all", "holder", 8, "n"), WAITING, spared=["default/Job/all"]) == "all_spared"


def test_it_says_why_nothing_helps():
    everything = job("all", "holder", 8, "n")
    assert why_not(*TEAMS, everything) == "not_waiting"
    assert why_not(*TEAMS, *SMALL, WAITING) == "starts_anyway"
    assert why_not(*TEAMS, everything, job("big", "owed", 5)) == "beyond_min"
    assert why_not(*TEAMS, everything, job("picky", "owed", 4, spec={"nodeSelector": {"no": "node"}})) == "other_cause"
    assert why_not(*TEAMS, job("all", "holder", 8, "n", preemptible=False), WAITING) == "not_preemptible"
    assert why_not(*TEAMS, job("all", "holder", 8, "n", owner="DaemonSet/agent"), WAITING) == "not_preemptible"
    assert why_not(*TEAMS[:2], team("holder", 4), everything, WAITING) == "below_min"
    protected = job("fixed", "holder", 6, "n", preemptible=False)
    assert why_not(*TEAMS, protected, *SMALL[:2], WAITING) == "no_room"
    cordoned = machine("spare") | {"spec": {"unschedulable": True}}
    assert why_not(*TEAMS[:2], cordoned, team("holder", 8), everything, WAITING) == "nothing_borrowed"


def test_a_cpu_min_does_not_justify_taking_cards():
    limits = {"max": {"cpu": 100, GPU: 100}}
    teams = quota("owed", min={"cpu": 50}, **limits), quota("holder", **limits)
    both = {"requests": {"cpu": 10, GPU: 8}}
    pods = job("all", "holder", 0, "n", **both), job("new", "owed", 0, **both)
    assert why_not(machine("n"), *teams, *pods) == "beyond_min"


def test_borrowed_cpu_does_not_cost_a_holder_the_cards_of_its_min():
    limits = {"max": {"cpu": 100, GPU: 100}}
    teams = quota("owed", min={"cpu": 50}, **limits), quota("holder", min=gpus(8), **limits)
    waiting = job("new", "owed", 0, requests=50)
    with_cards = job("cards", "holder", 0, "n", requests={"cpu": 50, GPU: 8})
    assert reclaim(machine("n"), *teams, waiting, with_cards, job("cores", "holder", 0, "n", requests=50))[0] == [
        "cores"
    ]


def test_cards_that_are_held_under_another_name_are_reclaimed():
    shared = {"requests": {"koordinator.sh/gpu": 400}}
    both = node("n", allocatable={"cpu": 100, "koordinator.sh/gpu": 800})
    limits = {"max": {"koordinator.sh/gpu": 800}}
    teams = quota("owed", min={"koordinator.sh/gpu": 400}, **limits), quota("holder", min=gpus(4), max=gpus(8))
    held = [job(name, "holder", 0, "n", **shared) for name in "ab"]
    victims, result = reclaim(both, *teams, *held, job("new", "owed", 0, **shared), enableMinQuotaScale=False)
    assert len(victims) == 1
    assert [(loss.resource, loss.before / loss.after, loss.after) for loss in result.losses] == [("gpu", 2, 4 * 10**9)]


def test_only_the_pods_within_min_get_room():
    held = [job(f"held-{index}", "holder", 1, "n") for index in range(8)]
    waiting = [job(f"new-{index}", "owed", 1, owner="Job/new") for index in range(7)]
    victims, result = reclaim(*TEAMS, *held, *waiting)
    assert (len(victims), len(result.started[0].pods), result.started[0].waiting) == (4, 4, 3)


def test_a_gang_gets_room_for_all_its_pods_or_nothing_is_evicted():
    members = [job(f"member-{index}", "owed", 2, **gang("train", 2)) for index in range(2)]
    halves = [job(f"held-{index}", "holder", 2, "n") for index in range(4)]
    assert len(reclaim(*TEAMS, *halves, *members)[0]) == 2
    assert why_not(*TEAMS, job("fixed", "holder", 6, "n", preemptible=False), halves[0], *members) == "no_room"
    three = [job(f"member-{index}", "owed", 2, **gang("train", 3)) for index in range(3)]
    assert why_not(*TEAMS, *halves, *three) == "beyond_min"


def test_gang_members_and_bare_pods_go_last_and_are_named():
    member, bare = job("a", "holder", 4, "n", **gang("theirs", 1)), job("b", "holder", 4, "n", owner=None)
    plain, fixed = job("z", "holder", 4, "n"), job("z", "holder", 4, "n", preemptible=False)
    for other, harm in ((member, "breaks_gang"), (bare, "not_recreated")):
        assert reclaim(*TEAMS, other, plain, WAITING)[0] == ["z"]
        assert codes(reclaim(*TEAMS, other, fixed, WAITING)[1].harms) == ["evicts", harm]


def test_a_quota_within_its_runtime_keeps_its_pods_while_another_is_over():
    held = [job(f"held-{index}", "holder", 1, "n") for index in range(8)]
    modest = team("modest", 0), job("one", "modest", 4, "n")
    victims, result = reclaim(machine("n", 12), *TEAMS[1:], *modest, *held, WAITING)
    assert (len(victims), "one" in victims, result.fewest) == (4, False, False)


def test_a_replacement_that_its_quota_admits_may_take_the_room_back():
    cordoned = machine("spare") | {"spec": {"unschedulable": True}}
    halves = [job(name, "holder", 4, "n") for name in "ab"]
    _, result = reclaim(*TEAMS, cordoned, *halves, WAITING)
    assert codes(result.harms) == ["evicts", "within_runtime", "may_be_taken"]
    assert not result.certain
    assert "may start" in result.outcome
    urgent = [job(name, "holder", 4, "n", priority=10) for name in "ab"]
    assert why_not(*TEAMS, cordoned, *urgent, WAITING) == "taken_first"


def test_a_refused_replacement_of_higher_priority_is_nominated_for_the_room():
    urgent = [job(name, "holder", 4, "n", priority=10) for name in "ab"]
    assert len(reclaim(*TEAMS, *urgent, WAITING)[0]) == 1
    assert why_not(*TEAMS, *urgent, job("lowly", "holder", 0, "n", requests=1), WAITING) == "taken_first"


def test_room_that_comes_free_piecemeal_goes_to_replacements_of_equal_priority():
    lowly = job("lowly", "holder", 0, "n", requests=1, priority=-1)
    assert why_not(*TEAMS, lowly, *SMALL, job("fixed", "holder", 4, "n", preemptible=False), WAITING) == "taken_first"
    victims, result = reclaim(*TEAMS, lowly, *SMALL, job("large", "holder", 4, "n"), WAITING)
    assert (victims, codes(result.harms)) == (["large"], ["evicts", "may_be_taken"])
    urgent = job("urgent", "owed", 4, priority=10, spec={"preemptionPolicy": "Never"})
    assert reclaim(*TEAMS, lowly, *SMALL, job("fixed", "holder", 4, "n", preemptible=False), urgent)[1].certain


def test_a_replacement_is_nominated_for_the_free_cards_beside_its_victim():
    lowly = job("lowly", "holder", 0, "n", requests=1, priority=-1)

    def beside(fixed, victim):
        return *TEAMS, job("fixed", "holder", fixed, "n", preemptible=False), job("a", "holder", victim, "n"), WAITING

    assert why_not(lowly, *beside(4, 2)) == why_not(lowly, *beside(2, 3)) == "taken_first"
    assert reclaim(lowly, *beside(4, 3))[0] == reclaim(*beside(4, 2))[0] == ["a"]


@pytest.mark.parametrize("revoking", [False, True])
@pytest.mark.parametrize("priority", [0, -1])
def test_advice_promises_no_start_where_a_reclaim_is_refused(revoking, priority):
    held = [job(f"held-{index}", "holder", 2, "n", owner="Job/held") for index in range(4)]
    bystander = team("other", 0), job("other", "other", 0, "n", requests=1, priority=priority)
    manifests = *TEAMS, *held, *bystander, job("mine", "owed", 4)
    [advice] = (one for one in ask(*manifests, monitorAllQuotas=revoking).advice if one.code == "reclaim_borrowed")
    if priority:
        assert why_not(*manifests, monitorAllQuotas=revoking) == "taken_first"
        assert "You must also suspend or scale down default/Job/held." in advice.message
    else:
        assert reclaim(*manifests, monitorAllQuotas=revoking)[1].certain
        assert "suspend" not in advice.message


def test_an_earlier_pod_of_another_owed_quota_takes_its_part_first():
    held = [job(f"held-{index}", "holder", 2, "n") for index in range(4)]
    victims, result = reclaim(*TEAMS, team("other", 2), *held, job("first", "other", 2, age=900), WAITING)
    assert (len(victims), codes(result.warnings)) == (3, ["others_start"])


def test_a_department_over_its_min_takes_from_its_own_teams():
    departments = team("ours", 4, is_parent=True), team("theirs", 4, is_parent=True)
    teams = team("owed", 4, parent="ours"), team("sibling", 0, parent="ours"), team("holder", 0, parent="theirs")
    held = [job(f"near-{index}", "sibling", 2, "n") for index in range(2)]
    for checks_parents in (False, True):
        manifests = machine("n"), *departments, *teams, *held, job("far", "holder", 4, "n"), WAITING
        assert reclaim(*manifests, enableCheckParentQuota=checks_parents)[0] == ["near-0", "near-1"]
    # Now the sibling's replacements would start again, so the department would grow at the other one's cost.
    borrowing = team("theirs", 0, is_parent=True)
    assert why_not(machine("n"), departments[0], borrowing, *manifests[3:]) == "taken_first"


def test_a_department_within_its_min_keeps_what_its_teams_lend_each_other():
    cordoned = machine("spare") | {"spec": {"unschedulable": True}}
    theirs = team("theirs", 8, is_parent=True), team("holder", 0, parent="theirs")
    assert why_not(*TEAMS[:2], cordoned, *theirs, job("all", "holder", 8, "n"), WAITING) == "nothing_borrowed"


@pytest.mark.parametrize(("deadline", "code"), [(NOW + 20, "starts_anyway"), (NOW - 600, "nothing_borrowed")])
def test_a_pod_that_is_being_deleted_is_not_reclaimed_twice(deadline, code):
    leaving = job("leaving", "holder", 4, "n")
    leaving["metadata"]["deletionTimestamp"] = timestamp(deadline)
    assert why_not(*TEAMS[:2], team("holder", 4), leaving, *SMALL, WAITING) == code


def test_it_can_be_for_one_workload():
    held = [job(f"held-{index}", "holder", 2, "n") for index in range(4)]
    waiting = job("early", "owed", 2, age=900), job("late", "owed", 2)
    assert len(reclaim(*TEAMS, *held, *waiting)[0]) == 2
    assert len(reclaim(*TEAMS, *held, *waiting, workload="default/Job/early")[0]) == 1
    assert why_not(*TEAMS, *held, *waiting, workload="default/Job/none") == "not_waiting"


def test_a_review_refuses_victims_that_are_not_justified():
    others = job("fixed", "holder", 1, "n", preemptible=False), job("own", "within", 2, "n")
    held = [job(f"held-{index}", "holder", 1, "n") for index in range(5)]
    manifests = *TEAMS[:2], team("holder", 2), team("within", 2), *others, *held, job("new", "owed", 2)
    pods = {one.name: one for one in read(POD, manifests)}
    names = [f"held-{index}" for index in range(5)]
    for victims, code in (
        (["fixed"], "not_preemptible"),
        (["new"], "not_preemptible"),
        (["own"], "not_borrowed"),
        (names[:1], "would_not_start"),
        (names[:3], "needless"),
        (names, "below_min"),
    ):
        with pytest.raises(Invalid) as raised:
            review(trials_of(manifests), [pods[name] for name in victims])
        assert codes(raised.value.problems) == [code]


def test_a_long_wait_is_reclaimed_in_parts_among_many_other_pending_workloads():
    machines = [machine(f"n{index:02}") for index in range(12)]
    held = [job(f"held-{index}", "holder", 1, f"n{index // 8:02}", owner="Job/held") for index in range(96)]
    hopeless = [job(f"stuck-{index}", "holder", 9, age=900) for index in range(40)]
    waiting = [job(f"new-{index}", "owed", 8, owner="Job/new") for index in range(10)]
    other = team("other", 8), job("first", "other", 8, age=900)
    victims, result = reclaim(*machines, team("owed", 80), team("holder", 0), *other, *held, *hopeless, *waiting)
    assert (len(victims), len(result.started[0].pods)) == (MAX_VICTIMS, 7)
    assert codes(result.warnings) == ["still_owed", "others_start"]


def test_under_enforced_budgets_room_is_made_on_a_model_that_has_budget():
    models = {f"{model}-{index}": model for model in ("A100", "H100") for index in range(12)}
    machines = [budget_worlds.machine(name, model) for name, model in models.items()]
    held = [job(f"on-{name}", "holder", 8, name) for name in models if name.startswith("A100")]
    held += [job(f"on-{name}-{n}", "holder", 2, name) for name in models if name.startswith("H100") for n in range(4)]
    owed = budget_worlds.team("owed", {"A100": 0, "H100": 8}, min=gpus(8))
    waiting = budget_worlds.worker("new", 8, quota="owed")
    victims, result = reclaim(*machines, owed, team("holder", 0), *held, waiting, enforced=Decorators({}))
    assert (len(victims), result.certain) == (4, True)
    assert all(name.startswith("on-H100") for name in victims)


def test_an_ungated_replacement_is_nominated_before_the_gate_of_the_owed_pod_is_lifted():
    owed = budget_worlds.team("owed", {"H100": 8}, min=gpus(8)), budget_worlds.worker("new", 8, quota="owed")
    lowly = job("lowly", "holder", 0, "n", requests=1, priority=-1)
    manifests = budget_worlds.machine("n", "H100"), *owed, lowly, job("all", "holder", 8, "n")
    assert why_not(*manifests, team("holder", 0), enforced=Decorators({})) == "taken_first"
    assert reclaim(*manifests, budget_worlds.team("holder", {"H100": 8}), enforced=Decorators({}))[1].certain


class RandomCase:
    """Full nodes, and the answer by brute force. It shares nothing with the search but the start engine."""

    def __init__(self, seed):
        rng = random.Random(seed)
        sizes = {f"n{index}": rng.choice([4, 6, 8]) for index in range(rng.randint(1, 3))}
        capacity = sum(sizes.values())
        self.mins = {"owed": rng.randint(2, capacity // 2 + 1)}
        self.mins |= {name: rng.randint(0, (capacity - self.mins["owed"]) // 2) for name in "ab"}
        self.running, self.cards, self.teams, self.free_beside = [], {}, {}, {}
        self.fixed = [machine(name, size) for name, size in sizes.items()]
        self.fixed += [team(name, low) for name, low in self.mins.items()]

        def new(name, team_name, cards, *where, **options):
            self.cards[name], self.teams[name] = cards, team_name
            return job(name, team_name, cards, *where, **options)

        for name, free in sizes.items():
            while free > rng.choice([0, 0, 1]) and len(self.running) < 7:
                free -= (cards := rng.randint(1, min(free, 4)))
                options = {"preemptible": rng.random() < 0.85} | ({"owner": None} if rng.random() < 0.15 else {})
                self.running.append(new(f"r{len(self.running)}", rng.choice("ab"), cards, name, **options))
            self.free_beside |= {pod: free for pod in self.cards if pod not in self.free_beside}
        count = rng.randint(1, 3)
        size = rng.randint(1, max(self.mins["owed"] // count, 1))
        together = gang("train", count) if rng.random() < 0.4 else {}
        self.fixed += [new(f"w{index}", "owed", size, owner="Job/w", **together) for index in range(count)]
        self.count, self.size = count, size
        if rng.random() < 0.4:
            self.fixed.append(new("rival", rng.choice("ab"), rng.randint(1, 3), age=rng.choice([10, 900])))
        self.options = {"enableRuntimeQuota": rng.random() < 0.6}

    def starts(self, victims):
        """How many of the owed team's pods start within its min, in a cluster that is built without the victims."""
        is_gang = any("train" in str(one) for one in self.fixed)
        needed = self.size * (self.count if is_gang else 1)
        part = needed - 1 if victims and all(self.cards[name] < needed for name in victims) else 0
        if len(victims) == 1:
            [only] = victims
            part = min(part, max(needed - self.cards[only], self.free_beside[only]))
        manifests = list(self.fixed)
        for one in self.running:
            name = one["metadata"]["name"]
            if name not in victims:
                manifests.append(one)
            elif "ownerReferences" in one["metadata"]:
                manifests.append(job(name, self.teams[name], self.cards[name], age=0))
        # A small pod takes the room of the first victim to leave, before there is enough for the owed ones.
        pending = group_pods(
            replace(one, created=0) if one.quota_label != "owed" and self.cards[one.name] <= part else one
            for one in read(POD, manifests)
            if not one.node
        )
        results = started_pods(inputs_of(manifests, **self.options), pending)
        started = sum(one.quota_label == "owed" for _, pods in results for one in pods)
        within = self.mins["owed"] // self.size
        return 0 if is_gang and started > within else min(started, within)

    def is_allowed(self, victims):
        names = [one["metadata"]["name"] for one in self.running]
        return all(
            sum(self.cards[name] for name in names if self.teams[name] == holder and name not in victims)
            >= self.mins[holder]
            for holder in {self.teams[name] for name in victims}
        )

    def best(self):
        """The most pods that can start, and the fewest victims for that."""
        names = [one.name for one in read(POD, self.running) if one.preemptible]
        sets = (victims for size in range(len(names) + 1) for victims in combinations(names, size))
        starts, fewest = max((self.starts(victims), -len(victims)) for victims in sets if self.is_allowed(victims))
        return starts, -fewest


def test_random_reclaims_start_the_pods_need_every_victim_and_match_brute_force():
    helped = 0
    for seed in range(60):
        case = RandomCase(seed)
        most, fewest = case.best()
        try:
            victims, result = reclaim(*case.fixed, *case.running, **case.options)
        except Invalid as invalid:
            assert fewest == 0, (seed, str(invalid))
            continue
        helped += 1
        assert case.is_allowed(victims), seed
        assert case.starts(victims) == most == case.starts(()) + len(result.started[0].pods), seed
        assert all(case.starts(set(victims) - {name}) < most for name in victims), seed
        assert result.fewest == (len(victims) == fewest), seed
        # Only a runtime makes koordui prefer more victims, of a quota that is over it.
        assert result.fewest or case.options["enableRuntimeQuota"], seed
    assert helped > 20
