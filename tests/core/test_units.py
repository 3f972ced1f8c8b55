from koordui.core.resources import BATCH_CPU, GPU, RENAMES
from koordui.core.units import title_of


def test_a_gpu_resource_goes_by_its_kubernetes_name():
    assert [title_of(name) for name in (GPU, "nvidia.com/gpu", BATCH_CPU)] == [GPU, "nvidia.com/gpu", "Batch CPU"]


def test_no_two_resources_have_the_same_title():
    names = {"cpu", "CPU", "memory", "Memory", "gpu", "nvidia.com/gpu", "batch-cpu", *RENAMES, *RENAMES.values()}
    assert len(set(map(title_of, names))) == len(names)
