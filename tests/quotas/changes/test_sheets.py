import csv
import io

import pytest
from playwright.sync_api import expect

from koordui.changes.models import Change
from tests import people
from tests.builders import node, quota
from tests.people import API, PAGES
from tests.quotas.changes.helpers import QUOTAS, codes, cpu, names, stored

pytestmark = pytest.mark.usefixtures("org")
UNCHANGED = {"change": None, "operations": [], "warnings": []}


def export(client):
    response = client.get(f"{API}/export/", headers={"Accept": "text/csv"})
    assert response["Content-Type"] == "text/csv; charset=utf-8"
    return {row["name"]: row for row in csv.DictReader(io.StringIO(b"".join(response).decode()))}


def send(client, sheet, query=""):
    if isinstance(sheet, dict):
        text = io.StringIO()
        writer = csv.DictWriter(text, next(iter(sheet.values())))
        writer.writeheader()
        writer.writerows(sheet.values())
        sheet = text.getvalue()
    return client.post(f"{API}/import/?{query}", sheet, content_type="text/csv")


def warnings(response):
    return [warning["code"] for warning in response.json()["warnings"]]


def test_importing_an_export_changes_nothing(stack, kube, api):
    kube.create(quota("007", max={"cpu": "1500m", "memory": "1234567890123"}))
    kube.create(quota("search", max=1, namespace="spare"))
    stack.settle()
    data = b"".join(api.get(f"{API}/export/", headers={"Accept": "text/csv; charset=utf-8"}))
    assert [line.split(b",")[0] for line in data.splitlines()][:5] == [b"name", b"'007", b"holding", b"dept", b"ads"]
    assert send(api, data, "prune=true").json() == UNCHANGED


def test_edits_and_new_rows_are_one_change_that_keeps_what_has_no_column(stack, kube, api):
    kube.patch("ElasticQuota", "ads", {"metadata": {"labels": {"cost": "7"}}}, "default")
    stack.settle()
    sheet = export(api)
    sheet["ads"]["min.cpu (cores)"] = "21.5"
    sheet["copy"] = sheet["search"] | {"name": "copy", "min.cpu (cores)": "2", "namespace": ""}
    assert len(send(api, sheet, "dry_run=true").json()["operations"]) == 2
    assert cpu(kube, "ads") == "20"

    assert len(send(api, sheet).json()["operations"]) == 2
    assert (cpu(kube, "ads"), cpu(kube, "copy"), cpu(kube, "copy", "max")) == ("21500m", "2", "50")
    assert stored(kube, "ads")["metadata"]["labels"]["cost"] == "7"
    assert send(api, sheet).json()["change"] is None

    sheet["ads"]["min.cpu (cores)"] = "20"
    del sheet["copy"]
    assert send(api, sheet).status_code == 200
    assert (cpu(kube, "ads"), "copy" in names(kube)) == ("20", True)
    sheet = export(api)
    del sheet["copy"]
    assert send(api, sheet, "prune=true").status_code == 200
    assert "copy" not in names(kube)


def test_gpus_are_set_in_cards_under_every_name(stack, kube, api):
    kube.create(node("g1", allocatable={"cpu": 8, "nvidia.com/gpu": 8, "koordinator.sh/gpu": 800}))
    stack.settle()
    assert codes(send(api, "name,parent,gpu min,gpu max\nml,none,5,4")) == [("min_above_max", "C2")]
    assert send(api, "name,max.cpu,gpu min,gpu max,budgets.A100\nml,4,2,4,1").status_code == 200
    assert stored(kube, "ml")["spec"]["max"] == {"cpu": "4", "nvidia.com/gpu": "4", "koordinator.sh/gpu": "400"}
    row = export(api)["ml"]
    assert (row["gpu_cards.min"], row["gpu_cards.max"], row["budgets.A100 (cards)"]) == ("2", "4", "1")


