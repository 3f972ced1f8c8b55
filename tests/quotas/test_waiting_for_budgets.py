"""Pods behind the gate for budgets, in the pending list, on their page, in REST and in previews."""

import html
import re

import pytest

from koordui.cluster.models import Cluster
from quotas.models import PendingWorkload
from tests import people
from tests.builders import job
from tests.people import API, PAGES
from tests.quotas.engine.budget_worlds import machine, team, worker, workers


@pytest.fixture(autouse=True)
def waiting(mirror, cluster):
    """team holds all its budget of H100. The budget of A100 belongs to its parent."""
    Cluster.objects.update(enforce_budgets=True)
    cluster.refresh_from_db()
    quotas = team("secret-org", {"A100": 0}, is_parent=True), team(budgets={"H100": 2}, parent="secret-org")
    pods = worker("old", 2, node="h1"), *workers(2, owner="Job/train")
    for manifest in (machine("a1", "A100"), machine("h1", "H100"), *quotas, *pods):
        mirror.create(manifest)
    mirror.settle()


def page_of(client):
    return html.unescape(client.get(PendingWorkload.objects.get().get_absolute_url()).text)


def test_the_list_follows_the_budget(mirror, api):
    def start():
        [row] = api.get(f"{API}/pending/").json()["results"]
        return row["start"]

    assert (start()["pods"], start()["held"], start()["releasing"]) == (0, 2, 0)
    assert "The H100 budget of team is 2 cards. Running pods hold 2 cards" in start()["summary"]
    assert "waiting_on_budget" in [finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]]
    mirror.delete("Pod", "old", "default")
    mirror.settle()
    assert (start()["pods"], start()["releasing"], start()["blockers"]) == (2, 2, [])


def test_a_manifest_is_checked_with_the_gate_that_its_pods_would_get(api):
    def start(cards):
        planned = job("new", 1, worker("template", cards, gates=()), namespace="default")
        return api.post(f"{API}/admission/", {"pod": planned}).json()["start"]

    assert [blocker["code"] for blocker in start(1)["blockers"]] == ["budget"]
    assert start(0)["pods"] == 1
    Cluster.objects.update(enforce_budgets=False)
    assert start(1)["pods"] == 1


def test_the_preview_of_a_budget_says_which_pods_would_start(api):
    preview = api.patch(f"{API}/quotas/team/?dry_run=true", {"budgets": {"H100": "3"}}).json()["preview"]["quota"]
    assert [(one["workload"], one["pods"]) for one in preview["started"]] == [("default/Job/train", ["default/p0"])]


def test_the_page_leads_to_the_editor_with_the_higher_budget_filled_in(admin):
    client = people.session(admin)
    page = page_of(client)
    assert "Raise the H100 budget of team to 4 cards." in page
    assert "Quota is not what blocks it" not in page
    [url] = re.findall(r'href="([^"]*budget=[^"]*)"', page)
    assert re.search(r'name="budgets" value="4"', client.get(url).text)


def test_a_subtree_user_learns_nothing_of_a_budget_above_it():
    lead = people.user("lead", "editor", quota="team")
    client, row = people.session(lead), PendingWorkload.objects.get()
    texts = (
        page_of(client),
        client.get(f"{PAGES}/pending/").text,
        people.rest(lead).get(f"{API}/pending/{row.pk}/").text,
    )
    assert not any("secret" in text for text in texts)
    assert all("A budget outside your subtree" in text for text in texts)
    assert "Raise the H100 budget of team to 4 cards." in texts[0]
