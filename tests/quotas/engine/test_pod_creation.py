import json

import pytest

from koordui.core.pods import QUOTA_LABEL
from koordui.core.resources import BATCH_CPU, BATCH_MEMORY, GPU, MID_CPU, MID_MEMORY, format_resources
from koordui.core.selectors import Selector
from noderesources.engine.inputs import QOS_LABEL
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine import records
from quotas.engine.admission_inputs import COLOCATION_PROFILE, PRIORITY_CLASS, AdmissionInputs
from quotas.engine.strategic_merge import UnsupportedPatch, merge_patch
from quotas.engine.workload_manifests import read_workload
from tests.builders import pod, quota
from tests.quotas.engine.worlds import state_of

QUOTAS = [quota("dept", is_parent=True, min=10, max=10), quota("team", parent="dept", min=10, max=10)]
OFFLINE = {"selector": {"matchLabels": {"tier": "offline"}}, "qosClass": "BE", "priorityClassName": "koord-batch"}
SMALL = {"requests": {"cpu": "1500m", "memory": "1Gi"}}


def job(resources=SMALL, *, labels=None, annotations=None, replicas=1, **spec):
    template = {
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": {"containers": [{"name": "main", "resources": resources}], **spec},
    }
    metadata = {"name": "work", "namespace": "ml"}
    return {"kind": "Job", "metadata": metadata, "spec": {"parallelism": replicas, "template": template}}


def profile(name="offline", own_annotations=None, **spec):
    return COLOCATION_PROFILE.read({"metadata": {"name": name, "annotations": own_annotations or {}}, "spec": spec})


def classes(**fields):
    return {name: PRIORITY_CLASS.read({"metadata": {"name": name}, **rest}) for name, rest in fields.items()}


def create(manifest, *profiles, priority_classes=None, namespaces=None, **options):
    inputs = AdmissionInputs(state_of(*QUOTAS, **options), profiles, priority_classes, namespaces or {})
    planned = read_workload(manifest, inputs)
    return planned, planned.pod_sets[0]


def request(pods):
    return format_resources(pods.pod.request.with_overhead)


# Defaults and priority


def test_the_api_server_fills_in_the_scheduler_the_requests_and_the_priority():
    planned, pods = create(job({"requests": {"cpu": 1}, "limits": {"cpu": 2, "memory": "1Gi"}}, nodeName="n1"))
    assert (pods.pod.scheduler, pods.pod.priority, pods.pod.node) == ("default-scheduler", 0, "n1")
    assert pods.manifest["spec"]["containers"][0]["resources"]["requests"] == {"cpu": 1, "memory": "1Gi"}
    assert (pods.refusal, planned.notes, planned.unchecked) == (None, [], [])


def test_a_missing_pod_level_request_is_the_containers_or_else_the_limit():
    manifest = job({"requests": {"cpu": 1}})
    manifest["spec"]["template"]["spec"]["resources"] = {"limits": {"cpu": 4, "memory": "8Gi"}}
    assert request(create(manifest)[1]) == {"cpu": "1", "memory": "8Gi"}


LISTED = classes(patient={"value": 50, "preemptionPolicy": "Never"}, usual={"value": 10, "globalDefault": True})
WHOLE = LISTED | classes(**{"system-node-critical": {"value": 2_000_001_000}})


@pytest.mark.parametrize(
    ("spec", "known", "priority", "policy", "refusal", "unchecked"),
    [
        ({"priorityClassName": "patient"}, LISTED, 50, "Never", None, []),
        ({}, LISTED, 10, "", None, []),
        ({"priorityClassName": "system-cluster-critical"}, LISTED, 2_000_000_000, "", None, []),
        ({"priorityClassName": "koord-mid"}, None, 7000, "", None, []),
        ({"priorityClassName": "koord-mid"}, LISTED, 7000, "", None, []),
        ({"priorityClassName": "koord-mid"}, WHOLE, None, "", "priority_class_missing", []),
        ({"priorityClassName": "urgent"}, LISTED, None, "", "priority_class_missing", []),
        ({"priorityClassName": "urgent"}, {}, None, "", None, ["the PriorityClass urgent"]),
        ({"priorityClassName": "urgent", "priority": 7}, None, 7, "", None, []),
        ({"priority": 7}, None, 7, "", None, []),
        ({"priority": 7}, LISTED, 7, "", "priority_differs", []),
        ({"priorityClassName": "usual", "priority": "10"}, LISTED, 10, "", None, []),
        ({"priorityClassName": "usual", "preemptionPolicy": "Never"}, LISTED, None, "Never", "priority_differs", []),
    ],
)
def test_the_priority_comes_from_the_priority_class(spec, known, priority, policy, refusal, unchecked):
    planned, pods = create(job(**spec), priority_classes=known)
    assert (pods.pod.priority, pods.pod.preemption_policy, planned.unchecked) == (priority, policy, unchecked)
    assert (pods.refusal and pods.refusal.code) == refusal


