import copy
import random
from pathlib import Path

import msgspec
import pytest
import yaml

from koordui.core.manifests import read_manifests
from koordui.core.pods import POD, QUOTA_LABEL
from koordui.core.problems import Invalid
from koordui.core.resources import format_resources
from quotas.engine.admission_inputs import COLOCATION_PROFILE, AdmissionInputs
from quotas.engine.workload_manifests import WORKLOAD_KINDS, is_workload_kind, read_workload, served_versions
from tests.builders import pod, quota
from tests.quotas.engine.worlds import state_of

FILE = Path(__file__).with_name("workloads.yaml")
SAMPLES = {sample["metadata"]["name"]: sample for sample in yaml.safe_load_all(FILE.read_text())}
INPUTS = AdmissionInputs(state_of(quota("team", min=10, max=10)))
GANG = {"gang.scheduling.koordinator.sh/name": "all", "gang.scheduling.koordinator.sh/min-available": "2"}


def edited(name, edits):
    """A sample with values set at paths such as ``spec/tasks/0/name``."""
    manifest = copy.deepcopy(SAMPLES[name])
    for path, value in edits.items():
        *steps, last = (int(step) if step.isdecimal() else step for step in path.split("/"))
        parent = manifest
        for step in steps:
            parent = parent[step] if isinstance(parent, list) else parent.setdefault(step, {})
        parent[last] = value
    return manifest


def plan(name, edits=None):
    return read_workload(edited(name, edits or {}), INPUTS)


def sizes(planned):
    requests = [format_resources(pods.pod.request.containers) for pods in planned.pod_sets]
    return [
        (pods.name, pods.count, request.get("cpu"), request.get("memory"))
        for pods, request in zip(planned.pod_sets, requests, strict=True)
    ]


def codes(planned):
    return [note.code for note in planned.notes]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("shell", [("", 1, "2", "1Gi")]),
        ("convert", [("", 5, "1500m", "2Gi")]),
        ("nightly", [("", 4, "1", "1Gi")]),
        ("web", [("", 3, "250m", "256Mi")]),
        ("cache", [("", 1, "1", "4Gi")]),
        ("db", [("", 2, "2", "8Gi")]),
        ("logs", [("", 1, "100m", "64Mi")]),
        # The workers' cpu and memory are those of the init container that waits for the master.
        ("finetune", [("Master", 1, "4", "16Gi"), ("Worker", 4, "50m", "10Mi")]),
        ("ranker", [("PS", 2, "2", "32Gi"), ("Worker", 6, "8", "8Gi")]),
        ("solver", [("Worker", 4, "16", "32Gi"), ("Launcher", 1, "1", "128Mi")]),
        ("serving", [("head", 1, "2500m", "4608Mi"), ("hosts", 6, "8", "16Gi"), ("small", 2, "1", "2Gi")]),
        ("tune", [("head", 1, "1", "2Gi"), ("trials", 1, "4", "8Gi"), ("submitter", 1, "500m", "200Mi")]),
        ("pretrain", [("leader", 1, "1", "1Gi"), ("slices", 12, "6", "24Gi")]),
        ("etl", [("driver", 1, "1", "896Mi"), ("executor", 3, "3500m", "9011Mi")]),
        ("crunch", [("worker", 6, "4", "4Gi")]),
    ],
)
def test_each_kind_gives_its_roles_with_their_counts_and_requests(name, expected):
    planned = plan(name)
    assert sizes(planned) == expected
    assert (planned.kind, planned.namespace, planned.name) == (SAMPLES[name]["kind"], "ml", name)
    assert [pods.refusal for pods in planned.pod_sets] == [None] * len(expected)
    for pods in planned.pod_sets:
        assert msgspec.structs.replace(POD.read(pods.manifest), owner=pods.pod.owner) == pods.pod


