"""The annotations and status that koord-scheduler writes on each quota."""

from collections.abc import Iterator

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.resources import format_resources
from koordui.sandbox.demo.layout import Layout
from koordui.sandbox.demo.nodes import compact, node
from koordui.sandbox.demo.pods import pod_manifest
from koordui.sandbox.resources import Manifest
from quotas.engine.records import ELASTIC_QUOTA
from quotas.engine.status import compute_from

_ANNOTATED = (
    "runtime",
    "request",
    "child_request",
    "guaranteed",
    "allocated",
    "non_preemptible_request",
    "non_preemptible_used",
)


def written_back(quotas: list[Manifest], layout: Layout, now: float) -> Iterator[Manifest]:
    running = (pod_manifest(planned, machine.name) for machine in layout.machines for planned in machine.pods)
    pods = (POD.read(pod) for group in (running, map(pod_manifest, layout.pending)) for pod in group)
    nodes = (NODE.read(node(machine, now)) for machine in layout.machines)
    state = compute_from(map(ELASTIC_QUOTA.read, quotas), pods, nodes, KoordinatorConfig(), now)
    for quota in quotas:
        status = state.statuses[quota["metadata"]["name"]]
        annotations = quota["metadata"].setdefault("annotations", {})
        for name in _ANNOTATED:
            key = "quota.scheduling.koordinator.sh/" + name.replace("_", "-")
            annotations[key] = compact(format_resources(getattr(status, name)))
        yield quota | {"status": {"used": format_resources(status.used)}}