# ClusterColocationProfiles


def test_a_profile_turns_cpu_and_memory_into_batch_resources_and_says_so():
    init = [{"name": "fetch", "resources": {"limits": {"cpu": 2}}}]
    manifest = job(labels={"tier": "offline"}, initContainers=init, overhead={"cpu": "100m"})
    planned, pods = create(manifest, profile(**OFFLINE, schedulerName="koord-scheduler"))
    assert request(pods) == {BATCH_CPU: "2100", BATCH_MEMORY: "1Gi"}
    assert (pods.pod.scheduler, pods.pod.priority, pods.refusal) == ("koord-scheduler", 5000, None)
    assert {note.code for note in planned.notes} == {"colocation_profile"}
    assert planned.notes[0].message == (
        "The ClusterColocationProfile offline labels the pods koordinator.sh/qosClass=BE, sends the pods to "
        "koord-scheduler and gives the pods the PriorityClass koord-batch."
    )
    assert f"turns their cpu and memory into {BATCH_CPU} and {BATCH_MEMORY}." in planned.notes[1].message


KEEP = {"config.koordinator.sh/skip-update-resources": ""}


@pytest.mark.parametrize(
    ("spec", "profiles", "options", "resources"),
    [
        ({}, [profile(priorityClassName="koord-mid")], {}, {MID_CPU, MID_MEMORY}),
        ({}, [profile(priorityClassName="koord-free", qosClass="BE")], {}, {"cpu", "memory"}),
        ({}, [profile(**OFFLINE)], {}, {"cpu", "memory"}),
        ({"priorityClassName": "koord-mid"}, [], {}, {"cpu", "memory"}),
        # Any profile that matches starts the translation, even one that is never applied.
        ({"priorityClassName": "koord-mid"}, [profile(probability=0)], {}, {MID_CPU, MID_MEMORY}),
        ({}, [profile("a", priorityClassName="koord-mid"), profile("b", KEEP)], {}, {"cpu", "memory"}),
        (
            {},
            [profile(priorityClassName="koord-mid")],
            {"ColocationProfileSkipMutatingResources": True},
            {"cpu", "memory"},
        ),
        (
            {},
            [profile("b", priorityClassName="koord-prod"), profile("a", priorityClassName="koord-mid")],
            {},
            {"cpu", "memory"},
        ),
    ],
)
def test_resources_are_translated_by_the_final_priority(spec, profiles, options, resources):
    _, pods = create(job(**spec), *profiles, **options)
    assert (request(pods).keys(), pods.refusal) == (resources, None)


def test_a_profile_sets_copies_and_extends_labels():
    gang = "gang.scheduling.koordinator.sh/name"
    first = profile(
        "a",
        labels={"added": "yes"},
        labelKeysMapping={"owner": QUOTA_LABEL, "absent": "empty"},
        labelSuffixes={QUOTA_LABEL: "am", "absent": "-x"},
        annotationKeysMapping={"run": gang},
        koordinatorPriority=12,
    )
    too_late = profile("b", selector={"matchLabels": {"added": "yes"}}, schedulerName="other")
    _, pods = create(job(labels={"owner": "te"}, annotations={"run": "7"}), first, too_late)
    expected = {"added": "yes", QUOTA_LABEL: "team", "empty": "", "koordinator.sh/priority": "12"}
    assert expected.items() <= pods.pod.labels.items()
    assert "absent" not in pods.pod.labels
    assert (pods.pod.annotations, pods.pod.scheduler) == ({gang: "7"}, "default-scheduler")


