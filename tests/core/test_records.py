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
