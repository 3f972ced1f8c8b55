import json
from random import Random
from urllib.parse import urlsplit

import pytest
import yaml

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change
from tests.browsing import assert_accessible
from tests.builders import job, node, pod, quota
from tests.people import API, PAGES, rest, session, user
from tests.quotas.scene import KOORD

URL, PAGE = f"{API}/what-if/", f"{PAGES}/planning/"


def worker(name, team, cpu, node=None):
    return pod(name, quota=team, requests=cpu, node=node, owner=f"Job/{name.split('-')[0]}", spec=KOORD)


def new_job(team, count, cpu):
    return job("fresh", count, pod("p", quota=team, requests=cpu, spec=KOORD))


def update(name, **fields):
    return {"action": "update", "name": name, "fields": fields}


def objects():
    """`ads` waits at its max, and `hush` fills the second node."""
    return [
        *(node(f"rack{index}", allocatable={"cpu": 16, "pods": 110}, labels={"pool": f"p{index}"}) for index in (1, 2)),
        quota("dept", is_parent=True, min=16, max=16),
        quota("ads", parent="dept", min=8, max=8),
        quota("search", parent="dept", min=8, max=8),
        quota("hush", min=16, max=32),
        *(worker(f"train-{index}", "ads", 4, "rack1") for index in range(2)),
        worker("later-0", "ads", 4),
        *(worker(f"hushed-{index}", "hush", 6, "rack2") for index in range(2)),
    ]


@pytest.fixture
def scene(mirror):
    for manifest in objects():
        mirror.create(manifest)
    mirror.settle()


@pytest.fixture
def lead(scene):
    return user("lead", "editor", quota="dept")


def test_a_mixed_scenario_is_answered_to_a_read_only_token_and_writes_nothing(scene, admin):
    api, stored = rest(admin, read_only=True), (AuditEntry.objects.count(), Change.objects.count())
    drained = api.post(URL, {"selector": "pool=p2", "delete": True}).json()
    assert (drained["stopped"], drained["moved"], drained["drained"]) == ({"hush": 1}, {"hush": 1}, ["rack2"])
    assert {"quota": "hush", "resource": "cpu", "min": "16", "before": "16", "after": "8"} in drained["unfit_mins"]
    assert "PodDisruptionBudgets" in drained["unchecked"]

    scenario = {"drain": ["rack2"], "add": {"rack2": 1}, "workloads": [new_job("search", 3, 2)]}
    mixed = api.post(
        URL,
        scenario | {"operations": [update("ads", max={"cpu": 12}, min={"cpu": 12}), update("search", min={"cpu": 4})]},
    ).json()
    assert (mixed["stopped"], mixed["moved"], mixed["started"]) == ({}, {"hush": 2}, {"ads": 1, "search": 2})
    assert (AuditEntry.objects.count(), Change.objects.count()) == stored


def test_the_fewest_nodes_make_up_for_a_drain(scene, api):
    answer = api.post(URL, {"drain": ["rack2"], "delete": True, "fewest_like": "rack2"}).json()
    assert (answer["needed"]["count"], answer["stopped"]) == (1, {})
    assert [(one["workload"], one["cause"]) for one in answer["needed"]["unhelped"]] == [("default/Job/later", "quota")]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"drain": ["rack9"]}, 400, "no node named rack9"),
        ({"drian": ["rack1"]}, 400, "no such field"),
        ({"add": {"rack1": 0}}, 400, "greater than or equal to 1"),
        ({"workloads": [{"kind": "Secret"}]}, 400, "Secret"),
        ({"operations": [{"name": "ads"}]}, 400, "action"),
        ({"operations": [update("ads", min={"cpu": 99})]}, 400, "min"),
        ({"operations": [update("nobody", min={"cpu": 1})]}, 400, "does not exist"),
    ],
)
def test_bad_input_is_named(scene, api, body, status, words):
    response = api.post(URL, body)
    assert (response.status_code, words in response.content.decode()) == (status, True), response.content


def test_a_subtree_user_tries_their_own_edits_and_workloads(lead):
    body = {"operations": [update("ads", max={"cpu": 12})], "workloads": [new_job("search", 1, 4)]}
    response = rest(lead).post(URL, body)
    assert response.json()["started"] == {"ads": 1, "search": 1}
    assert not any(word in response.content.decode() for word in ("rack", "hush"))