def test_the_samples_cover_every_kind_and_read_the_same_with_scalars_as_text():
    assert {sample["kind"] for sample in SAMPLES.values()} == set(WORKLOAD_KINDS)
    for manifest in read_manifests(FILE.read_bytes(), "workloads.yaml", 2**20):
        as_text, typed = read_workload(manifest.content(), INPUTS), plan(manifest.name)
        assert [(pods.pod, pods.count) for pods in as_text.pod_sets] == [
            (pods.pod, pods.count) for pods in typed.pod_sets
        ]


def test_reading_leaves_the_manifest_as_it_was():
    manifests = copy.deepcopy(SAMPLES)
    for manifest in manifests.values():
        read_workload(manifest, INPUTS)
    assert manifests == SAMPLES


@pytest.mark.parametrize(
    ("name", "edits", "expected"),
    [
        ("solver", {"apiVersion": "kubeflow.org/v1"}, [("Worker", 4, "16", "32Gi"), ("Launcher", 1, "1", "512Mi")]),
        (
            "solver",
            {"spec/mpiReplicaSpecs/Worker/replicas": None},
            [("Worker", 0, "16", "32Gi"), ("Launcher", 1, "1", "128Mi")],
        ),
        ("finetune", {"spec/pytorchReplicaSpecs/Master": None}, [("Worker", 4, None, None)]),
        ("tune", {"spec/submissionMode": "HTTPMode"}, [("head", 1, "1", "2Gi"), ("trials", 1, "4", "8Gi")]),
        ("tune", {"spec/submissionMode": "SidecarMode"}, [("head", 1, "1500m", "2248Mi"), ("trials", 1, "4", "8Gi")]),
        ("tune", {"spec/clusterSelector": {"ray.io/cluster": "serving"}}, [("submitter", 1, "500m", "200Mi")]),
        (
            "serving",
            {"spec/autoscalerOptions/resources/limits/cpu": 1, "spec/workerGroupSpecs/0/suspend": True},
            [("head", 1, "3", "4Gi"), ("hosts", 0, "8", "16Gi"), ("small", 2, "1", "2Gi")],
        ),
        (
            "pretrain",
            {"spec/replicatedJobs/1/dependsOn": [{"name": "leader", "status": "Complete"}]},
            [("slices", 12, "6", "24Gi")],
        ),
        ("etl", {"spec/mode": "client"}, [("executor", 3, "3500m", "9011Mi")]),
        (
            "etl",
            {"spec/driver": {}, "spec/executor": {}},
            [("driver", 1, "1", "1408Mi"), ("executor", 1, "1", "1408Mi")],
        ),
    ],
)
def test_an_operators_options_change_its_pods(name, edits, expected):
    assert sizes(plan(name, edits)) == expected


@pytest.mark.parametrize(
    ("edits", "count", "cpu", "memory"),
    [
        ({"spec/type": "Python"}, 3, "3500m", "11468Mi"),
        ({"spec/memoryOverheadFactor": "0.25"}, 3, "3500m", "10Gi"),
        (
            {"spec/memoryOverheadFactor": "0.25", "spec/sparkConf/spark.executor.memoryOverheadFactor": 0.5},
            3,
            "3500m",
            "12Gi",
        ),
        ({"spec/executor/memoryOverhead": 1024}, 3, "3500m", "9Gi"),
        ({"spec/executor/memory": "2048MB", "spec/executor/coreRequest": None}, 3, "4", "2432Mi"),
        (
            {
                "spec/type": "Python",
                "spec/executor/memoryOverhead": "1g",
                "spec/sparkConf/spark.executor.pyspark.memory": "2g",
            },
            3,
            "3500m",
            "11Gi",
        ),
        (
            {"spec/sparkConf": {"spark.memory.offHeap.enabled": True, "spark.memory.offHeap.size": 2**20}},
            3,
            "3500m",
            "9012Mi",
        ),
        ({"spec/sparkConf": {"spark.memory.offHeap.size": "4g"}}, 3, "3500m", "9011Mi"),
        (
            {"spec/executor": {}, "spec/sparkConf": {"spark.executor.instances": "7", "spark.executor.cores": "2"}},
            7,
            "2",
            "1408Mi",
        ),
        ({"spec/dynamicAllocation": {"enabled": True, "minExecutors": 2, "initialExecutors": 5}}, 5, "3500m", "9011Mi"),
        ({"spec/dynamicAllocation": {"enabled": True}, "spec/executor/instances": None}, 0, "3500m", "9011Mi"),
        ({"spec/executor/sidecars": [{"name": "logs", "resources": {"requests": {"cpu": "500m"}}}]}, 3, "4", "9011Mi"),
        (
            {
                "spec/executor/template/spec/containers": [
                    {"name": "proxy", "resources": {"requests": {"cpu": 1}}},
                    {"name": "spark-kubernetes-executor", "resources": {"requests": {"cpu": 9}}},
                ]
            },
            3,
            "4500m",
            "9011Mi",
        ),
    ],
)
def test_spark_sizes_its_executors(edits, count, cpu, memory):
    assert sizes(plan("etl", edits))[1] == ("executor", count, cpu, memory)


