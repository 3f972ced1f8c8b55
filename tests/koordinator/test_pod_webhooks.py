"""A random pod under random ClusterColocationProfiles is stored, or refused, as koordui says."""

import copy
import random

import pytest
from msgspec.structs import replace

from koordui.cluster.connection import ApiError
from koordui.core.pods import POD, QUOTA_LABEL
from koordui.core.resources import BATCH_CPU, GPU, MID_CPU
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.resources import RESOURCES, manifest
from noderesources.engine.inputs import BATCH, FREE, MID, PROD, QOS_LABEL
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine.admission_inputs import COLOCATION_PROFILE, PRIORITY_CLASS, AdmissionInputs
from quotas.engine.workload_manifests import read_workload
from tests.builders import quota
from tests.koordinator import programs
from tests.quotas.engine.worlds import state_of
from tests.stack import eventually

SEEDS = 20
PODS = 40
QUOTAS = [quota("dept", is_parent=True, min=8, max=8), quota("team", parent="dept", min=8, max=8)]
NAMESPACES = {"plain": {}, "colocated": {"colocate": "yes"}}
CLASSES = [PROD, MID, BATCH, FREE, "patient"]
AMOUNTS = {
    "cpu": ["0", "500m", "1", "2"],
    "memory": ["1Gi", "2Gi"],
    BATCH_CPU: ["1000"],
    MID_CPU: ["1000"],
    PLUGIN_GPU: ["1", "2", "500m"],
    GPU: ["50", "100", "200"],
    GPU_CORE: ["50", "200"],
    GPU_MEMORY: ["4Gi"],
    GPU_MEMORY_RATIO: ["50", "200"],
    GPU_SHARED: ["1", "2"],
}
PATCHES = [
    {"metadata": {"labels": {"patched": "yes", "tier": None}}},
    {"spec": {"tolerations": [{"key": "spot", "operator": "Exists"}], "nodeSelector": {"pool": "spot"}}},
    {"spec": {"containers": [{"name": "c0", "resources": {"limits": {"cpu": "4", "memory": "4Gi"}}}]}},
    {"spec": {"containers": [{"name": "proxy", "image": "proxy", "resources": {"limits": {"cpu": "1"}}}]}},
    {"spec": {"initContainers": [{"name": "wait", "image": "wait", "resources": {"requests": {"cpu": "3"}}}]}},
    {"spec": {"priorityClassName": PROD}},
]


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        programs.prepare(plane)
        plane.client.create(manifest("PriorityClass", "patient", value=50, preemptionPolicy="Never"))
        for name, labels in NAMESPACES.items():
            plane.client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        with programs.KoordManager(plane, plane.folder):
            for each in QUOTAS:
                plane.client.create(each)
            yield plane.client


def some(rng, chance, choices):
    """Each key with that chance, and with one of its values."""
    return {key: copy.deepcopy(rng.choice(values)) for key, values in choices.items() if rng.random() < chance}


def random_profile(rng, name):
    spec = some(
        rng,
        0.3,
        {
            "namespaceSelector": [{"matchLabels": {"colocate": "yes"}}, {}],
            "probability": [0, 100, "100%"],
            "labels": [{QUOTA_LABEL: "team"}, {"tier": "offline"}],
            "labelKeysMapping": [{"tier": "copied"}],
            "labelSuffixes": [{"tier": "-x"}],
            "schedulerName": ["koord-scheduler"],
            "koordinatorPriority": [7],
            "patch": PATCHES,
        },
    )
    kinds = [
        {"qosClass": "BE", "priorityClassName": BATCH},
        {"priorityClassName": rng.choice(CLASSES)},
        {"qosClass": "LS"},
        {},
    ]
    selector = {"matchLabels": {"tier": rng.choice(["offline", "online"])}}
    profile = manifest("ClusterColocationProfile", name, spec=spec | rng.choice(kinds) | {"selector": selector})
    profile["metadata"]["annotations"] = some(rng, 0.1, {"config.koordinator.sh/skip-update-resources": ["true"]})
    return profile


def random_container(rng, name):
    usual = some(rng, 0.7, {key: AMOUNTS[key] for key in ("cpu", "memory")})
    devices = some(rng, 0.07, AMOUNTS)
    requests = usual | (devices if rng.random() < 0.5 else {})
    limits = (usual if rng.random() < 0.5 else {}) | (devices if rng.random() < 0.9 else some(rng, 0.1, AMOUNTS))
    return {"name": name, "image": "app", "resources": {"requests": requests, "limits": limits}}


def random_pod(rng):
    labels = some(rng, 0.7, {"tier": ["offline", "online"]}) | some(
        rng,
        0.15,
        {
            QUOTA_LABEL: ["team", "dept", "none"],
            QOS_LABEL: ["BE", "LS", "LSR", "LSE"],
            "koordinator.sh/priority-class": [BATCH, MID, "other"],
        },
    )
    spec = some(
        rng, 0.4, {"priorityClassName": [*CLASSES * 3, "gone"], "initContainers": [[random_container(rng, "i")]]}
    )
    spec |= some(rng, 0.04, {"priority": [0, 5000], "preemptionPolicy": ["Never", "PreemptLowerPriority"]})
    spec |= some(rng, 0.2, {"tolerations": [[{"key": "gpu", "operator": "Exists"}]], "nodeSelector": [{"zone": "a"}]})
    spec["containers"] = [random_container(rng, f"c{index}") for index in range(rng.randint(1, 2))]
    metadata = {"name": "pod", "namespace": rng.choice(list(NAMESPACES)), "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def dry_run(kube, pod):
    """The record of the stored pod, or else the API server's refusal."""
    try:
        return POD.read(kube.request("POST", RESOURCES["Pod"].path(pod["metadata"]["namespace"]) + "?dryRun=All", pod))
    except ApiError as error:
        return str(error)


def install(kube, profiles, seed):
    """Returns once the webhook has seen the profiles. It sees them in order, so the last one marks a pod."""
    kube.delete("ClusterColocationProfile")
    spec = {"selector": {"matchLabels": {"probe": "yes"}}, "labels": {"seed": str(seed)}}
    for profile in (*profiles, manifest("ClusterColocationProfile", "probe", spec=spec)):
        kube.create(profile)
    probe = manifest("Pod", "probe", "plain", spec={"containers": [{"name": "c", "image": "app"}]})
    probe["metadata"]["labels"] = {"probe": "yes"}
    eventually(lambda: dry_run(kube, probe).labels.get("seed") == str(seed))


def comparable(pod):
    annotations = {key: value for key, value in pod.annotations.items() if "extended-resource-spec" not in key}
    return replace(pod, created=None, qos="", annotations=annotations)


def test_pods_are_stored_or_refused_as_koordui_says(kube, seed):
    rng = random.Random(seed)
    profiles = [random_profile(rng, name) for name in rng.sample("abc", rng.randint(1, 3))]
    install(kube, profiles, seed)
    classes = {each.name: each for each in map(PRIORITY_CLASS.read, kube.list("PriorityClass"))}
    inputs = AdmissionInputs(state_of(*QUOTAS), list(map(COLOCATION_PROFILE.read, profiles)), classes, NAMESPACES)
    for pod in (random_pod(rng) for _ in range(PODS)):
        (expected,), stored = read_workload(pod, inputs).pod_sets, dry_run(kube, pod)
        story = f"{pod}\n{[profile['spec'] for profile in profiles]}\n{expected.refusal}\n{stored}"
        assert isinstance(stored, str) == bool(expected.refusal), story
        if not expected.refusal:
            assert comparable(expected.pod) == comparable(stored), story
