import msgspec
import pytest

from koordui.core.nodes import NODE, RESERVATION, reservation
from koordui.core.pods import POD, REPLACE_RESOURCES
from koordui.core.resources import format_resources, parse_resources
from tests.builders import node, pod


def container(cpu, **fields):
    return {"resources": {"requests": {"cpu": cpu}}, **fields}


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [container(1), container(2)]}, "3"),
        ({"initContainers": [container(5)]}, "5"),
        ({"initContainers": [container(2, restartPolicy="Always"), container(5)]}, "7"),
        ({"initContainers": [container(2), container(2, restartPolicy="Always")]}, "3"),
        ({"resources": {"requests": {"cpu": 9}}}, "9"),
        ({"containers": [{"resources": {"limits": {"cpu": 4}}}]}, "4"),
    ],
)
def test_a_pods_request_is_its_effective_one(spec, cpu):
    assert format_resources(POD.read(pod("p", requests=1, spec=spec)).request.containers) == {"cpu": cpu}


def test_deprecated_resource_names_are_renamed():
    request = POD.read(pod("p", requests={"koordinator.sh/batch-cpu": 5})).request
    assert list(request.containers) == ["kubernetes.io/batch-cpu"]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ("cpu : x/cpu, memory:", {"x/cpu": 2000}),
        ("cpu:x/first,cpu:x/last", {"x/last": 2000, "memory": 1}),
        ("cpu:memory", {"cpu": 2, "memory": 1}),
        ("cpu:memory,memory:", {"memory": 2000}),
        ("cpu,a:b:c", {"cpu": 2, "memory": 1}),
    ],
)
def test_replace_resources_erases_and_then_renames(annotation, expected):
    manifest = pod("p", requests={"cpu": 2, "memory": 1}, annotations={REPLACE_RESOURCES: annotation})
    assert POD.read(manifest).replaced.containers == parse_resources(expected)


def test_a_pod_keeps_only_koordinators_annotations():
    assert not POD.read(pod("p", annotations={"kubectl.kubernetes.io/last-applied-configuration": "{}"})).annotations


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ('{"resources": {"cpu": "9"}, "reservedCPUs": "0-3,2,8"}', {"cpu": 5}),
        ('{"Resources": {"memory": "1Gi"}, "applyPolicy": null}', {"memory": "1Gi"}),
        ('{"resources": {"memory": "1Gi"}, "reservedCPUs": "x"}', {}),
        ("{", {}),
    ],
)
def test_a_reservation_is_read_as_the_scheduler_reads_it(annotation, expected):
    assert reservation(NODE.read(node("n", annotations={RESERVATION: annotation}))).resources == parse_resources(
        expected
    )


def test_a_node_keeps_its_taints_and_its_cordon():
    taints = [
        {"key": "gpu", "value": "h100", "effect": "NoSchedule"},
        {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "timeAdded": "2027-01-01T00:00:00Z"},
    ]
    record = NODE.read(node("n") | {"spec": {"unschedulable": True, "taints": taints}})
    assert record.cordoned
    assert list(map(str, record.taints)) == ["gpu=h100:NoSchedule", "node.kubernetes.io/unreachable:NoExecute"]


def test_only_a_tainted_node_is_stored_differently_than_before_taints_were_kept():
    """The mirror rewrites a row when its text changes, so the first list after an upgrade adds the taints."""
    earlier = b'{"name":"n"}'
    plain, tainted = ({"metadata": {"name": "n"}, "spec": {"taints": taints}} for taints in ([], [{"key": "a"}]))
    assert msgspec.json.decode(earlier, type=NODE.record).taints == ()
    assert msgspec.json.encode(NODE.read(plain)) == earlier != msgspec.json.encode(NODE.read(tainted))