def test_spark_passes_its_placement_fields_to_the_pods():
    driver, executor = (pods.pod for pods in plan("etl").pod_sets)
    assert (driver.scheduler, driver.node_selector) == ("koord-scheduler", {"pool": "general"})
    assert (executor.scheduler, executor.node_selector) == ("default-scheduler", {"pool": "gpu"})
    assert [toleration.key for toleration in executor.tolerations] == ["nvidia.com/gpu"]
    assert format_resources(executor.request.containers)["nvidia.com/gpu"] == "1"
    assert format_resources(driver.limits) == {"cpu": "1200m", "memory": "896Mi"}
    assert {pods.pod.scheduler for pods in plan("etl", {"spec/batchScheduler": "yunikorn"}).pod_sets} == {"yunikorn"}


@pytest.mark.parametrize(
    ("name", "index", "labels"),
    [
        ("convert", 0, {"job-name": "convert", "batch.kubernetes.io/job-name": "convert"}),
        ("finetune", 0, {"training.kubeflow.org/job-name": "finetune", "training.kubeflow.org/job-role": "master"}),
        ("ranker", 0, {"training.kubeflow.org/replica-type": "ps"}),
        ("solver", 1, {"training.kubeflow.org/job-role": "launcher", "job-name": "solver-launcher"}),
        ("serving", 1, {"ray.io/cluster": "serving", "ray.io/node-type": "worker", "ray.io/group": "hosts"}),
        (
            "pretrain",
            1,
            {"jobset.sigs.k8s.io/jobset-name": "pretrain", "jobset.sigs.k8s.io/replicatedjob-name": "slices"},
        ),
        ("etl", 1, {"spark-role": "executor", "sparkoperator.k8s.io/app-name": "etl", "team": "data", "stage": "load"}),
        ("crunch", 0, {"volcano.sh/job-name": "crunch", "volcano.sh/task-spec": "worker"}),
    ],
)
def test_the_pods_get_their_controllers_labels(name, index, labels):
    assert labels.items() <= plan(name).pod_sets[index].pod.labels.items()


def test_match_label_keys_select_the_jobs_own_pods():
    planned = plan("convert").pod_sets[0].pod
    selector = planned.pod_anti_affinity[0].label_selector
    assert selector.matches(planned.labels)
    assert not selector.matches({"job-name": "another"})


def test_a_job_sets_jobs_are_kept_apart_when_a_rule_tells_them_apart():
    affinity = SAMPLES["convert"]["spec"]["template"]["spec"]["affinity"]
    planned = plan("pretrain", {"spec/replicatedJobs/1/template/spec/template/spec/affinity": affinity})
    jobs = [(pods.pod.labels["job-name"], pods.count) for pods in planned.pod_sets[1:]]
    assert jobs == [(f"pretrain-slices-{index}", 4) for index in range(3)]