@pytest.mark.parametrize(
    ("selector", "namespaces", "applied", "unchecked"),
    [
        ({"colocate": "yes"}, {"ml": {"colocate": "yes"}}, True, []),
        ({"colocate": "yes"}, {"ml": {}}, False, []),
        ({"colocate": "yes"}, {}, False, ["the labels of the namespace ml"]),
        ({"kubernetes.io/metadata.name": "ml"}, {}, True, []),
        ({}, {"ml": {"control-plane": "manager"}}, False, []),
    ],
)
def test_a_profile_selects_namespaces(selector, namespaces, applied, unchecked):
    selecting = profile(namespaceSelector={"matchLabels": selector}, schedulerName="other")
    planned, pods = create(job(), selecting, namespaces=namespaces)
    assert (pods.pod.scheduler == "other", planned.unchecked) == (applied, unchecked)


@pytest.mark.parametrize(
    ("probability", "applied", "certain"),
    [(0, False, True), ("100%", True, True), ("30%", False, False), (80, True, False)],
)
def test_a_profile_that_picks_pods_at_random_is_unchecked(probability, applied, certain):
    planned, pods = create(job(), profile(probability=probability, schedulerName="other"))
    assert (pods.pod.scheduler == "other", not planned.unchecked) == (applied, certain)


def test_a_profiles_patch_is_merged_into_the_pod():
    container = {"name": "main", "resources": {"requests": {"cpu": 3, "memory": None}}}
    patch = {"spec": {"containers": [container], "nodeSelector": {"pool": "spot"}, "tolerations": [{"key": "spot"}]}}
    planned, pods = create(job(nodeSelector={"zone": "a"}, tolerations=[{"key": "gpu"}]), profile(patch=patch))
    assert (request(pods), pods.pod.node_selector) == ({"cpu": "3"}, {"pool": "spot", "zone": "a"})
    assert ([toleration.key for toleration in pods.pod.tolerations], planned.unchecked) == (["spot"], [])


@pytest.mark.parametrize("patch", [{"spec": {"$retainKeys": ["containers"]}}, {"spec": {"containers": "none"}}])
def test_a_patch_that_koordui_cannot_apply_is_unchecked(patch):
    planned, pods = create(job(), profile(patch=patch))
    assert (request(pods)["cpu"], planned.unchecked) == ("1500m", ["the patch of the ClusterColocationProfile offline"])


def test_a_strategic_merge_adds_deletes_and_replaces():
    original = {"containers": [{"name": "a", "image": "old"}, {"name": "b"}], "nodeSelector": {"zone": "a"}}
    containers = [{"name": "c"}, {"name": "b", "$patch": "delete"}, {"name": "a", "image": "new"}]
    assert merge_patch(original, {"containers": containers, "nodeSelector": {"$patch": "replace", "pool": "x"}}) == {
        "containers": [{"name": "c"}, {"name": "a", "image": "new"}],
        "nodeSelector": {"pool": "x"},
    }
    with pytest.raises(UnsupportedPatch):
        merge_patch(original, {"containers": [{"image": "nameless"}]})


@pytest.mark.parametrize(
    ("spec", "code"),
    [
        ({"priorityClassName": "gone"}, "priority_class_missing"),
        ({"probability": "half"}, "invalid_profile"),
        ({"qosClass": "BE"}, "qos_and_priority"),
        ({"priorityClassName": "koord-batch"}, "batch_without_be"),
        ({"patch": {"spec": {"priorityClassName": "patient"}}}, "priority_differs"),
    ],
)
def test_a_profile_can_get_the_pod_refused(spec, code):
    assert create(job(), profile(**spec), priority_classes=LISTED)[1].refusal.code == code


