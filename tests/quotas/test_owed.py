"""Who is owed what, on pages and in REST, metrics and ``evaluate``, and what a subtree user sees of it."""

import json
import re
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from django.db.models import F

from koordui.cli import main
from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core.quantity import UNIT
from koordui.sandbox.resources import manifest
from quotas.models import OwedQuota
from tests import people
from tests.builders import node, pod, quota
from tests.noderesources.machines import add_node
from tests.operations.test_metrics import Scrape
from tests.people import API, PAGES
from tests.quotas.scene import GPU, KOORD
from tests.stack import eventually

STAYS = "The scheduler does not take that back, because monitorAllQuotas is off."


def waiter(name, cards=3):
    return pod(name, quota="lender", requests={GPU: cards}, owner="Job/train", spec=KOORD)


MANIFESTS = (
    node("n1", allocatable={"cpu": 64, GPU: 60, "pods": 110}),
    quota("lender", min={GPU: 5}, max={GPU: 60}),
    quota("hoarder", min={GPU: 11}, max={GPU: 60}),
    *(pod(f"held-{index}", quota="hoarder", requests={GPU: 20}, node="n1", spec=KOORD) for index in range(3)),
    waiter("first"),
)


@pytest.fixture
def scene(mirror):
    """`lender` waits for 3 of its 5 cards, and `hoarder` is over its runtime of 57 by 3."""
    for one in MANIFESTS:
        mirror.create(one)
    mirror.settle()


def text_of(client, path):
    return " ".join(re.sub(r"<[^>]+>", " ", client.get(f"{PAGES}/{path}").text).split())


def wait_longer(**delta):
    OwedQuota.objects.update(since=F("since") - timedelta(**delta), ended=F("ended") - timedelta(**delta))


def since(api):
    owed = api.get(f"{API}/quotas/lender/owed/").json()["owed"]
    return owed and owed["since"]


def test_rest_has_the_state_and_both_sides(scene, api):
    [owed] = api.get(f"{API}/owed/").json()["results"]
    holder = {"quota": "hoarder", "resource": "gpu", "excess": "3", "outlook": "revoking_off", "message": STAYS}
    assert owed == {
        **{"quota": "lender", "amounts": {"gpu": "3"}, "used": {"gpu": "0"}, "min": {"gpu": "5"}, "pods": 1},
        **{"workloads": ["default/Job/train"], "holders": [holder], "holders_withheld": False, "comes_back": False},
        "since": since(api),
    }
    owed_to = [{"quota": "lender", "amount": "3", "since": owed["since"]}]
    held = holder | {"owed_to": owed_to, "owed_withheld": False}
    assert api.get(f"{API}/quotas/hoarder/owed/").json() == {"owed": None, "holds": [held]}
    assert "owed" in api.get(f"{API}/quotas/lender/").json()["states"]
    for path in "quotas/", "quota-tree/":
        listed = api.get(f"{API}/{path}").json()["results"]
        assert [one["name"] for one in listed if "owed" in one["states"]] == ["lender"]
    assert [one["name"] for one in api.get(f"{API}/quotas/?state=owed").json()["results"]] == ["lender"]


def test_the_pages_show_it(scene, admin):
    client = people.session(admin)
    assert "1 quota is owed a part of its min This affects lender (3 GPU cards)." in text_of(client, "")
    assert "for lent resources" not in text_of(client, "")
    assert {"quota_owed", "waiting_on_borrowed"} <= {
        finding["code"] for finding in client.get(f"{API}/findings/").json()["results"]
    }
    assert "Is owed 1" in text_of(client, "quotas/")
    assert "Owed 3 GPU cards" in text_of(client, "quotas/?state=owed")
    assert f"hoarder 3 GPU cards {STAYS}" in text_of(client, "quotas/lender/")
    assert "lender is owed 3 GPU cards" in text_of(client, "quotas/hoarder/")


@pytest.mark.parametrize(
    ("own", "hidden", "words"),
    [
        ("lender", "hoarder", "It is held outside your subtree."),
        ("hoarder", "lender", "Pods outside your subtree wait for it"),
    ],
)
def test_a_subtree_user_sees_their_own_side_only(scene, own, hidden, words):
    client = people.session(people.user("lead", "viewer", quota=own))
    assert words in text_of(client, f"quotas/{own}/")
    pages = (f"{PAGES}/{path}" for path in ("", "quotas/", f"quotas/{own}/", "pending/"))
    rest = (f"{API}/{path}" for path in ("owed/", f"quotas/{own}/owed/", "findings/", "pending/"))
    for response in map(client.get, (*pages, *rest, "/metrics")):
        assert (response.status_code, hidden in response.text) == (200, False)
    found = client.get(f"{API}/quotas/{own}/owed/").json()
    if own == "lender":
        owed = found["owed"]
        assert (owed["amounts"], owed["holders"], owed["holders_withheld"]) == ({"gpu": "3"}, [], True)
        assert "which is owed 3 GPU cards" in client.get(f"{API}/pending/").text
    else:
        assert [(one["excess"], one["owed_to"], one["owed_withheld"]) for one in found["holds"]] == [("3", [], True)]


