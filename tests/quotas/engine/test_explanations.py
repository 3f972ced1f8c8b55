import pytest
from hypothesis import given

from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.core.resources import total
from quotas.engine.admission import admit, charge_for
from quotas.engine.derivation import QuotaAmount, derive
from quotas.engine.explanations import explain
from quotas.engine.records import ROOT
from quotas.engine.status import compute
from quotas.engine.suggestions import instructions, suggest
from quotas.engine.workloads import group_pods
from tests.builders import pod, quota
from tests.quotas.engine.worlds import clusters, explain_new, quick, read, state_of, with_specs

WAITING = pod("p", quota="a", requests=30)
RIVAL = pod("r", quota="b", requests=100, node="n")


def suggestion_for(state, waiting, may_take=True):
    return suggest(state, charge_for(state, [waiting]), admit(state, waiting).shortfalls, may_take=may_take)


@pytest.mark.parametrize(
    ("others", "binding", "remedy"),
    [
        ([quota("a", max=20)], "own_max", "Raise the cpu max of a to 30 cores."),
        ([quota("a", parent="d", max=50), quota("d", max=20)], "ancestor", "Raise the cpu max of d to 30 cores."),
        (
            [quota("a", max=50, weight=1), quota("b", max=100, weight=9999), RIVAL],
            "sibling",
            "Raise the cpu min of a to 30 cores.",
        ),
        (
            [quota("a", min=30, max=30), quota("b", min=90, max=90, lends=False)],
            "sibling",
            "Lower the cpu min of b to 70 cores.",
        ),
        ([quota("a", max=50, weight={"memory": 1})], "weight", "Raise the cpu shared weight of a to 50."),
        (
            [quota("a", max=50), pod("stray", requests=80, node="n")],
            "cluster",
            None,
        ),
    ],
)
def test_the_binding_limit_is_named_with_its_remedy(others, binding, remedy):
    state, waiting = state_of(WAITING, *others), POD.read(WAITING)
    suggestion = suggestion_for(state, waiting)
    assert (explain(state, [waiting]).causes[0].binding, suggestion and instructions(suggestion)) == (binding, remedy)
    assert (suggestion_for(state, waiting, may_take=False) is None) == (remedy is None or "Lower" in remedy)


def test_a_parents_min_grows_only_by_what_it_has_not_got_to_spare():
    tree = [quota("d", min=10, max=50), quota("a", parent="d", min=2, max=50), quota("b", parent="d", min=5, max=50)]
    waiting = pod("p", quota="a", requests=8, preemptible=False)
    suggestion = suggestion_for(state_of(*tree, waiting), POD.read(waiting))
    assert {name: spec.min for name, spec in suggestion.specs.items()} == {
        "d": {"cpu": "13"},
        "a": {"cpu": "8"},
    }


def test_each_pod_of_a_job_can_fit_while_the_job_cannot():
    manifests = [pod(f"p{index}", quota="a", requests=4, owner="Job/train") for index in range(3)]
    state = state_of(quota("a", max=10), *manifests)
    [job] = group_pods(read(POD, manifests))
    assert all(admit(state, member).admitted for member in job.pods)
    assert explain(state, job.pods).summary.startswith("2 of 3 pods would fit.")
    assert explain_new(state_of(quota("a", max=10)), job.pods[0], 3).fitting == 2


def test_the_quota_check_does_not_guess_what_else_blocks_a_pod():
    assert explain(state_of(WAITING, quota("a", max=50)), [POD.read(WAITING)]).summary == "The request fits within a."


def test_a_gang_outranks_the_owner():
    gang = {"gang.scheduling.koordinator.sh/name": "g"}
    pods = read(POD, [pod("a", owner="Job/x", annotations=gang), pod("b", owner="Job/y", annotations=gang), pod("c")])
    assert [(found.name, len(found.pods)) for found in group_pods(pods)] == [("Gang/g", 2), ("Pod/c", 1)]


@quick
@given(clusters())
def test_a_suggested_change_is_valid_and_admits_the_pod(cluster):
    manifests, options = cluster
    state = state_of(*manifests, **options)
    for waiting in (found for found in read(POD, manifests) if not found.node):
        if suggestion := suggestion_for(state, waiting):
            after = compute(with_specs(state, suggestion.specs), state.demand, state.total, state.config)
            assert admit(after, waiting).admitted
            for name, edited in after.tree.quotas.items():
                promised = total(after.tree.quotas[child].min for child in after.tree.children.get(name, ()))
                assert name == ROOT or all(
                    promised.get(key, 0) <= low <= edited.max[key] for key, low in edited.min.items()
                )


def test_a_derivation_runs_from_the_top_and_names_lenders_and_borrowers():
    tree = [quota("d", min=40, max=40), quota("a", parent="d", min=10, max=40), quota("b", parent="d", min=30, max=40)]
    top, own = derive(state_of(*tree, WAITING, pod("q", quota="b", requests=10)), "a")["cpu"]
    assert (top.quota, top.available, own.available) == ("d", 100 * UNIT, 40 * UNIT)
    assert (own.lenders, own.borrowers) == ([QuotaAmount("b", 20 * UNIT)], [QuotaAmount("a", 20 * UNIT)])