def test_a_daemon_set_has_a_pod_for_each_node_with_the_controllers_tolerations():
    (pods,) = plan("logs").pod_sets
    tolerated = {toleration.key.rpartition("/")[2] for toleration in pods.pod.tolerations}
    assert pods.per_node
    assert pods.pod.owner == "DaemonSet/logs"
    assert tolerated == {
        "gpu",
        "disk-pressure",
        "memory-pressure",
        "pid-pressure",
        "unschedulable",
        "network-unavailable",
    }


def test_the_operators_port_is_a_host_port_on_the_hosts_network():
    assert [list(map(str, pods.pod.host_ports)) for pods in plan("finetune").pod_sets] == [[], ["23456/TCP"]]


def test_a_volcano_job_goes_to_volcano_unless_it_says_otherwise():
    planned = plan("crunch")
    assert (planned.pod_sets[0].pod.scheduler, planned.pod_sets[0].pod.priority, codes(planned)) == (
        "volcano",
        9000,
        [],
    )
    planned = plan("crunch", {"spec/schedulerName": "koord-scheduler"})
    assert (planned.pod_sets[0].pod.scheduler, codes(planned)) == ("koord-scheduler", ["gang_not_read"])
    assert 'min-available: "4"' in planned.notes[0].message


def test_roles_that_wait_for_others_are_marked():
    waiting = {name: [pods.name for pods in plan(name).pod_sets if pods.after_earlier] for name in SAMPLES}
    expected = {"solver": ["Launcher"], "tune": ["submitter"], "pretrain": ["leader", "slices"], "etl": ["executor"]}
    assert {name: roles for name, roles in waiting.items() if roles} == expected


