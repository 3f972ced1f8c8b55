"""Nodes and requests under each of the names that a GPU has."""

from typing import get_args

from koordui.core.resources import GPU
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine.gpu_holes import HoleCode
from tests.builders import node
from tests.people import API


def every_name(cards, gibibytes=80):
    """What the GPUs field writes for a whole number of cards."""
    percents = dict.fromkeys((GPU, GPU_CORE, GPU_MEMORY_RATIO), str(cards * 100))
    return {PLUGIN_GPU: str(cards), **percents, GPU_MEMORY: f"{cards * gibibytes}Gi" if cards else "0"}


def gpu_node(name="n1", cards=8, gibibytes=80, shared=True):
    offered = {"cpu": 64, "memory": "256Gi", "pods": 110} | every_name(cards, gibibytes)
    return node(name, allocatable=offered | ({GPU_SHARED: cards * 100} if shared else {}))


def gpu_findings(client):
    """The findings about holes, by code."""
    findings = client.get(f"{API}/findings/").json()["results"]
    return {finding["code"]: finding for finding in findings if finding["code"] in get_args(HoleCode)}


def share(percent):
    """A request for ``koordinator.sh/gpu``, as the pod webhook stores it."""
    return {GPU_CORE: percent, GPU_MEMORY_RATIO: percent, GPU_SHARED: max(percent // 100, 1)}