def test_the_time_outlasts_a_full_pass_and_pods_that_come_and_go(scene, mirror, api, cluster):
    wait_longer(hours=2)
    began = since(api)
    enqueue(cluster, EVERYTHING)
    mirror.create(waiter("second", 2))
    mirror.delete("Pod", "first", "default")
    mirror.settle()
    assert since(api) == began
    mirror.delete("Pod", "second", "default")
    mirror.settle()
    assert since(api) is None
    assert "owed" not in api.get(f"{API}/quotas/lender/").json()["states"]
    mirror.create(waiter("third"))
    mirror.settle()
    assert since(api) == began


def test_the_time_outlasts_a_crash_of_every_process(stack, kube, api):
    for one in MANIFESTS:
        kube.create(one)
    stack.settle()
    wait_longer(hours=2)
    began, names = since(api), list(stack.children)
    for name in names:
        stack.stop(name, grace=0)
    kube.create(waiter("second", 2))
    for name in names:
        stack.start(name)
    eventually(lambda: OwedQuota.objects.filter(ended=None, owed__contains='"pods":2').exists(), timeout=120)
    assert since(api) == began


@pytest.mark.parametrize("ending", ["long break", "got its share"])
def test_a_new_wait_has_a_new_time(scene, mirror, api, ending):
    wait_longer(hours=2)
    began = since(api)
    mirror.delete("Pod", "first", "default")
    if ending == "got its share":
        mirror.create(pod("runs", quota="lender", requests={GPU: 1}, node="n1"))
    mirror.settle()
    wait_longer(minutes=6 if ending == "long break" else 0)
    mirror.create(waiter("second"))
    mirror.settle()
    assert since(api) > began


def test_the_alert_fires_where_the_runtime_is_not_short(scene, api):
    groups = yaml.safe_load((Path(__file__).parents[2] / "deploy/alerts.yml").read_text())["groups"]
    [expression] = (rule["expr"] for group in groups for rule in group["rules"] if rule["alert"] == "QuotaOwedItsMin")
    amount, age, limit = re.fullmatch(
        r"koordui_(\w+) and on \(cluster, quota\) koordui_(\w+) > (\d+)", expression
    ).groups()
    assert Scrape(api)(age, quota="lender") < int(limit)
    wait_longer(minutes=16)
    value = Scrape(api)
    assert value(age, quota="lender") > int(limit)
    assert value(amount, quota="lender", resource="gpu") == 3
    # So QuotaShortOfItsMin stays silent.
    assert value("quota_runtime", quota="lender", resource=GPU) == value("quota_request", quota="lender", resource=GPU)


def test_evaluate_finds_cards_held_under_a_name_that_the_quota_does_not_cap(tmp_path, capsys):
    shares = {f"koordinator.sh/{name}": 400 for name in ("gpu", "gpu-core", "gpu-memory-ratio")}
    card = {
        "koordinator.sh/gpu-core": "100",
        "koordinator.sh/gpu-memory-ratio": "100",
        "koordinator.sh/gpu-memory": "80Gi",
    }
    cards = [{"type": "gpu", "id": str(minor), "minor": minor, "health": True, "resources": card} for minor in range(4)]
    allocated = json.dumps({"gpu": [{"minor": minor, "resources": card} for minor in (0, 1)]})
    state = [
        node("n1", allocatable={"cpu": 64, GPU: 4, **shares}),
        manifest("Device", "n1", spec={"devices": cards}),
        quota("lender", min={GPU: 4}, max={GPU: 4}),
        quota("hoarder", max={GPU: 0}),
        pod(
            "held",
            quota="hoarder",
            node="n1",
            requests={"koordinator.sh/gpu-core": 200, "koordinator.sh/gpu-memory-ratio": 200},
            annotations={"scheduling.koordinator.sh/device-allocated": allocated},
        ),
        waiter("first", 4),
    ]
    (path := tmp_path / "state.json").write_text(json.dumps({"kind": "List", "items": state}))
    main(["evaluate", str(path), "-o", "json"])
    result = json.loads(capsys.readouterr().out)
    [holder] = result["owed"]["lender"]["holders"]
    assert (holder["quota"], holder["excess"], holder["outlook"]) == ("hoarder", "2", "not_limited")
    assert "held_by_borrower" in {warning["code"] for warning in result["warnings"]}
    assert "Quota is not what" not in result["pending"][0]["reason"]
    main(["evaluate", str(path)])
    assert "Owed\n  - lender is owed 4 GPU cards for 1 waiting pod." in capsys.readouterr().out


def test_a_node_that_the_holder_keeps_busy_does_not_hide_the_debt(mirror):
    add_node(mirror, "n0")
    busy = {"nodeMetric": {"nodeUsage": {"resources": {"cpu": "95", "memory": "50Gi"}}}}
    mirror.patch_status("NodeMetric", "n0", busy)
    teams = quota("a", min=40, max=98), quota("b", min=40, max=98)
    for one in (*teams, pod("hog", quota="b", node="n0", requests=98), pod("waits", quota="a", requests=8, spec=KOORD)):
        mirror.create(one)
    mirror.settle()
    assert OwedQuota.objects.get().owed.amounts == {"cpu": 8 * UNIT}
