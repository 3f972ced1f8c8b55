import json
import re

import pytest
import yaml
from playwright.sync_api import expect

from koordui.changes.models import Change
from tests import people
from tests.browsing import assert_accessible
from tests.people import PAGES
from tests.stack import eventually

POLICIES = f"{PAGES}/policies/"
COLOCATION = f"{POLICIES}colocation/"
ON = {"colocation-config": '{"enable": true}'}


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def save(page):
    press(page, "Save")
    expect(page.get_by_text("Saved and applied")).to_be_visible()


def test_a_rule_is_built_previewed_and_saved(visit, admin, config, nodes):
    config.create({"colocation-config": '{"enable": true, "extensions": {"kept": 1.0}}'})
    page = visit(admin)
    page.goto(POLICIES)
    expect(page.locator("#policy-colocation")).to_contain_text("0 of 3 nodes match")
    assert_accessible(page)
    page.get_by_role("link", name="Edit Colocation").click()

    press(page, "Add a rule")
    rule = page.get_by_role("region", name="Rule 1")
    expect(rule.get_by_label("Name")).to_be_focused()
    page.keyboard.type("big")
    expect(page.locator("#label-keys [value=pool]")).to_be_attached()
    rule.get_by_label("Label", exact=True).fill("pool")
    expect(rule.locator("datalist [value=small]")).to_be_attached()
    rule.get_by_label("Value").fill("big")
    expect(rule).to_contain_text("Matches 2 of 3 nodes")
    rule.get_by_text("Override a setting").click()
    press(rule, "CPU reclaim threshold (%)")
    threshold = rule.get_by_label("CPU reclaim threshold (%)")
    threshold.fill("-1")
    expect(rule).to_contain_text("must be at least 0")
    threshold.fill("40")
    expect(page.locator("#policy-preview")).to_contain_text("pods request 50 cores")
    press(page, "JSON")
    expect(page.get_by_label("Document")).to_contain_text('"cpuReclaimThresholdPercent": 40')
    press(page, "Form")
    threshold.fill("70")
    expect(page.locator("#policy-preview")).to_contain_text("200 cores")
    expect(page.locator("#policy-preview")).to_contain_text("2 of 3 nodes change")
    assert_accessible(page)
    save(page)

    saved = {"name": "big", "nodeSelector": {"matchLabels": {"pool": "big"}}, "cpuReclaimThresholdPercent": 70}
    assert config.colocation == {"enable": True, "extensions": {"kept": 1.0}, "nodeConfigs": [saved]}
    page.get_by_role("link", name="History", exact=True).click()
    expect(page.locator("#history")).to_contain_text("admin")


def test_a_draft_survives_a_link_in_its_preview(visit, admin, config, nodes):
    config.create(ON)
    page = visit(admin)
    page.goto(COLOCATION)
    press(page, "Add a rule")
    rule = page.get_by_role("region", name="Rule 1")
    rule.get_by_label("Name").fill("big")
    rule.get_by_label("Label", exact=True).fill("pool")
    rule.get_by_label("Value").fill("big")
    page.get_by_label("CPU reclaim threshold (%)").fill("70")
    page.locator("#policy-preview").get_by_role("link", name="big-2").click()
    page.wait_for_url("**/nodes/big-2/")

    page.go_back()

    expect(rule).to_contain_text("Matches 2 of 3 nodes")
    expect(page.locator("#policy-preview")).to_contain_text("3 of 3 nodes change")
    press(page, "JSON")
    expect(page.get_by_label("Document")).to_contain_text('"cpuReclaimThresholdPercent": 70')
    save(page)
    assert [rule["name"] for rule in config.colocation["nodeConfigs"]] == ["big"]


def test_switching_colocation_off_needs_confirming(visit, admin, config, nodes):
    config.create(ON)
    page = visit(admin)
    page.goto(COLOCATION)

    page.get_by_label("Colocation", exact=True).select_option("Off")
    expect(page.locator("#review")).to_contain_text("stops GPU")
    press(page, "Save")
    assert config.data == ON
    page.get_by_label("I have read this").check()
    save(page)

    assert config.colocation == {"enable": False}


def test_a_malformed_document_is_repaired(visit, admin, config):
    config.create({"colocation-config": '\n{"enable": true,\r\n}'})
    page = visit(admin)
    page.goto(POLICIES)
    page.get_by_role("link", name="Repair Colocation").click()
    expect(page.locator("#text-notes")).to_contain_text("This is not JSON")
    assert_accessible(page)

    press(page, "Form")
    expect(page.get_by_role("alert").filter(has_text="until you correct its errors")).to_be_visible()
    page.get_by_label("Document").fill('{\n"enable": true}')
    expect(page.locator("#text-notes")).to_be_hidden()
    save(page)

    assert config.data == {"colocation-config": '{\n"enable": true}'}


