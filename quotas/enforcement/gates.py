"""Finds the pods that carry koordui's gate, and sends patches to pods."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from django.db.models import QuerySet
from msgspec import Struct, field

from koordui.cluster.client import ApiClient
from koordui.cluster.connection import ApiError
from koordui.cluster.models import PENDING_PODS
from koordui.core.kinds import ApiStruct, Metadata
from koordui.core.pods import POD, Pod
from quotas.enforcement.manifests import Json, lifting_patch
from quotas.engine.enforcement import BUDGET_GATE

MAX_IN_FLIGHT = 16
_STRATEGIC_PATCH = "application/strategic-merge-patch+json"


class GatedPod(Struct, frozen=True, gc=False):
    """A few fields of a pod's record, which are quick to decode."""

    namespace: str
    name: str
    uid: str = ""
    gates: tuple[str, ...] = ()
    created: float | None = None
    deleted: float | None = None

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class _Gate(ApiStruct):
    name: str = ""


class _Spec(ApiStruct):
    scheduling_gates: list[_Gate] = []


class _LivePod(ApiStruct):
    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)


_decode = msgspec.json.Decoder(GatedPod).decode


def gated_rows(pods: QuerySet[Any]) -> QuerySet[Any]:
    """Those of the mirror's pod rows that may have the gate."""
    return pods.filter(PENDING_PODS, record__contains=f'"{BUDGET_GATE}"')


def gated_pods(pods: QuerySet[Any]) -> list[GatedPod]:
    """Those of the mirror's pod rows that have the gate, and are not being deleted."""
    candidates = map(_decode, gated_rows(pods).values_list("record", flat=True))
    return [pod for pod in candidates if BUDGET_GATE in pod.gates and pod.deleted is None]


def live_gated_pods(api: ApiClient) -> list[GatedPod]:
    """The pods that have the gate now, whatever the mirror shows."""
    pages = api.pages(POD.path(), {"fieldSelector": "spec.nodeName="})
    pods = (msgspec.json.decode(item, type=_LivePod) for page in pages for item in page.items)
    gated = (pod.metadata for pod in pods if _Gate(BUDGET_GATE) in pod.spec.scheduling_gates)
    return [GatedPod(metadata.namespace, metadata.name, metadata.uid) for metadata in gated]


def patch_pods(api: ApiClient, patches: dict[str, Json]) -> dict[str, ApiError]:
    """Send a patch to the pod with each key, and return the failures. A pod that is gone is not a failure."""
    failures: dict[str, ApiError] = {}
    overloaded: list[ApiError] = []

    def send(key: str) -> None:
        if overloaded:
            failures[key] = overloaded[0]
            return
        try:
            api.write("PATCH", POD.path(*key.split("/")), patches[key], _STRATEGIC_PATCH)
        except ApiError as error:
            if error.status != 404 and "metadata.uid" not in str(error):
                failures[key] = error
            if error.status in (0, 429):
                overloaded.append(error)

    with ThreadPoolExecutor(MAX_IN_FLIGHT) as pool:
        list(pool.map(send, patches))
    return failures


def lift(api: ApiClient, pods: Iterable[GatedPod | Pod]) -> dict[str, ApiError]:
    return patch_pods(api, {pod.key: lifting_patch(pod.uid) for pod in pods})
