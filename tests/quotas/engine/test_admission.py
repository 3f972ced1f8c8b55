import pytest
from hypothesis import given

from koordui.core.pods import POD
from quotas.engine.admission import admit, admit_new
from quotas.engine.revoking import victims
from tests.builders import pod, quota
from tests.quotas.engine.worlds import GPU, NOW, clusters, quick, read, state_of


def verdict(waiting, *others, **options):
    return admit(state_of(waiting, *others, **options), POD.read(waiting))


def test_a_refusal_gives_the_numbers():
    running = pod("r", quota="a", requests=8, node="n")
    reason = verdict(pod("p", quota="a", requests=4), running, quota("a", max=10)).reason
    assert reason == "a has a runtime of 10 cores for cpu and uses 8 cores, so a request for 4 cores is 2 cores short."


def test_a_non_preemptible_pod_must_fit_within_min():
    [short] = verdict(pod("p", quota="a", requests=5, preemptible=False), quota("a", min=3, max=10)).shortfalls
    assert (short.check, short.missing) == ("min", 2 * 10**9)


def test_a_quota_over_in_one_resource_refuses_pods_that_ask_for_another():
    over = pod("r", quota="a", requests={GPU: 2}, node="n")
    result = verdict(
        pod("p", quota="a", requests=1), over, quota("a", max={"cpu": 9, GPU: 1}), cluster={"cpu": 9, GPU: 4}
    )
    assert [short.resource for short in result.shortfalls] == [GPU]


@pytest.mark.parametrize("checked", [False, True])
def test_a_parent_refuses_only_when_parents_are_checked(checked):
    tree = [quota("dept", max=10), quota("a", parent="dept", max=10), quota("b", parent="dept", max=10)]
    pods = [pod("p", quota="a", requests=4), pod("r", quota="b", requests=9, node="n")]
    assert verdict(*pods, *tree, enableCheckParentQuota=checked).admitted is not checked


def test_new_replicas_raise_the_runtime_of_an_idle_quota():
    state, replica = state_of(quota("a", max=10)), POD.read(pod("p", quota="a", requests=2))
    assert [admit_new(state, replica, count).admitted for count in (5, 6)] == [True, False]


@quick
@given(clusters())
def test_a_hypothetical_pod_is_judged_as_it_would_be_once_created(cluster):
    manifests, options = cluster
    for manifest in (each for each in manifests if each.get("status") == {"phase": "Pending"}):
        others = [each for each in manifests if each is not manifest]
        assert admit_new(state_of(*others, **options), POD.read(manifest)) == verdict(manifest, *others, **options)


def evicted(*manifests, **options):
    return [each.name for each in victims(state_of(*manifests, **options), read(POD, manifests), NOW)["a"]]


def test_revoking_takes_the_least_important_pods_and_spares_what_fits():
    pods = [
        pod("pinned", quota="a", requests=4, node="n", priority=0, preemptible=False),
        pod("small", quota="a", requests=1, node="n", priority=1),
        pod("large", quota="a", requests=5, node="n", priority=2),
        pod("vital", quota="a", requests=4, node="n", priority=3),
    ]
    assert evicted(quota("a", max=10), *pods) == ["large"]


def test_the_priority_transformer_ranks_a_pod_by_its_class():
    pods = [pod("plain", quota="a", requests=5, node="n"), pod("ranked", quota="a", requests=5, node="n", priority=9)]
    assert evicted(quota("a", max=5), *pods, PriorityTransformer=True) == ["ranked"]