def test_the_json_view_numbers_the_lines_that_its_errors_cite(visit, admin, config):
    config.create(ON)
    page = visit(admin)
    page.goto(COLOCATION)
    with page.expect_response(lambda response: "text=" in (response.request.post_data or "")):
        press(page, "JSON")
    text, gutter = page.get_by_label("Document"), page.locator(".gutter")
    expect(gutter).to_have_text("1")

    text.fill("{" + "\n" * 80 + "oops}")
    expect(page.locator("#text-notes")).to_contain_text("line 81")
    assert gutter.inner_text().split() == [str(number) for number in range(1, 82)]
    text.press("Control+End")
    expect(text).to_have_accessible_description(re.compile("The cursor is at line 81, column 6"))
    geometry = "box => [box.scrollTop, box.getBoundingClientRect().top, getComputedStyle(box).lineHeight]"
    assert text.evaluate(geometry)[0] > 0
    eventually(lambda: gutter.evaluate(geometry) == text.evaluate(geometry))


def test_a_shadowed_rule_is_fixed_by_following_its_advice(visit, admin, config, nodes):
    big = {"name": "big", "nodeSelector": {"matchLabels": {"pool": "big"}}, "cpuReclaimThresholdPercent": 70}
    config.create({"colocation-config": json.dumps({"enable": True, "nodeConfigs": [{"nodeSelector": {}}, big]})})
    page = visit(admin)
    page.goto(COLOCATION)
    page.get_by_label("Unallocated share").fill("20")
    rule = page.get_by_role("region", name="Rule 2")
    expect(rule).to_contain_text("Move it above rule 1.")

    press(rule, "Move up")

    expect(page.locator("#policy-preview")).to_contain_text("200 cores")
    expect(page.locator("form[data-editor]")).not_to_contain_text("Move it")


def test_the_second_editor_keeps_the_first_ones_edit_of_another_setting(visit, admin, config):
    config.create(ON)
    page = visit(admin)
    page.goto(COLOCATION)
    config.edit({"colocation-config": '{"enable": true, "degradeTimeMinutes": 5}'})
    page.get_by_label("Unallocated share").fill("20")
    expect(page.locator("#conflict")).to_contain_text("degradeTimeMinutes")

    save(page)

    assert config.colocation == {"enable": True, "degradeTimeMinutes": 5, "midUnallocatedPercent": 20}


def test_the_second_editor_of_one_setting_sees_the_first_and_combines(visit, admin, config):
    config.create(ON)
    page = visit(admin)
    page.goto(COLOCATION)
    page.get_by_label("Unallocated share").fill("20")
    expect(page.locator("#review")).to_contain_text("midUnallocatedPercent")
    config.edit({"colocation-config": '{"enable": true, "degradeTimeMinutes": 5, "midUnallocatedPercent": 9}'})

    press(page, "Save")
    expect(page.locator("#conflict")).to_contain_text("degradeTimeMinutes")
    expect(page.locator("#conflict")).to_contain_text("You both changed midUnallocatedPercent")
    expect(page.get_by_label("Unallocated share")).to_have_value("20")
    assert config.colocation["midUnallocatedPercent"] == 9
    press(page, "Combine with mine")
    expect(page.get_by_label("Degrade after")).to_have_value("5")
    save(page)

    assert config.colocation == {"enable": True, "degradeTimeMinutes": 5, "midUnallocatedPercent": 20}


def test_an_unread_key_is_moved(visit, admin, config):
    text = '{"enable": true, "resourceAmplificationRatio": {"cpu": 1.5}}'
    config.create(ON | {"amplification-config": text})
    page = visit(admin)
    page.goto(POLICIES)

    page.get_by_role("link", name="Preview moving it there").click()
    expect(page.get_by_label("Ratio", exact=True)).to_have_value("1.5")
    assert_accessible(page)
    save(page)

    assert config.data == ON | {"resource-amplification-config": text}
    assert Change.objects.filter(source="console").count() == 1


def test_a_refresh_that_finds_the_page_gone_leaves_the_form(visit, admin, config):
    config.create(ON | {"amplification-config": '{"resourceAmplificationRatio": {"cpu": 1.5}}'})
    page = visit(admin)
    page.goto(f"{POLICIES}amplification/?move=amplification-config")
    page.get_by_label("Ratio", exact=True).fill("2")

    with page.expect_response(lambda response: response.status == 404):
        config.edit({"amplification-config": None})
    # The next beat starts only once that response has been dealt with.
    page.wait_for_event("response")

    expect(page.get_by_label("Ratio", exact=True)).to_have_value("2")
    assert all("404" in fault for fault in visit.faults)
    visit.faults.clear()


