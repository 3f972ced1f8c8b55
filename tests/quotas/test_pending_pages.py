"""The pending list, a workload's page and "Would it start?"."""

import html
import json
import re

import pytest
import yaml

from noderesources.engine.scheduling.diagnosis import NodeCards
from quotas.engine.gangs import POD_GROUP, POD_GROUP_LABEL
from quotas.engine.start.results import BLOCKER_CODES
from quotas.models import PendingWorkload
from quotas.templatetags.start_tags import CAUSE_LABELS, card_cells
from tests import people
from tests.builders import job, node, pod, quota
from tests.people import PAGES
from tests.quotas.scene import GPU, KOORD


def waiting(name, *, spec=None, **options):
    return pod(name, **{"quota": "ads"} | options, spec=KOORD | (spec or {}))


def device(name, cards, unhealthy=()):
    resources = {"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory-ratio": "100"}
    resources["koordinator.sh/gpu-memory"] = "80Gi"
    devices = [
        {"type": "gpu", "minor": minor, "id": f"GPU-{minor}", "health": minor not in unhealthy, "resources": resources}
        for minor in range(cards)
    ]
    metadata, api_version = {"name": name}, "scheduling.koordinator.sh/v1alpha1"
    return {"apiVersion": api_version, "kind": "Device", "metadata": metadata, "spec": {"devices": devices}}


def add(mirror, *manifests):
    for manifest in manifests:
        mirror.create(manifest)
    mirror.settle()


@pytest.fixture(autouse=True)
def two_teams(mirror):
    add(
        mirror,
        node("n1", allocatable={"cpu": 32, "pods": 110}),
        node("n2", allocatable={"cpu": 32, "pods": 110}),
        quota("ads", min=8, max=20),
        quota("search", min=40, max=64),
    )


@pytest.fixture
def client(admin):
    return people.session(admin)


def words(response, element=""):
    """The text of a page, or of the section or table row with this id."""
    assert response.status_code == 200
    markup = response.text
    if element:
        markup = re.search(rf'<(\w+)[^>]* id="{element}".*?</\1>', markup, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup.replace("<wbr>", ""))).split())


def page_of(client, name):
    return client.get(PendingWorkload.objects.get(name=name).get_absolute_url())


def lasting_url(client, name):
    return html.unescape(re.search(r'data-address="([^"]+)"', page_of(client, name).text)[1])


def paste(client, *documents, namespace=""):
    text = "---\n".join(part if isinstance(part, str) else yaml.safe_dump(part) for part in documents)
    return client.post(f"{PAGES}/pending/check/", {"manifest": text, "namespace": namespace}, format="multipart")


# The list


def test_every_blocker_code_has_a_label():
    assert CAUSE_LABELS.keys() == set(BLOCKER_CODES)


def test_the_list_gives_each_cause_and_counts_pods_by_it(mirror, client):
    add(
        mirror,
        *(waiting(f"big-{index}", requests=21, owner="Job/big") for index in range(2)),
        waiting("picky", quota="search", requests=1, spec={"nodeSelector": {"zone": "moon"}}),
        waiting("fine", quota="search", requests=1),
    )
    listed = client.get(f"{PAGES}/pending/")
    rows = {row.name: words(listed, f"workload-{row.pk}") for row in PendingWorkload.objects.all()}
    assert "Quota No pod starts." in rows["Job/big"]
    assert "Node selector The pod does not start." in rows["Pod/picky"]
    assert "Can start The pod starts. It is waiting for the scheduler's next attempt." in rows["Pod/fine"]
    assert "All pods 4 Quota 2 Node selector 1 No blocker found 1" in words(listed)

    def names(query):
        return re.findall(r"(?:Job|Pod)/\w+", words(client.get(f"{PAGES}/pending/?{query}"), "workload-list"))

    assert names("cause=selector") == ["Pod/picky"]
    assert names("cause=none") == ["Pod/fine"]
    assert names("verdict=quota") == ["Job/big"]
    assert "Blocked by quota Clear" in words(client.get(f"{PAGES}/pending/?verdict=quota"))
    assert "Pending: Node selector" in words(client.get(f"{PAGES}/pods/"), "pod-default/picky")


def test_the_schedulers_message_is_folded_away(mirror, client):
    add(mirror, waiting("big", requests=21))
    condition = {"type": "PodScheduled", "status": "False", "message": "0/2 <nodes>"}
    mirror.patch_status("Pod", "big", {"conditions": [condition]}, "default")
    mirror.settle()
    for response in (client.get(f"{PAGES}/pending/"), page_of(client, "Pod/big")):
        assert re.search(r'message"><summary>[^<]*last attempt</summary><code>0/2 &lt;nodes', response.text)


# The answer