# GPUs and quota trees


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({GPU: 50}, {GPU_CORE: "50", GPU_MEMORY_RATIO: "50", GPU_SHARED: "1"}),
        ({GPU: 400}, {GPU_CORE: "400", GPU_MEMORY_RATIO: "400", GPU_SHARED: "4"}),
        ({GPU: 100, GPU_SHARED: 2}, {GPU_CORE: "100", GPU_MEMORY_RATIO: "100", GPU_SHARED: "2"}),
        ({GPU_MEMORY: "8Gi"}, {GPU_MEMORY: "8Gi", GPU_SHARED: "1"}),
        ({GPU_CORE: 200}, {GPU_CORE: "200", GPU_SHARED: "0"}),
        ({PLUGIN_GPU: 2}, {PLUGIN_GPU: "2"}),
    ],
)
def test_the_webhook_rewrites_gpu_requests(limits, expected):
    planned, pods = create(job({"limits": limits}))
    assert (request(pods), format_resources(pods.pod.limits), pods.refusal) == (expected, expected, None)
    assert [note.code for note in planned.notes] == ["gpu_renamed"] * (GPU in limits)


@pytest.mark.parametrize("is_on", [True, False])
def test_a_pod_is_kept_on_the_nodes_of_its_quota_tree(is_on):
    state = state_of(quota("pool", max=8, labels={records.TREE_ID: "t1"}), MultiQuotaTree=is_on)
    profiles = [records.QuotaProfile("default", "gpus", "pool", Selector({"pool": "gpu"}), tree="t1")]
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    manifest = job(labels={QUOTA_LABEL: "pool"}, affinity=affinity)
    planned = read_workload(manifest, AdmissionInputs(state, quota_profiles=profiles))
    stored = planned.pod_sets[0].pod.node_affinity.node_selector_terms
    assert [list(map(str, term.match_expressions)) for term in stored] == [
        [f"zone={zone}", *["pool=gpu"] * is_on] for zone in "ab"
    ]
    assert [note.mentions for note in planned.notes] == [("pool",)] * is_on


# Refusals

BE, LSR = {QOS_LABEL: "BE"}, {QOS_LABEL: "LSR"}
NO_TERMS = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {}}}
NO_TOPOLOGY = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": {}}]}}


@pytest.mark.parametrize(
    ("manifest", "code", "words"),
    [
        (job({"requests": {"cpu": 4}, "limits": {"cpu": 2}}), "limit_differs", "requests 4 of cpu, and its limit is 2"),
        (job({"requests": {PLUGIN_GPU: 1}}), "limit_missing", "Add a limit that equals the request"),
        (job({"requests": {GPU: 50}}), "limit_missing", "Give the GPU a limit"),
        (job({"requests": {PLUGIN_GPU: 1}, "limits": {PLUGIN_GPU: 2}}), "limit_differs", "Make them equal"),
        (job({"limits": {PLUGIN_GPU: 0.5}}), "invalid_resource", "koordinator.sh/gpu: 50"),
        (job({"limits": {"gpu": 1}}), "invalid_resource", "which is not a resource"),
        (job({"requests": {"cpu": -1}}), "invalid_resource", "negative"),
        (job({"limits": {"hugepages-2Mi": "2Mi"}}), "invalid_resource", "neither cpu nor memory"),
        (job(labels={"owner": "Ann Lee"}), "invalid_label", "'owner=Ann Lee'"),
        (job(tolerations=[{"key": "gpu", "operator": "Exists", "value": "a"}]), "invalid_pod", "Exists has a value"),
        (job(tolerations=[{"key": "gpu", "effect": "Noschedule"}]), "invalid_pod", "'Noschedule'"),
        (job(affinity=NO_TERMS), "invalid_pod", "no nodeSelectorTerms"),
        (job(affinity=NO_TOPOLOGY), "invalid_pod", "no topologyKey"),
        (job(nodeName="n1", schedulingGates=[{"name": "wait"}]), "invalid_pod", "scheduling gates"),
        (job({"requests": {BATCH_CPU: 1000}}), "batch_without_be", f"{QOS_LABEL}: BE"),
        (job(labels=BE, priorityClassName="koord-prod"), "qos_and_priority", "priorityClassName: koord-batch"),
        (job(labels=BE), "qos_and_priority", "outside Koordinator's classes"),
        (job(labels=LSR, priorityClassName="koord-mid"), "qos_and_priority", "priorityClassName: koord-prod"),
        (job(labels=LSR, priorityClassName="koord-prod"), "whole_cores", "they request 1500m. Request 2"),
        (job(annotations={"scheduling.koordinator.sh/reserve-pod": "true"}), "reserve_pod", "Remove it"),
        (job(labels={QUOTA_LABEL: "dept"}), "pods_in_parent", "dept is a parent quota"),
    ],
)
def test_a_refusal_names_the_cause_and_the_fix(manifest, code, words):
    refusal = create(manifest)[1].refusal
    assert refusal.code == code
    assert words in refusal.message


