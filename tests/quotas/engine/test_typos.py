import pytest

from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU
from quotas.engine.records import Spec, quota_from
from quotas.engine.typos import describe_quantity, typos_in_quota


def warnings(resource, quantity, side="max"):
    return list(typos_in_quota(quota_from("team", Spec("default", **{side: {resource: quantity}}))))


@pytest.mark.parametrize("side", ["min", "max"])
@pytest.mark.parametrize(
    ("resource", "quantity", "words"),
    [
        ("memory", 64, "means 64 bytes. Did you mean 64Gi or 64Mi?"),
        ("memory", "4096", "means 4 KiB. Did you mean 4096Gi or 4096Mi?"),
        ("memory", "500m", "means 0.5 bytes. Did you mean 500Mi?"),
        ("ephemeral-storage", "100", "means 100 bytes"),
        ("hugepages-2Mi", "512", "means 512 bytes"),
        (BATCH_MEMORY, "1.5", "Did you mean 1.5Gi"),
        ("koordinator.sh/gpu-memory", "80", "means 80 bytes"),
        (BATCH_CPU, 8, "means 0.008 cores. This resource counts 1000 for each core, so for 8 cores write 8000."),
        (BATCH_CPU, "500m", "for 0.5 cores write 500."),
        (MID_CPU, "128", "for 128 cores write 128000."),
        ("koordinator.sh/batch-cpu", "8", "means 0.008 cores"),
        (GPU, 4, "means 0.04 cards. This resource counts 100 for each card, so for 4 cards write 400."),
        ("koordinator.sh/gpu-core", "16", "write 1600."),
        ("gpu-model/A100", "8", "write 800."),
        ("nvidia.com/gpu", "0.5", "whole cards"),
        ("cpu", "16Gi", "Gi is a unit of memory."),
        ("cpu", "500M", "Did you mean 500m?"),
    ],
)
def test_an_amount_in_the_wrong_unit_is_pointed_out(side, resource, quantity, words):
    (warning,) = warnings(resource, quantity, side)
    assert (warning.code, warning.field) == ("suspicious_quantity", f"{side}.{resource}")
    assert words in warning.message


@pytest.mark.parametrize(
    ("resource", "meant"),
    [
        ("gpu", "nvidia.com/gpu (in cards) or koordinator.sh/gpu-memory-ratio"),
        ("GPUs", "nvidia.com/gpu (in cards)"),
        ("nvidia/gpu", "nvidia.com/gpu"),
        ("batch-cpu", BATCH_CPU),
        ("batch_memory", BATCH_MEMORY),
        ("koordinator.sh/mid-cpu", MID_CPU),
        ("kubernetes.io/gpu-core", "koordinator.sh/gpu-core"),
        ("CPU", "cpu"),
        ("mem", "memory"),
        ("requests.cpu", "cpu"),
        ("limits.nvidia.com/gpu", "nvidia.com/gpu"),
    ],
)
def test_a_resource_that_no_pod_requests_is_pointed_out(resource, meant):
    (warning,) = warnings(resource, "8Gi" if "mem" in resource else 8)
    assert (warning.code, warning.field) == ("suspicious_resource", f"max.{resource}")
    assert f"Did you mean {meant}" in warning.message


@pytest.mark.parametrize(
    ("resource", "quantities"),
    [
        ("cpu", [0, "100m", 8, "8000", "20k", "4611686018427387"]),
        ("memory", [0, "64Mi", "64G", "1073741825", "1e9", "1288490188800m"]),
        ("hugepages-64Ki", ["128Ki"]),
        (BATCH_CPU, [0, 100, 250, 500, 1000, 1001, "8k", "1M"]),
        ("koordinator.sh/batch-cpu", ["8k"]),
        (GPU, [0, 10, 25, 50, 100, 133, 400]),
        ("nvidia.com/gpu", [1, 4]),
        ("nvidia.com/mig-1g.5gb", [7]),
        ("amd.com/gpu", [4]),
        ("volcano.sh/vgpu-memory", [3000]),
        ("pods", [9]),
        ("licences", [3]),
    ],
)
def test_right_values_raise_no_alarm(resource, quantities):
    assert [warning for quantity in quantities for warning in warnings(resource, quantity)] == []


@pytest.mark.parametrize(
    ("resource", "quantity", "words"),
    [
        ("memory", "1", "1 byte"),
        ("memory", "64G", "59.6 GiB"),
        ("cpu", "500m", "0.5 cores"),
        ("cpu", "100u", "less than 0.001 cores"),
        ("cpu", "0", "0 cores"),
        (GPU, "100", "1 card"),
        ("volcano.sh/vgpu-memory", "3k", "3,000"),
    ],
)
def test_meaning(resource, quantity, words):
    assert describe_quantity(resource, quantity) == words