def add_gpu_nodes(mirror):
    """Six cards are free, as 3 + 3. g1 has a card that is 30% used, and g2 an unhealthy one."""
    for name, healthy in (("g1", 4), ("g2", 3)):
        shares = {f"koordinator.sh/gpu-{kind}": healthy * 100 for kind in ("core", "memory-ratio")}
        allocatable = {"cpu": 8, "pods": 110, GPU: 4, "koordinator.sh/gpu-memory": "320Gi", **shares}
        add(mirror, node(name, allocatable=allocatable), device(name, 4, range(healthy, 4)))
    share = {"koordinator.sh/gpu-core": "30", "koordinator.sh/gpu-memory-ratio": "30"}
    allocated = {"gpu": [{"minor": 0, "resources": share | {"koordinator.sh/gpu-memory": "24Gi"}}]}
    annotations = {"scheduling.koordinator.sh/device-allocated": json.dumps(allocated)}
    add(mirror, pod("notebook", quota="search", requests=share, node="g1", annotations=annotations))
    add(mirror, waiting("train", requests={GPU: 4}))


def test_a_fragmented_pool_is_drawn_as_a_funnel_and_cards(mirror, client):
    add_gpu_nodes(mirror)
    page = page_of(client, "Pod/train")
    assert words(page, "outcome-0").startswith("GPU cards The pod does not start.")
    funnel = re.search(r'id="funnel-0".*?</ol>', page.text, re.DOTALL)[0]
    assert re.findall(r"<strong>(\d+)</strong>", funnel)[-2:] == ["2", "0"]
    assert "4 Nodes in the cluster" in words(page, "funnel-0")
    assert 'aria-label="4 cards: 30% used, free, free, free"' in page.text
    assert 'aria-label="4 cards: free, free, free, unhealthy"' in page.text
    assert f'href="{PAGES}/nodes/g1/"' in page.text


def test_a_subtree_user_gets_the_cause_without_nodes_or_other_teams(mirror):
    add_gpu_nodes(mirror)
    page = page_of(people.session(people.user("lead", "editor", quota="ads")), "Pod/train")
    assert words(page, "outcome-0").startswith("GPU cards The pod does not start.")
    assert not re.search(r"\b(g1|g2|notebook|funnel-0|cards-0)\b", page.text)


def test_each_state_of_a_card_has_its_own_class_and_words():
    cells = card_cells(NodeCards("n", (0, 45, 100, None)))
    assert re.findall(r'<i class="(\w+)"', cells) == ["free", "partial", "full", "unhealthy"]
    assert "4 cards: free, 45% used, full, unhealthy" in cells


def test_a_missing_pod_group_comes_with_yaml_that_starts_the_gang_when_pasted_beside_it(client):
    gang = job("train", 3, waiting("p", requests=1, labels={POD_GROUP_LABEL: "train"}))
    alone = paste(client, gang, namespace="team")
    assert "Gang Job team/train No pod starts." in words(alone, "outcome-1")
    assert "Preview it in the editor" not in alone.text
    advised = html.unescape(re.search(r"<pre [^>]*>(.*?)</pre>", alone.text, re.DOTALL)[1])
    assert "All 3 pods start." in words(paste(client, gang, advised, namespace="team"))

    group = {"apiVersion": POD_GROUP.api_version, "kind": "PodGroup", "metadata": {"name": "train"}}
    together = words(paste(client, group | {"spec": {"minMember": 3}}, gang, namespace="team"))
    assert "you also create PodGroup train" in together
    assert "All 3 pods start." in together


def test_taking_a_guarantee_is_set_apart_and_is_never_the_primary_button(mirror, client):
    mirror.patch("ElasticQuota", "search", {"spec": {"min": {"cpu": "56"}}}, "default")
    add(mirror, waiting("pinned", requests=12, preemptible=False))
    page = page_of(client, "Pod/pinned").text
    last_resorts = re.search(r'<details class="last-resorts">.*?</details>', page, re.DOTALL)[0]
    assert "Raise the cpu min of ads to 12 cores." in last_resorts
    assert '<a class="button" href' in last_resorts
    assert "button primary" not in page


def test_nothing_claims_certainty_if_something_is_unchecked(mirror, client):
    claim = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    add(mirror, waiting("fine", quota="search", requests=1, spec=claim), waiting("big", requests=21, spec=claim))
    fine, big = page_of(client, "Pod/fine"), page_of(client, "Pod/big")
    assert words(fine, "outcome-0").startswith("No blocker found The pod may start.")
    assert "volume claims" in words(fine, "unchecked-0")
    assert "Then the pod may start." in words(big, "advice-0")
    for page in (fine, big, client.get(f"{PAGES}/pending/")):
        assert not re.search(r"Can start|fits now, a(?:nd|lthough)|pod starts|passes every check|outcome ok", page.text)