def test_a_subtree_user_gets_the_same_refusal_whatever_value_they_try(lead):
    api = rest(lead)
    for bodies in (
        [{field: value} for name in ("rack1", "rack9") for field, value in (("drain", [name]), ("add", {name: 1}))],
        [{"selector": "pool=p1"}, {"selector": "pool=p9"}, {"fewest_like": "rack1"}, {"fewest_like": "rack9"}],
        [{"operations": [update("dept", min={"cpu": cores}, max={"cpu": cores})]} for cores in (17, 32, 9000)],
        [{"workloads": [new_job(name, 1, 1)]} for name in ("hush", "nobody")],
    ):
        assert (
            len({(response.status_code, response.content) for response in (api.post(URL, body) for body in bodies)})
            == 1
        )
        assert api.post(URL, bodies[0]).status_code == 403
    hidden, missing = (api.post(URL, {"operations": [update(name, max={"cpu": 1})]}) for name in ("hush", "none"))
    assert hidden.content.replace(b"hush", b"none") == missing.content


def test_a_large_workload_tells_a_subtree_user_nothing_about_the_cluster(lead):
    answer = rest(lead).post(URL, {"workloads": [new_job("search", 500, 20)]}).json()
    assert (answer["runtimes"], answer["unfit_mins"], answer["harms"]) == ([], [], [])
    assert [one["reason"] for one in answer["affected"]] == [
        "The pod can never fit. No node that it may use could meet its request for cpu, even when empty."
    ]


def test_the_link_holds_the_whole_scenario_and_shows_each_reader_their_part(lead, admin):
    form = {"quota": ["ads", ""], "resource": ["cpu", ""], "min": ["", ""], "max": ["12", ""], "then": "cordon"}
    manifest = yaml.dump(new_job("search", 1, 4))
    link = session(admin).post(PAGE, form | {"manifest": manifest}).url
    for reader in (admin, lead):
        context = session(reader).get(link).context
        assert (context["totals"]["started"], context["form"].manifest) == (2, manifest)
    editor = session(lead).get(context["editor_url"])
    assert (urlsplit(context["editor_url"]).path, 'value="12"' in editor.text) == (f"{PAGES}/quotas/-/adjust/", True)

    shared = session(lead).get(f"{PAGE}?drain=rack2")
    assert "needs a role on the whole cluster" in shared.text
    assert not any(word in shared.text for word in ("rack1", "hush"))
    assert "cut short" in session(admin).get(link[:-9]).text


def test_a_scenario_too_long_for_a_link_is_still_answered(scene, admin):
    long = new_job("search", 1, 4) | {"status": {"noise": Random(0).randbytes(4000).hex()}}
    response = session(admin).post(PAGE, {"manifest": json.dumps(long)})
    assert (response.status_code, response.context["totals"]["started"]) == (200, 1)
    assert "longer than 4,000 characters" in response.text


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("like=rack1&number=-1", "a number from 1 to 1,000"),
        ("number=3", "name a node to copy"),
        ("quota=ads&resource=cpu", "a new min or max"),
        ("quota=ads&resource=cpu&max=9&quota=ads&resource=cpu&max=10", "Two rows"),
        ("quota=ads&resource=cpu&max=lots", "lots"),
        ("drain=rack1&then=burn", "Choose one"),
        ("drain=<b>", "no node named &lt;b&gt;"),
        ("workload=é", "cannot be read"),
    ],
)
def test_the_page_names_bad_input(scene, admin, query, words):
    assert words in session(admin).get(f"{PAGE}?{query}").text


def test_from_a_node_to_a_drain_and_on_to_the_editor(stack, kube, admin, visit):
    for manifest in objects():
        kube.create(manifest)
    stack.settle()
    page = visit(admin)
    page.goto(f"{PAGES}/nodes/rack2/")
    page.get_by_role("link", name="What if it is drained?").click()
    assert page.locator("#by-quota tbody tr").first.inner_text().split() == ["hush", "1", "1", "0", "0"]

    page.get_by_label("Drain them, and delete them").check()
    page.get_by_label("Or find the fewest").fill("rack1")
    for label, text in (("Quota", "search"), ("Resource", "cpu"), ("New max", "12")):
        page.get_by_label(label, exact=True).first.fill(text)
    page.get_by_role("button", name="Try it").last.click()
    assert "Add 1 node like rack1." in page.locator("#needed").inner_text()
    assert page.locator("#link").inner_text() == page.url
    assert_accessible(page)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.locator("#needed").bounding_box()["y"] < page.locator("#drain").bounding_box()["y"]
    page.get_by_role("link", name="Open these edits in the editor").click()
    assert page.locator("[name='search max.cpu']").input_value() == "12"
