"""What a preview says about the pending pods that would really start."""

import json
import re

import pytest

from koordui.cli import main
from tests import people
from tests.builders import node, pod, quota
from tests.people import API, PAGES, rest
from tests.quotas.changes.helpers import change, update

OBJECTS = [
    node("secret-node", allocatable=10),
    quota("dept", is_parent=True, min=5, max=20),
    quota("ads", parent="dept", min=1, max=2),
    quota("hidden", min=5, max=20),
    pod("first", quota="ads", requests=3, spec={"nodeSelector": {"disk": "ssd"}}),
    pod("second", quota="ads", requests=3, priority_class="koord-prod"),
    pod("theirs", quota="hidden", requests=2),
    pod("running", quota="hidden", requests=6, node="secret-node", priority_class="koord-prod"),
]
EXPECTED = {"started": ["default/second"], "stalled": ["default/theirs"], "waiting": ["default/first"]}


@pytest.fixture
def waiting(mirror):
    for manifest in OBJECTS:
        mirror.create(manifest)
    mirror.settle()


def preview_of(client):
    response = change(client, update("ads", max={"cpu": "20"}), query="dry_run=true")
    assert response.status_code == 200
    return response.json()["preview"]["quota"]


def pods_in(preview):
    return {name: [key for one in preview[name] for key in one["pods"]] for name in EXPECTED}


def test_a_dry_run_says_who_starts_who_stalls_and_who_still_waits(waiting, api):
    preview = preview_of(api)
    assert [one["pod"] for one in preview["admitted"]] == ["default/first", "default/second"]
    assert pods_in(preview) == EXPECTED
    assert "selector" in preview["waiting"][0]["reason"]


def test_a_subtree_user_sees_only_their_own_pods_and_no_node(waiting):
    preview = preview_of(rest(people.user("lead", "editor", quota="dept")))
    assert pods_in(preview) == EXPECTED | {"stalled": []}
    assert not re.search("theirs|hidden|secret-node|1 node", json.dumps(preview))


def test_the_page_shows_each_pod_once(waiting, admin):
    operation = update("ads", max={"cpu": "20"})
    proposed = rest(people.user("viewer", "viewer")).post(
        f"{API}/changes/?propose=true&confirm=true", {"operations": [operation]}
    )
    assert proposed.status_code == 202, proposed.json()
    page = people.session(admin).get(f"{PAGES}/changes/{proposed.json()['id']}/").text
    assert re.findall(r"<h2>1 pending pod (.*)</h2>", page) == [
        "would start",
        "would no longer start",
        "would pass the quota check, but still wait",
    ]
    assert [page.count(f"default/{name}") for name in ("first", "second", "theirs")] == [1, 1, 1]


def test_evaluate_says_the_same(tmp_path, capsys):
    (tmp_path / "state.json").write_text(json.dumps({"kind": "List", "items": OBJECTS}))
    (tmp_path / "change.json").write_text(json.dumps(quota("ads", parent="dept", min=1, max=20)))
    main(["evaluate", str(tmp_path / "state.json"), "--apply", str(tmp_path / "change.json"), "-o", "json"])
    assert json.loads(capsys.readouterr().out)["change"]["starts"] == EXPECTED | {"unjudged": 0}
