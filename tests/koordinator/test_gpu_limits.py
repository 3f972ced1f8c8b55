"""The real scheduler lets a GPU request past exactly the maxes that koordui says, and the GPUs field stops them all."""

import pytest

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import POD
from koordui.core.resources import GPU
from koordui.sandbox.resources import manifest
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from quotas.engine.gpu_limits import gpu_names_in, is_limited
from tests import people
from tests.builders import pod, quota
from tests.koordinator.configuration import scheduler_config_map
from tests.koordinator.live_cluster import LiveCluster, causes_in, node_of, scheduler_message
from tests.people import API, PAGES
from tests.quotas.gpus import gpu_findings, gpu_node
from tests.quotas.scene import KOORD

REQUESTS = {
    "plugin": {PLUGIN_GPU: 1},
    "percent": {GPU: 50},
    "deprecated": {"kubernetes.io/gpu": 100},
    "ratio": {GPU_MEMORY_RATIO: 50},
    "bytes": {GPU_MEMORY: "8Gi"},
    "cores-and-ratio": {GPU_CORE: 50, GPU_MEMORY_RATIO: 50},
    "cores-and-bytes": {GPU_CORE: 50, GPU_MEMORY: "8Gi"},
}
"""Each way to ask for an NVIDIA card."""


def machine(name, cards, shared=True):
    card = {GPU_CORE: "100", GPU_MEMORY_RATIO: "100", GPU_MEMORY: "80Gi"}
    devices = [
        {"type": "gpu", "id": f"{name}-{n}", "minor": n, "health": True, "resources": card} for n in range(cards)
    ]
    return [gpu_node(name, cards, shared=shared), manifest("Device", name, spec={"devices": devices})]


def gpu_pod(name, team, requests):
    return pod(name, quota=team, requests=requests, spec=KOORD)


def outcomes(live):
    """By name, "runs" or what the scheduler says blocks the pod."""
    pods = live.settle().values()
    return {p["metadata"]["name"]: "runs" if node_of(p) else "".join(causes_in(scheduler_message(p))) for p in pods}


@pytest.fixture
def start(stack, start_manager, scheduler):
    def start(*objects):
        live = LiveCluster(scheduler)
        start_manager()
        live.create([scheduler_config_map(job_preemption=False), *objects])
        scheduler.start()
        return live

    return start


def save_in_editor(stack, admin, url, typed):
    """Posts the editor's form, and confirms what its preview calls harmful."""
    client = people.session(admin)
    form = client.get(url).context["form"]
    data = dict(form.data.lists()) | {"base": form.base_json} | typed
    preview = client.post(url, data, format="multipart", headers={"HX-Request": "true"}).context["change_preview"]
    assert client.post(url, data | {"confirm": preview.validation.digest}, format="multipart").status_code == 302
    stack.settle()


def test_a_team_with_a_max_of_zero_is_found_and_then_stopped(stack, kube, api, admin, start):
    team = quota("team", max={"cpu": 8, PLUGIN_GPU: 0})
    live = start(*machine("n1", 16), team, gpu_pod("two", "team", {GPU: 200}), gpu_pod("half", "team", {GPU: 50}))
    assert outcomes(live) == {"two": "runs", "half": "runs"}
    stack.settle()
    (finding,) = gpu_findings(api).values()
    assert finding["code"] == "uncapped_gpu"
    assert "2 such pods hold 2.5 cards" in finding["detail"]
    assert [model["held"] for model in api.get(f"{API}/quotas/team/").json()["gpus"]] == [2.5]

    save_in_editor(stack, admin, finding["remedy_url"].partition("#")[0], {})
    assert gpu_findings(api) == {}

    # While the team is above its max, the scheduler refuses any pod. Without these two, each name has to be stopped.
    kube.delete("Pod", namespace="default")
    live.create([gpu_pod("cpu", "team", 1), *(gpu_pod(name, "team", request) for name, request in REQUESTS.items())])
    assert outcomes(live) == dict.fromkeys(REQUESTS, "quota") | {"cpu": "runs"}

    save_in_editor(stack, admin, f"{PAGES}/quotas/team/edit/", {"gpu_cards.max": "2"})
    assert set(outcomes_after_restart(live).values()) == {"runs"}
    kube.delete("Pod", namespace="default")
    live.create([gpu_pod(f"half-{index}", "team", {GPU: 50}) for index in range(5)])
    assert sorted(outcomes(live).values()) == ["quota", *["runs"] * 4]


def outcomes_after_restart(live):
    """A restart makes the scheduler try every waiting pod at once."""
    live.scheduler.start()
    return outcomes(live)


def test_each_key_stops_the_requests_that_koordui_says(stack, api, start):
    keys = (PLUGIN_GPU, GPU, "kubernetes.io/gpu", GPU_CORE, GPU_MEMORY_RATIO, GPU_MEMORY, GPU_SHARED)
    teams = {f"team{index}": key for index, key in enumerate(keys)}
    live = start(
        *machine("n1", 64),
        *(quota(team, max={"cpu": 8, key: 0}) for team, key in teams.items()),
        *(gpu_pod(f"{team}-{name}", team, request) for team in teams for name, request in REQUESTS.items()),
    )
    seen, stored = outcomes(live), live.pods()
    for team, key in teams.items():
        for name, request in REQUESTS.items():
            limited = any(is_limited(resource, [key], KoordinatorConfig()) for resource in request)
            assert seen[f"{team}-{name}"] == ("quota" if limited else "runs"), (key, name)
            assert limited == (key in gpu_names_in(POD.read(stored[f"default/{team}-{name}"]).request.containers))
    stack.settle()
    assert {code: finding["count"] for code, finding in gpu_findings(api).items()} == {
        "uncapped_gpu": len(teams),
        "gpu_cap_renamed": 2,
    }


def test_the_default_quota_stops_nothing_and_shares_need_a_node_that_offers_them(stack, kube, api, start):
    live = start(*machine("n1", 8, shared=False), quota("team", max={GPU_MEMORY_RATIO: 800}))
    no_cards = {"spec": {"max": {PLUGIN_GPU: "0"}}}
    kube.patch("ElasticQuota", "koordinator-default-quota", no_cards, "koordinator-system")
    live.scheduler.start()
    live.create([gpu_pod("stray", None, {PLUGIN_GPU: 2}), gpu_pod("half", "team", {GPU: 50})])
    assert outcomes(live) == {"stray": "runs", "half": "resources"}
    stack.settle()
    findings = gpu_findings(api)
    assert findings.keys() == {"gpu_outside_quota", "gpu_not_offered"}
    assert GPU_SHARED in findings["gpu_not_offered"]["detail"]