@pytest.mark.parametrize(
    ("manifest", "options"),
    [
        (job({"requests": {BATCH_CPU: 1000}}, labels=BE, priorityClassName="koord-batch"), {}),
        (job(labels=BE | {"koordinator.sh/priority-class": "koord-batch"}), {}),
        (job(labels=BE, priorityClassName="unknown-to-koordui"), {}),
        (job({"requests": {"cpu": 2}}, labels=LSR, priorityClassName="koord-prod"), {}),
        (job(labels={QUOTA_LABEL: "missing"}), {}),
        (job(labels={QUOTA_LABEL: "dept"}), {"SupportParentQuotaSubmitPod": True}),
        (job(labels={QUOTA_LABEL: "dept"}), {"namespaces": {"ml": {"control-plane": ""}}}),
        (job({"limits": {GPU: 200}}), {"ValidatePodDeviceResource": True}),
    ],
)
def test_these_pods_are_accepted(manifest, options):
    assert create(manifest, **options)[1].refusal is None


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({GPU_CORE: 50}, "exactly one of"),
        ({GPU_MEMORY: "1Gi", GPU_MEMORY_RATIO: 50}, "exactly one of"),
        ({GPU_CORE: 200, GPU_MEMORY: "1Gi"}, "is 0"),
        ({GPU: 100, GPU_SHARED: 3}, "a multiple of 3"),
    ],
)
def test_gpu_requests_are_validated_only_under_their_gate(limits, words):
    assert create(job({"limits": limits}))[1].refusal is None
    assert words in create(job({"limits": limits}), ValidatePodDeviceResource=True)[1].refusal.message


@pytest.mark.parametrize(
    ("version", "renames", "checks_qos", "checks_gpus"),
    [
        ("v1.5", False, True, False),
        ("v1.6.1", True, False, True),
        ("v1.7", True, False, False),
        ("main", True, True, False),
    ],
)
def test_the_webhooks_differ_between_releases(version, renames, checks_qos, checks_gpus):
    assert (GPU_CORE in request(create(job({"limits": {GPU: 50}}), version=version)[1])) == renames
    assert bool(create(job(labels=BE), version=version)[1].refusal) == checks_qos
    assert bool(create(job({"limits": {GPU_CORE: 50}}), version=version)[1].refusal) == checks_gpus


def outcomes(planned):
    return [(pods.count, pods.refusal and pods.refusal.code) for pods in planned.pod_sets]


@pytest.mark.parametrize(("admission", "accepted"), [({}, 4), ({"cpu": 7}, 2), ({"cpu": 1}, 0), ({"memory": 1}, 9)])
def test_quota_admission_denies_the_pods_beyond_the_limit(admission, accepted):
    team = quota("team", max=10, annotations={records.ADMISSION: json.dumps(admission)})
    state = state_of(team, pod("old", quota="team", requests=4), EnableQuotaAdmission=True)
    planned = read_workload(job(labels={QUOTA_LABEL: "team"}, replicas=9), AdmissionInputs(state))
    expected = [(accepted, None), (9 - accepted, "quota_admission")]
    assert outcomes(planned) == [outcome for outcome in expected if outcome[0]]
    assert outcomes(planned.with_replicas(1)) == [(1, None if accepted else "quota_admission")]
    assert outcomes(planned.with_replicas(1).with_replicas(9)) == outcomes(planned)


def test_quota_admission_counts_all_the_roles_and_needs_the_quota():
    def train(name):
        role = {"replicas": 4, "template": job(labels={QUOTA_LABEL: name})["spec"]["template"]}
        return {"kind": "TFJob", "spec": {"tfReplicaSpecs": {"PS": role, "Worker": role}}}

    planned, _ = create(train("team"), EnableQuotaAdmission=True)
    assert outcomes(planned) == [(4, None), (2, None), (2, "quota_admission")]
    assert planned.pod_sets[2].refusal.mentions == ("team",)
    assert outcomes(create(train("tema"), EnableQuotaAdmission=True)[0]) == [(4, "quota_missing")] * 2
