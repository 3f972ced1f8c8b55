import pytest
from playwright.sync_api import expect

from tests.browsing import assert_accessible
from tests.people import API, PAGES
from tests.quotas.changes.helpers import admit_only


def latest(api):
    return f"{API}/changes/{api.get(f'{API}/changes/').json()['results'][0]['id']}/"


@pytest.mark.usefixtures("family")
class TestRevert:
    def test_keeps_later_edits_of_other_fields(self, api, spec):
        api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "30"}})
        change = latest(api)
        api.patch(f"{API}/quotas/team-a/", {"min": {"cpu": "7"}})

        answer = api.post(f"{change}revert/")

        assert answer.status_code == 201
        assert change.endswith(f"/{answer.json()['reverts']}/")
        assert spec("team-a") == {"min": {"cpu": "7"}, "max": {"cpu": "20"}}
        assert api.post(f"{change}revert/").status_code == 204

    def test_overwriting_a_later_edit_needs_confirming(self, api, spec):
        api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "30"}})
        change = latest(api)
        api.patch(f"{API}/quotas/team-a/", {"max": {"cpu": "40"}})

        assert api.post(f"{change}revert/").json()["errors"][0]["code"] == "overwrites"
        assert spec("team-a")["max"] == {"cpu": "40"}
        assert api.post(f"{change}revert/?confirm=true").status_code == 201
        assert spec("team-a")["max"] == {"cpu": "20"}

    def test_a_deleted_subtree_comes_back(self, api, spec):
        before = {name: spec(name) for name in ("dept", "team-a", "team-b")}
        assert api.delete(f"{API}/quotas/dept/?recursive=true").status_code == 204

        assert api.post(f"{latest(api)}revert/").status_code == 201

        assert {name: spec(name) for name in before} == before
        assert api.get(f"{API}/quotas/team-a/").json()["parent"] == "dept"

    def test_an_outside_edit_in_the_browser(self, stack, visit, admin, spec, kubectl_edit):
        kubectl_edit("team-a", max={"cpu": "6"})
        stack.settle()
        page = visit(admin)
        page.goto(f"{PAGES}/changes/")
        assert_accessible(page)

        page.get_by_role("row").filter(has_text="update team-a").filter(has_text="kubectl").get_by_role("link").click()
        page.get_by_role("link", name="Revert").click()
        expect(page.locator(".diff ins")).to_have_text("20")
        assert_accessible(page)
        page.get_by_role("button", name="Revert").click()

        expect(page.get_by_text("Reverted by")).to_be_visible()
        assert spec("team-a")["max"] == {"cpu": "20"}


@pytest.mark.parametrize(("sequel", "mins"), [("resume", ["1", "14"]), ("revert", ["5", "5"])])
def test_a_partial_change_says_what_stands_and_can_be_settled(
    family, kube, api, spec, kubectl_edit, stack, sequel, mins
):
    kubectl_edit("dept", min={"cpu": "15"})
    stack.settle()
    operations = [
        {"kind": "quota", "action": "update", "name": name, "fields": {"min": {"cpu": cpu}}}
        for name, cpu in (("team-b", 14), ("team-a", 1))
    ]
    admit_only(kube, "object.metadata.name != 'team-b'", "team-b is locked")
    answer = api.post(f"{API}/changes/", {"operations": operations})
    change = api.get(answer["Location"]).json()

    assert (answer.status_code, change["state"]) == (409, "partial")
    assert "team-b is locked" in change["problems"][0]["message"]
    assert [(step["operation"]["name"], step["state"]) for step in change["steps"]] == [
        ("team-a", "done"),
        ("team-b", "refused"),
    ]
    assert "partial_changes" in {finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]}

    kube.delete("ValidatingAdmissionPolicyBinding")
    assert api.post(f"{answer['Location']}{sequel}/").status_code == 201
    assert [spec(name)["min"]["cpu"] for name in ("team-a", "team-b")] == mins
    assert "partial_changes" not in {finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]}
