import pytest
from hypothesis import given

from koordui.core.pods import POD
from quotas.engine.admission import admit
from quotas.engine.revoking import victims
from tests.builders import pod, quota
from tests.quotas.engine.worlds import GPU, NOW, clusters, explain_new, quick, read, state_of


def admission_of(waiting, *others, **options):
    return admit(state_of(waiting, *others, **options), POD.read(waiting))


def test_a_refusal_gives_the_numbers():
    running = pod("r", quota="a", requests=8, node="n")
    reason = admission_of(pod("p", quota="a", requests=4), running, quota("a", max=10)).reason
    assert reason == (
        "The cpu runtime of a is 10 cores. It already uses 8 cores, so a request for 4 cores would exceed that limit "
        "by 2 cores."
    )


@pytest.mark.parametrize(
    ("quotas", "cause"),
    [
        # The parent's min is scaled to a third of 100 cores, and the child's to 30% of that.
        (
            [
                *(quota(name, min=100, max=100, lends=False) for name in ("d", "e", "f")),
                quota("a", parent="d", min=30, max=100, weight=1),
                quota("b", parent="d", min=70, max=100, lends=False),
            ],
            ", because the scheduler rounds down",
        ),
        ([quota("a", max="9999m")], ""),
        (
            [quota("d", max=10), quota("a", parent="d", max=10), quota("b", parent="d", min="1m", max=1, lends=False)],
            "",
        ),
    ],
)
def test_a_runtime_that_just_misses_is_exact_and_rounding_is_blamed_only_if_it_is_the_cause(quotas, cause):
    running, waiting = pod("r", quota="a", requests=8, node="n"), pod("p", quota="a", requests=2)
    result = admission_of(waiting, running, *quotas)
    assert result.reason == (
        f"The cpu runtime of a is 9.999 cores{cause}. It already uses 8 cores, so a request for 2 cores would exceed "
        "that limit by 0.001 cores."
    )
    assert explain_new(state_of(running, *quotas), POD.read(waiting)).admission == result


def test_memory_that_just_misses_is_given_exactly():
    limit = {"memory": 2**30 - 1}
    result = admission_of(
        pod("p", quota="a", requests={"memory": "1Gi"}), quota("a", max=limit), cluster={"memory": "8Gi"}
    )
    assert result.reason == (
        "The memory runtime of a is 1,073,741,823 bytes. A request for 1Gi would exceed that limit by 1 byte."
    )


def test_a_non_preemptible_pod_must_fit_within_min():
    [short] = admission_of(pod("p", quota="a", requests=5, preemptible=False), quota("a", min=3, max=10)).shortfalls
    assert (short.check, short.missing) == ("min", 2 * 10**9)


def test_a_quota_over_in_one_resource_refuses_pods_that_ask_for_another():
    over = pod("r", quota="a", requests={GPU: 2}, node="n")
    result = admission_of(
        pod("p", quota="a", requests=1), over, quota("a", max={"cpu": 9, GPU: 1}), cluster={"cpu": 9, GPU: 4}
    )
    assert [short.resource for short in result.shortfalls] == [GPU]


@pytest.mark.parametrize("checked", [False, True])
def test_a_parent_refuses_only_when_parents_are_checked(checked):
    tree = [quota("dept", max=10), quota("a", parent="dept", max=10), quota("b", parent="dept", max=10)]
    pods = [pod("p", quota="a", requests=4), pod("r", quota="b", requests=9, node="n")]
    assert admission_of(*pods, *tree, enableCheckParentQuota=checked).admitted is not checked


def test_new_replicas_raise_the_runtime_of_an_idle_quota():
    state, replica = state_of(quota("a", max=10)), POD.read(pod("p", quota="a", requests=2))
    assert [explain_new(state, replica, count).admission.admitted for count in (5, 6)] == [True, False]


@quick
@given(clusters())
def test_a_hypothetical_pod_is_judged_as_it_would_be_once_created(cluster):
    manifests, options = cluster
    for manifest in (found for found in manifests if found.get("status") == {"phase": "Pending"}):
        others = [other for other in manifests if other is not manifest]
        planned = explain_new(state_of(*others, **options), POD.read(manifest))
        assert planned.admission == admission_of(manifest, *others, **options)


def evicted(*manifests, **options):
    return [victim.name for victim in victims(state_of(*manifests, **options), read(POD, manifests), NOW)["a"]]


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