def test_a_managed_config_map_gets_a_manifest_to_commit(visit, admin, config):
    config.create(ON | {"system-config": "{}"}, labels={"argocd.argoproj.io/instance": "koordinator"})
    page = visit(admin)
    page.goto(COLOCATION)
    expect(page.get_by_text("Argo CD manages this ConfigMap")).to_be_visible()

    page.get_by_label("Unallocated share").fill("20")

    manifest = page.locator("#manifests").text_content()
    data = yaml.safe_load(manifest)["data"]
    assert "colocation-config: |" in manifest
    assert (json.loads(data["colocation-config"])["midUnallocatedPercent"], data["system-config"]) == (20, "{}")


def test_a_viewer_proposes_and_a_subtree_admin_sees_nothing(visit, config):
    config.create(ON)
    page = visit(people.user("viewer", "viewer"))
    page.goto(COLOCATION)
    page.get_by_label("Unallocated share").fill("20")
    expect(page.locator("#review")).to_contain_text("midUnallocatedPercent")

    with page.expect_navigation():
        press(page, "Propose")

    assert (Change.objects.get(source="console").state, config.data) == ("proposed", ON)
    lead = people.session(people.user("dept-lead", "admin", quota="dept"))
    assert {lead.get(url).status_code for url in (POLICIES, COLOCATION, f"{COLOCATION}history/")} == {403}


def test_a_garbled_form_is_refused(admin, config):
    client = people.session(admin)
    form = {"base": '{"colocation": null}', "origin": '"{}"', "source": "0"}
    for wrong in ({"base": "{}"}, {"origin": "{"}, {"source": ["0", "7"]}, {"action": "move 1 2"}, {"action": "x"}):
        assert client.post(COLOCATION, form | wrong).status_code == 400
    assert client.get(f"{POLICIES}other/").status_code == 404


@pytest.mark.parametrize("repair", ["choose On", "rename"])
def test_a_misspelt_field_is_repaired_in_the_form(visit, admin, config, repair):
    config.create({"colocation-config": '{"enabled": true, "extensions": {"kept": 1}}'})
    page = visit(admin)
    page.goto(COLOCATION)
    assert_accessible(page)
    if repair == "rename":
        press(page, "Rename it to enable")
        expect(page.get_by_label("Colocation", exact=True)).to_have_value("true")
    else:
        page.get_by_label("Colocation", exact=True).select_option("On")
    save(page)

    assert config.colocation == {"enable": True, "extensions": {"kept": 1}}
    expect(page.locator("main")).not_to_contain_text("Did you mean")


def test_an_unknown_field_of_a_rule_is_removed_and_the_rest_is_in_the_json_view(visit, admin, config):
    rule = {"name": "big", "nodeSelector": {"matchLabel": {}}}
    config.create({"colocation-config": json.dumps({"enable": True, "nodeConfigs": [rule | {"zzz": 1}]})})
    page = visit(admin)
    page.goto(COLOCATION)
    press(page.get_by_role("region", name="Rule 1"), "Remove it")
    expect(page.locator("#effects")).to_contain_text("zzz")
    press(page, "JSON view")
    assert json.loads(page.get_by_label("Document").input_value())["nodeConfigs"] == [rule]


def test_a_deleted_policy_is_saved_as_off(visit, admin, config):
    config.create(ON)
    config.edit({"colocation-config": None})
    page = visit(admin)
    page.goto(COLOCATION)
    expect(page.locator("main")).to_contain_text("save it as off")
    save(page)

    assert config.colocation == {"enable": False}
    expect(page.locator("main")).not_to_contain_text("This policy was deleted")


def test_errors_name_their_fields_and_text_that_is_not_json_has_no_diff(visit, admin, config):
    config.create(ON)
    page = visit(admin)
    page.goto(COLOCATION)
    page.get_by_label("Mid CPU cap").fill("abc")
    page.get_by_label("Unallocated share").fill("150")
    expect(page.locator("#f0-midUnallocatedPercent-notes")).to_contain_text("not 150")
    expect(page.locator("#problems")).to_contain_text("midCPUThresholdPercent: Expected a whole number")
    expect(page.locator("#effects .diff")).to_be_visible()

    press(page, "JSON")
    page.get_by_label("Document").fill('{"enable": tru}')
    expect(page.locator("#problems")).to_contain_text("This is not JSON")
    expect(page.locator("#effects .diff")).to_have_count(0)