@pytest.mark.parametrize(
    ("name", "edits", "notes", "unchecked"),
    [
        ("web", {}, [], []),
        ("db", {}, [], ["volumes"]),
        (
            "db",
            {"spec/volumeClaimTemplates": None, "spec/template/metadata/annotations": GANG},
            ["ordered_gang"],
            ["the order in which the StatefulSet creates its pods"],
        ),
        ("nightly", {"spec/suspend": True}, ["suspended"], ["when the CronJob is resumed"]),
        ("web", {"metadata/labels": {"kueue.x-k8s.io/queue-name": "main"}}, [], ["Kueue's admission"]),
        ("web", {"metadata/labels": {QUOTA_LABEL: "team"}}, ["label_not_on_pods"], []),
        (
            "web",
            {"metadata/labels": {QUOTA_LABEL: "team"}, "spec/template/metadata/labels": {QUOTA_LABEL: "team"}},
            [],
            [],
        ),
        ("etl", {"metadata/labels": {QUOTA_LABEL: "team"}}, [], []),
        (
            "tune",
            {"metadata/labels": {QUOTA_LABEL: "team"}, "spec/suspend": True},
            ["label_not_on_pods", "suspended"],
            ["Koord-Queue's admission"],
        ),
        ("shell", {"spec/runtimeClassName": "kata"}, [], ["the overhead and nodes of the RuntimeClass kata"]),
        ("finetune", {}, ["gang_not_read", "elastic"], ["the operator's gang scheduling"]),
        (
            "finetune",
            {"spec/pytorchReplicaSpecs/Worker/template/metadata/annotations": GANG},
            ["elastic"],
            ["the operator's gang scheduling"],
        ),
        (
            "serving",
            {"metadata/labels": {"ray.io/gang-scheduling-enabled": "true"}},
            ["elastic"],
            ["KubeRay's batch scheduler"],
        ),
        (
            "pretrain",
            {"metadata/annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}},
            [],
            ["the JobSet's exclusive placement"],
        ),
        (
            "etl",
            {"spec/sparkConf/spark.kubernetes.driver.podTemplateFile": "/pod.yaml"},
            [],
            ["the driver's podTemplateFile"],
        ),
    ],
)
def test_what_koordui_does_not_model_is_named(name, edits, notes, unchecked):
    planned = plan(name, edits)
    assert (codes(planned), planned.unchecked) == (notes, unchecked)


@pytest.mark.parametrize(
    ("name", "own", "others"),
    [
        ("convert", ["Job/convert"], ["Job/convert-2", None]),
        ("nightly", ["Job/nightly-29981520"], ["Job/nightly-2", "Job/nightly"]),
        ("web", ["ReplicaSet/web-7c9d8f6b5"], ["ReplicaSet/web-api-7c9d8f6b5"]),
        ("cache", ["ReplicaSet/cache"], ["StatefulSet/cache"]),
        ("db", ["StatefulSet/db"], ["Job/db"]),
        ("logs", ["DaemonSet/logs"], ["DaemonSet/logs2"]),
        ("finetune", ["PyTorchJob/finetune"], ["TFJob/finetune"]),
        ("ranker", ["TFJob/ranker"], ["Job/ranker"]),
        ("solver", ["MPIJob/solver", "Job/solver-launcher"], ["Job/solver"]),
        ("serving", ["RayCluster/serving"], ["RayCluster/serving-x7k2p"]),
        ("tune", ["RayCluster/tune-x7k2p", "RayCluster/tune-raycluster-x7k2p", "Job/tune"], ["RayCluster/tune-large"]),
        ("pretrain", ["Job/pretrain-leader-0", "Job/pretrain-slices-2"], ["Job/pretrain-eval-0"]),
        ("etl", ["SparkApplication/etl", "Pod/etl-driver"], ["Pod/etl2-driver"]),
        ("crunch", ["Job/crunch"], ["Job/crunch-2"]),
    ],
)
def test_a_workload_knows_its_existing_pods(name, own, others):
    planned = plan(name)
    assert [owner for owner in own + others if planned.owns(POD.read(pod("p", namespace="ml", owner=owner)))] == own
    assert not planned.owns(POD.read(pod("p", namespace="elsewhere", owner=own[0])))


def test_a_pod_replaces_its_namesake_and_a_generated_name_replaces_nothing():
    assert [plan("shell").owns(POD.read(pod(name, namespace="ml"))) for name in ("shell", "other")] == [True, False]
    generated = plan("convert", {"metadata": {"generateName": "convert-", "namespace": "ml"}})
    assert generated.pod_sets[0].refusal is None
    assert not generated.owns(generated.pod_sets[0].pod)


@pytest.mark.parametrize(
    ("name", "counts"), [("web", [9]), ("tune", [1, 9, 1]), ("solver", [9, 1]), ("ranker", [2, 9]), ("etl", [1, 9])]
)
def test_replicas_scale_the_workers(name, counts):
    assert [pods.count for pods in plan(name).with_replicas(9).pod_sets] == counts


def test_a_kind_is_known_by_its_api_group():
    asked = [
        ("batch/v1", "Job"),
        ("", "Job"),
        ("batch.volcano.sh/v1alpha1", "Job"),
        ("example.com/v1", "Job"),
        ("v1", "Service"),
    ]
    assert [is_workload_kind(*pair) for pair in asked] == [True, True, True, False, False]
    assert [served_versions(*pair)[:1] for pair in asked[1:]] == [
        ("batch/v1",),
        ("batch.volcano.sh/v1alpha1",),
        ("batch/v1",),
        (),
    ]


CONTAINER = "spec/template/spec/containers/0"


@pytest.mark.parametrize(
    ("name", "edits", "path", "words"),
    [
        ("web", {"kind": "Service"}, "kind", "'Service'"),
        ("web", {"apiVersion": "apps/v1beta2"}, "apiVersion", "of apps/v1, but"),
        ("convert", {"apiVersion": "example.com/v1"}, "apiVersion", "batch/v1 or batch.volcano.sh/v1alpha1"),
        ("convert", {"spec": None}, "spec.template.spec", "no containers"),
        ("web", {"spec/replicas": -1}, "spec.replicas", ">= 0"),
        (
            "web",
            {"spec/replicas": "{{ .Values.replicas }}"},
            "spec.replicas",
            "Expected a whole number, but this is text.",
        ),
        ("web", {"spec/replicas": 10**12}, "spec", "more than 1,000,000 pods"),
        (
            "web",
            {f"{CONTAINER}/resources/requests/memory": "4GB"},
            "spec.template.spec.containers[0].resources.requests.memory",
            "Write 4Gi",
        ),
        (
            "web",
            {f"{CONTAINER}/resources": ["cpu"]},
            "spec.template.spec.containers[0].resources",
            "Expected a mapping",
        ),
        ("shell", {"spec/nodeSelector": "gpu"}, "spec.nodeSelector", "Expected a mapping"),
        (
            "finetune",
            {"spec/pytorchReplicaSpecs/Workers": {}},
            "spec.pytorchReplicaSpecs.Workers",
            "The roles are Master, Worker",
        ),
        ("shell", {"spec/affinity": "null"}, "spec.affinity", "Expected a mapping"),
        ("web", {"metadata/name": "\ud800"}, "", "not valid Unicode"),
        ("web", {"metadata/name": "My Web"}, "metadata.name", "not a valid name"),
        ("etl", {"spec/type": "python"}, "spec.type", "does not know the value 'python'"),
        ("ranker", {"spec/tfReplicaSpecs": None}, "spec.tfReplicaSpecs", "no replicas"),
        ("solver", {"spec/mpiReplicaSpecs/Launcher": None}, "spec.mpiReplicaSpecs", "no Launcher"),
        ("serving", {"spec/headGroupSpec": None}, "spec.headGroupSpec.template.spec", "no containers"),
        (
            "serving",
            {"spec/workerGroupSpecs": SAMPLES["serving"]["spec"]["workerGroupSpecs"] * 50},
            "spec",
            "more than 100 pod templates",
        ),
        ("tune", {"spec/rayClusterSpec": None}, "spec.rayClusterSpec", "nor a clusterSelector"),
        ("pretrain", {"spec/replicatedJobs": []}, "spec.replicatedJobs", "no Jobs"),
        ("etl", {"spec/executor/memory": "8Gi"}, "spec.executor.memory", "such as 512m or 4g"),
        ("etl", {"spec/driver/coreRequest": "2 cores"}, "spec.driver.coreRequest", "Write 2"),
        ("etl", {"spec/memoryOverheadFactor": "10%"}, "spec.memoryOverheadFactor", "such as 0.2"),
        ("crunch", {"spec/tasks": None}, "spec.tasks", "no tasks"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_cause_and_the_path(name, edits, path, words):
    with pytest.raises(Invalid) as raised:
        plan(name, edits)
    (problem,) = raised.value.problems
    assert (problem.code, problem.field) == ("invalid_workload", path)
    assert path in problem.message
    assert words in problem.message


def test_a_manifest_that_is_nested_too_deeply_is_refused():
    nested = {}
    for _ in range(2000):
        nested = {"spec": nested}
    with pytest.raises(Invalid, match="nested too deeply"):
        read_workload(nested, INPUTS)


ODD_VALUES = [
    None,
    "",
    "x",
    "-1",
    "1e999",
    "4GB",
    "(",
    "null",
    0,
    -1,
    10**30,
    0.5,
    True,
    [],
    {},
    [[]],
    [{}],
    ["x"],
    [None],
    {"x": {}},
]


def slots(value):
    """Each dict or list in a manifest, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def mangle(manifest, rng, donors):
    parent, key = rng.choice(list(slots(manifest)))
    donor, donor_key = rng.choice(donors)
    action = rng.randrange(4)
    if action == 0 and len(manifest) > 1:
        del parent[key]
    elif action == 1 and isinstance(parent, dict) and isinstance(donor, dict):
        parent[donor_key] = copy.deepcopy(rng.choice([donor[donor_key], *ODD_VALUES[:6]]))
    else:
        parent[key] = copy.deepcopy(donor[donor_key] if action == 2 else rng.choice(ODD_VALUES))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mangled_manifest_gives_a_workload_or_invalid(name):
    rng, donors, outcomes = random.Random(name), list(slots(SAMPLES)), set()
    state = state_of(quota("ml", namespace="ml", max=20), EnableQuotaAdmission=True, ValidatePodDeviceResource=True)
    for _ in range(150):
        manifest = copy.deepcopy(SAMPLES[name])
        patch = {"spec": copy.deepcopy(SAMPLES["convert"]["spec"]["template"]["spec"])}
        for target in rng.choices([manifest, manifest, patch], k=rng.randint(1, 3)):
            mangle(target, rng, donors)
        spec = {"qosClass": "BE", "priorityClassName": "koord-batch", "patch": patch}
        profiles = [COLOCATION_PROFILE.read({"metadata": {"name": "all"}, "spec": spec})][: rng.randrange(2)]
        try:
            planned = read_workload(manifest, AdmissionInputs(state, profiles))
        except Invalid as error:
            outcomes.add(error.problems[0].code)
        else:
            outcomes.add("read")
            assert min(pods.count for pods in planned.with_replicas(3).pod_sets) >= 0
            assert not planned.owns(POD.read(pod("stranger", namespace="ml", owner="Job/stranger")))
    assert outcomes == {"read", "invalid_workload"}


@pytest.mark.parametrize(
    ("path", "value", "remedy"),
    [
        ("nodeselector", {"pool": "gpu"}, "Write nodeSelector."),
        ("toleration", [{"operator": "Exists"}], "Write tolerations."),
        ("containers/0/resources/request", {"cpu": 900}, "Write requests."),
        ("containers/0/limits", {"cpu": 900}, "Put limits in a container's resources."),
        ("containers/0/nodeSelector", {"pool": "gpu"}, "Put nodeSelector in the pod's spec."),
    ],
)
def test_a_scheduling_field_that_is_misspelt_or_misplaced_is_named(path, value, remedy):
    planned = plan("web", {f"spec/template/spec/{path}": value})
    [note] = planned.notes
    assert note.field == "spec.template.spec." + path.replace("/0", "[0]").replace("/", ".")
    assert remedy in note.message
    assert planned.unchecked == ["the fields that are misspelt or misplaced"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("shell", "nodeSelector"),
        ("convert", "spec/schedulerName"),
        ("web", "spec/template/tolerations"),
        ("web", "spec/template/metadata/nodeSelector"),
        ("nightly", "spec/jobTemplate/spec/priorityClassName"),
        ("finetune", "spec/schedulerName"),
        ("serving", "spec/workerGroupSpecs/0/nodeSelector"),
        ("crunch", "spec/tasks/0/affinity"),
    ],
)
def test_a_scheduling_field_outside_the_pods_spec_is_named(name, path):
    planned = plan(name, {path: "value"})
    [note] = (note for note in planned.notes if note.code == "misplaced_field")
    assert note.field == path.replace("/0", "[0]").replace("/", ".")
    assert f"Put {path.rpartition('/')[2]} in the pod's spec." in note.message
    assert "the fields that are misspelt or misplaced" in planned.unchecked


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("crunch", {"spec/schedulerName": "koord-scheduler"}),
        ("etl", {"spec/nodeSelector": {"pool": "a"}, "spec/driver/tolerations": []}),
        ("serving", {"spec/workerGroupSpecs/0/resources": {"CPU": "1"}}),
    ],
)
def test_an_operators_own_scheduling_fields_are_not_misplaced(name, edits):
    assert "misplaced_field" not in codes(plan(name, edits))


def test_no_valid_field_is_taken_for_a_misplaced_one():
    edits = {"resources": {"requests": {"cpu": 1}}, "priority": 0, "hostname": "web", "ephemeralContainers": []}
    assert codes(plan("web", {f"spec/template/spec/{key}": value for key, value in edits.items()})) == []
    assert not any("misplaced_field" in codes(plan(name)) for name in SAMPLES)


def test_a_quota_label_that_names_no_quota_gets_a_note():
    [note] = plan("web", {"spec/template/metadata/labels": {QUOTA_LABEL: "taem"}}).notes
    assert note.message.startswith("The quota label names taem, which does not exist")