class TestAStaleSheet:
    @pytest.fixture
    def sheet(self, api):
        sheet = export(api)
        assert api.patch(f"{QUOTAS}ads/", {"max": {"cpu": 44}}).status_code == 200
        return sheet

    def test_keeps_later_edits_and_deletions(self, kube, api, sheet):
        assert api.delete(f"{QUOTAS}search/").status_code == 204
        response = send(api, sheet)
        assert (response.json()["change"], warnings(response)) == (None, ["changed_since_export"])
        assert "ads, search" in response.json()["warnings"][0]["message"]
        sheet["ads"]["min.cpu (cores)"] = "22"
        assert send(api, sheet).status_code == 200
        assert (cpu(kube, "ads"), cpu(kube, "ads", "max"), "search" in names(kube)) == ("22", "44", False)
        sheet["search"]["min.cpu (cores)"] = "1"
        assert [code for code, _ in codes(send(api, sheet))] == ["conflict"]

    def test_overwrites_the_same_field_only_when_confirmed(self, kube, api, sheet):
        sheet["ads"]["max.cpu (cores)"] = "55"
        assert codes(send(api, sheet)) == [("overwrites", "")]
        assert send(api, sheet, "confirm=true").status_code == 200
        assert cpu(kube, "ads", "max") == "55"

    def test_needs_confirmation_if_the_history_lacks_its_revision(self, api, sheet):
        sheet["ads"]["revision"] = sheet["ads"]["revision"].replace("/", "/0", 1)
        assert codes(send(api, sheet)) == [("overwrites", "")]

    def test_prunes_nothing_that_was_created_or_edited_since(self, stack, kube, api, sheet):
        assert send(api, "name,parent,max.cpu\nfresh,none,1").status_code == 200
        kube.create(quota("by-kubectl", max=1))
        stack.settle()
        del sheet["ads"], sheet["search"]
        response = send(api, sheet, "prune=true")
        assert warnings(response) == ["not_pruned"]
        assert "ads, by-kubectl, fresh" in response.json()["warnings"][0]["message"]
        assert {"ads", "by-kubectl", "fresh", "search"} & set(names(kube)) == {"ads", "by-kubectl", "fresh"}

    def test_is_restored_without_its_revision(self, kube, api, sheet):
        sheet["ads"]["revision"] = ""
        assert send(api, sheet).status_code == 200
        assert cpu(kube, "ads", "max") == "50"


def test_a_row_that_names_no_quota_clearly_is_refused(api):
    assert codes(send(api, "name,min.cpu\nserach,4\n")) == [("not_found", "A2")]
    assert codes(send(api, "name,min.cpu\nads,4\nAds,5\n")) == [("duplicate_row", "A3")]
    assert codes(send(api, "name,namespace\nads,spare\n")) == [("duplicate_name", "B2")]
    sheet = export(api)
    sheet["search"]["name"] = "find"
    assert codes(send(api, sheet, "prune=true")) == [("immutable", "A5")]
    assert not Change.objects.filter(source=Change.Source.API).exists()


def test_an_editor_of_a_subtree_sees_and_changes_only_that(kube, api):
    lead = people.rest(people.user("lead", "editor", quota="dept"))
    sheet = export(lead)
    assert (list(sheet), sheet["dept"]["parent"]) == (["dept", "ads", "search"], "")
    assert send(lead, sheet, "prune=true").json() == UNCHANGED
    for revision in ("", export(api)["secret"]["revision"]):
        hidden, missing = (send(lead, f"name,min.cpu,revision\n{name},37,{revision}") for name in ("secret", "absent"))
        assert str(hidden.json()).replace("secret", "absent") == str(missing.json())
    assert send(lead, "name,parent,max.cpu\nsecret,holding,5", "confirm=true").status_code in (403, 409)
    assert send(lead, "name,min.cpu\nads,21").status_code == 200
    assert (cpu(kube, "ads"), cpu(kube, "secret", "max")) == ("21", "100")
    assert api.delete(f"{QUOTAS}search/").status_code == 204
    assert send(lead, sheet).json()["change"] is None


def test_the_page_takes_a_downloaded_sheet_and_pasted_cells(kube, visit, admin):
    page = visit(admin)
    page.goto(f"{PAGES}/quotas/-/import/")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    edited = download.value.path().read_bytes().replace(b"ads,dept,20", b"ads,dept,23")
    page.set_input_files("#file", {"name": "plan.xlsx", "mimeType": "application/zip", "buffer": b"PK\x03\x04"})
    expect(page.locator("main")).to_contain_text("Save the sheet as CSV")
    page.set_input_files("#file", {"name": "plan.csv", "mimeType": "text/csv", "buffer": edited})
    expect(page.locator("#review")).to_contain_text("min.cpu")
    page.get_by_role("button", name="Import").click()
    expect(page.locator("body")).to_contain_text("Saved and applied")

    page.goto(f"{PAGES}/quotas/-/import/")
    page.fill("#text", "Quota\tCPU min\nsearch\t1,500\n")
    expect(page.locator("main")).to_contain_text("Cell B2")
    page.fill("#text", "Quota\tCPU min\nsearch\t12,5\nTotal\t12,5\n")
    expect(page.locator("main")).to_contain_text("skipped: row 3")
    page.get_by_role("button", name="Import").click()
    expect(page.locator("body")).to_contain_text("Saved and applied")
    assert (cpu(kube, "ads"), cpu(kube, "search")) == ("23", "12500m")