def test_a_pasted_priority_class_counts_and_the_victims_are_named(mirror, client):
    add(mirror, *(pod(f"low-{name}", quota="search", requests=30, node=name, priority=1) for name in ("n1", "n2")))
    urgent = waiting("urgent", requests=8, spec={"priorityClassName": "urgent"})
    assert "The API server refuses the pod." in words(paste(client, urgent))
    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 900}
    answer = paste(client, high, urgent)
    assert "The pod starts, after preempting" in words(answer)
    assert "default/low-n" in words(answer, "victims-1")


def test_pasted_workloads_share_the_room_and_other_kinds_are_named_as_skipped(client):
    jobs = [job(name, 3, waiting("p", requests=5)) for name in ("first", "second")]
    answer = paste(client, *jobs, {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}})
    assert "Job default/first All 3 pods start." in words(answer, "outcome-1")
    assert "Job default/second 1 of 3 pods starts." in words(answer, "outcome-2")
    assert "koordui skipped Service web" in words(answer)


def test_an_enormous_request_gets_an_answer(client):
    assert "The pod does not start." in words(paste(client, waiting("p", requests="9" * 30)))


def test_a_training_job_shows_each_set_of_pods(client):
    def replicas(count, cores):
        return {"replicas": count, "template": job("", 0, waiting("p", requests=cores))["spec"]["template"]}

    spec = {"pytorchReplicaSpecs": {"Master": replicas(1, 2), "Worker": replicas(4, 3)}}
    manifest = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "bert"}, "spec": spec}
    assert "Master: 1 pod CPU 2 cores Worker: 4 pods CPU 3 cores" in words(paste(client, manifest), "planned-1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Paste a manifest."),
        ("a: [", "line"),
        ("{apiVersion: v1, kind: Service}", "no workload that koordui can check, only Service (v1)"),
        ("{apiVersion: batch/v1, kind: job}", "Write Job."),
        ("{apiVersion: batch/v1, kind: Job, metadata: {name: x}}", "Job"),
        ("{kind: Pod}\n---\n" * 11, "at most 10 workloads"),
        ("{kind: Pod}\n---\n{kind: PodGroup, metadata: {name: x}, spec: {minMember: many}}", "document 2 (PodGroup x)"),
    ],
)
def test_bad_input_gets_a_message_that_names_the_cause(client, text, message):
    answer = words(paste(client, text))
    assert answer.startswith("This manifest cannot be checked.")
    assert message in answer


# What became of the pods


@pytest.mark.parametrize(
    ("phases", "heading"),
    [
        (("Running", "Succeeded"), "Its pods have started"),
        (("Running", "Pending"), "Its pods have been scheduled"),
        (("Running", "Failed"), "1 pod failed"),
        (("Running", None), "1 of 2 pods got a node"),
        ((None, None), "Its pods have been deleted"),
    ],
)
def test_the_page_tells_started_pods_from_deleted_ones(mirror, client, phases, heading):
    add(
        mirror,
        pod("web-old", quota="ads", requests=20, node="n1", owner="ReplicaSet/web"),
        *(waiting(f"web-{index}", requests=2, owner="ReplicaSet/web") for index in range(2)),
    )
    url = lasting_url(client, "ReplicaSet/web")
    assert "No pod starts." in words(client.get(url))
    for index, phase in enumerate(phases):
        if phase:
            mirror.patch("Pod", f"web-{index}", {"spec": {"nodeName": "n2"}, "status": {"phase": phase}}, "default")
        else:
            mirror.delete("Pod", f"web-{index}", "default")
    mirror.settle()
    assert words(client.get(url), "followed").startswith(heading)


def test_the_link_to_a_large_workload_stays_short_and_says_what_it_follows(mirror, client):
    names = [f"{'x' * 200}-{index}" for index in range(9)]
    add(mirror, *(waiting(name, requests=21, owner="Job/long") for name in names))
    url = lasting_url(client, "Job/long")
    assert len(url) < 800
    for name in names:
        mirror.patch("Pod", name, {"spec": {"nodeName": "n2"}, "status": {"phase": "Running"}}, "default")
    mirror.settle()
    followed = words(client.get(url), "followed")
    assert followed.startswith("The pods that this page follows have started")
    assert "only these 2 of the 9 pods" in followed


def test_a_link_reveals_nothing_of_another_teams_workload(mirror, client):
    add(mirror, waiting("secret", quota="search", requests=99))
    url, lead = lasting_url(client, "Pod/secret"), people.session(people.user("lead", "editor", quota="ads"))
    hidden = words(lead.get(url), "followed")
    mirror.delete("Pod", "secret", "default")
    mirror.settle()
    assert words(lead.get(url), "followed") == hidden
    assert client.get(f"{PAGES}/pending/workload/?name=x").status_code == 404
