"""The findings about GPUs, and what the GPUs field of the forms and of REST would write."""

import json
import re
from html import unescape

import pytest

from koordui.cluster.workqueue import EVERYTHING, enqueue
from koordui.core.configmaps import SCHEDULER_CONFIG
from koordui.core.resources import GPU
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from noderesources.engine.names import GPU_CORE, GPU_MEMORY_RATIO, PLUGIN_GPU
from noderesources.engine.records import GPU_MODEL
from quotas.changes.operations import spec_of
from quotas.engine.fields import spec_to_fields
from quotas.engine.records import BUDGETS
from tests import people
from tests.builders import node, pod, quota
from tests.people import API, PAGES
from tests.quotas.changes.helpers import change, codes, create, update
from tests.quotas.gpus import every_name, gpu_findings, gpu_node, share
from tests.quotas.scene import KOORD

WHOLE = {PLUGIN_GPU: 4}


def build(mirror, *manifests):
    for item in manifests:
        mirror.create(item)
    mirror.settle()


@pytest.fixture
def family(mirror):
    build(
        mirror,
        gpu_node(),
        quota("dept", is_parent=True, min=WHOLE, max={PLUGIN_GPU: 8}),
        quota("ads", parent="dept", min={PLUGIN_GPU: 1}, max=WHOLE),
        quota("solo", max={PLUGIN_GPU: 0}),
        pod("a", quota="ads", requests=share(50), node="n1", spec=KOORD),
        pod("b", quota="solo", requests=share(200), node="n1", spec=KOORD),
    )


def turn_on_key_gate(mirror, cluster):
    cluster.update(overrides={"ElasticQuotaEnableUpdateResourceKey": True})
    enqueue(cluster, EVERYTHING)
    mirror.settle()


@pytest.mark.usefixtures("family")
class TestFindings:
    def test_they_name_quotas_and_cards_and_lead_to_the_editor(self, api, admin):
        (finding,) = gpu_findings(api).values()
        assert (finding["code"], finding["count"]) == ("uncapped_gpu", 2)
        assert "ads (0.5 cards), solo (2 cards)" in finding["detail"]
        assert finding["remedy_url"].endswith("/quotas/solo/edit/?all_gpu_names=on#gpus")
        assert "finding-uncapped_gpu" in people.session(admin).get(f"{PAGES}/").text
        page = people.session(admin).get(f"{PAGES}/quotas/dept/").text
        assert f"Pods of ads request {GPU_MEMORY_RATIO}" in page
        assert "Pods of solo" not in page

    def test_a_subtree_user_sees_only_their_own(self, mirror):
        build(mirror, pod("stray", requests=WHOLE, node="n1"))
        (finding,) = gpu_findings(people.rest(people.user("lead", "editor", quota="ads"))).values()
        assert finding["count"] == 1
        assert not re.search("solo|dept", json.dumps(finding))

    def test_with_the_feature_gate_the_link_leads_to_the_parent_first(self, mirror, cluster, admin):
        assert "Limit the GPUs" not in people.session(admin).get(f"{PAGES}/quotas/ads/").text
        turn_on_key_gate(mirror, cluster)
        assert "Limit the GPUs of dept" in people.session(admin).get(f"{PAGES}/quotas/ads/").text
        lead = people.session(people.user("lead", "editor", quota="ads"))
        assert "Limit the GPUs" not in lead.get(f"{PAGES}/quotas/ads/").text


def test_findings_follow_the_nodes(mirror, api):
    waiting = pod("p", quota="team", requests=share(50), spec=KOORD)
    build(mirror, node("plain", allocatable=8), quota("team", max=8), waiting)
    assert list(gpu_findings(api)) == ["gpu_not_offered"]
    build(mirror, gpu_node())
    assert list(gpu_findings(api)) == ["uncapped_gpu"]


def test_findings_follow_the_schedulers_profiles(mirror, api):
    placed = pod("p", quota="team", requests=WHOLE, node="n1", spec={"schedulerName": "batch"})
    build(mirror, gpu_node(), quota("team", max=WHOLE), placed)
    assert list(gpu_findings(api)) == ["gpu_other_scheduler"]
    data = {SCHEDULER_CONFIG: "profiles: [{schedulerName: batch}]"}
    build(mirror, manifest("ConfigMap", SCHEDULER_CONFIG, KOORDINATOR_NAMESPACE, data=data))
    assert gpu_findings(api) == {}


def test_each_kind_of_hole_is_a_finding(mirror, api):
    placed = pod("p", quota="team", requests=WHOLE, node="n1", spec={"schedulerName": "volcano"})
    stray = pod("stray", requests=WHOLE, node="n1")
    build(mirror, gpu_node(), quota("team", max=WHOLE | {GPU: 400}), placed, stray)
    assert {code: finding["title"] for code, finding in gpu_findings(api).items()} == {
        "gpu_cap_renamed": "1 quota has a GPU max that has no effect",
        "gpu_outside_quota": "1 namespace holds GPUs outside any quota",
        "gpu_other_scheduler": "1 quota has GPU pods that skipped the quota check",
    }


def written(response):
    """The fields that a dry run would write, by quota."""
    assert response.status_code == 200, response.json()
    return {op["name"]: op["after"] for op in response.json()["operations"]}


@pytest.mark.usefixtures("family")
class TestRest:
    def dry_run(self, api, *edits):
        return change(api, *edits, query="dry_run=true")

    def test_the_shorthand_writes_every_name(self, api):
        response = api.patch(f"{API}/quotas/solo/?dry_run=true", {"gpu_cards": {"min": 1, "max": 3}})
        assert (written(response)["solo"]["min"], written(response)["solo"]["max"]) == (every_name(1), every_name(3))
        assert response.json()["warnings"] == []

    def test_a_request_without_it_writes_only_what_it_names(self, api):
        assert written(self.dry_run(api, update("solo", max=WHOLE)))["solo"]["max"] == {PLUGIN_GPU: "4"}

    def test_a_new_child_gets_the_keys_of_its_new_parent(self, api):
        child, parent = (
            create("kid", parent="new", gpu_cards={"max": 2}),
            create("new", is_parent=True, gpu_cards={"max": 4}),
        )
        assert written(self.dry_run(api, child, parent))["kid"]["max"] == every_name(2)

    def test_what_cannot_be_written_is_explained(self, mirror, api):
        build(mirror, quota("office", is_parent=True, max=8), quota("mail", parent="office", max=8))
        refused = self.dry_run(api, update("mail", gpu_cards={"max": 1}))
        assert codes(refused) == [("no_gpu_keys", "gpu_cards.max")]
        assert "ElasticQuotaEnableUpdateResourceKey" in refused.json()["errors"][0]["message"]
        both = update("solo", max=WHOLE, gpu_cards={"max": 1})
        assert codes(self.dry_run(api, both)) == [("contradiction", "gpu_cards.max")]
        too_much = update("ads", gpu_cards={"min": 5, "max": 5})
        assert codes(self.dry_run(api, too_much)) == [("min_above_parent", f"min.{PLUGIN_GPU}")]


class Editor:
    """Posts a page's form for a preview, as the browser does."""

    def __init__(self, user, path):
        self.client, self.url = people.session(user), f"{PAGES}/quotas/{path}"
        self.page = self.client.get(self.url)

    def preview(self, typed):
        form = self.page.context["form"]
        data = dict(form.data.lists()) | {"base": getattr(form, "base_json", "")} | typed
        self.response = self.client.post(self.url, data, format="multipart", headers={"HX-Request": "true"})
        preview = self.response.context["change_preview"]
        return {op.name: spec_to_fields(op.name, spec_of(op.after)) for op in preview.operations}

    def notes(self, field):
        notes = (getattr(self, "response", None) or self.page).context["field_notes"]
        return " ".join(note["message"] for note in notes if note["field"] == field)

    def value(self, name):
        return unescape(re.search(f'name="{name}" value="([^"]*)"', self.page.text)[1])


@pytest.mark.usefixtures("family")
class TestForms:
    def test_a_partial_quota_is_left_alone_until_the_fix_is_taken(self, admin):
        editor = Editor(admin, "solo/edit/")
        assert editor.value("gpu_cards.max") == "0"
        assert f"does not limit pods that ask for {GPU_MEMORY_RATIO}" in editor.notes("gpu_cards.max")
        assert editor.preview({"gpu_cards.max": "0", "namespaces": "x"})["solo"]["max"] == {PLUGIN_GPU: "0"}
        assert editor.preview({"all_gpu_names": "on"})["solo"]["max"] == every_name(0)
        assert not editor.notes("gpu_cards.max")
        assert editor.preview({"gpu_cards.max": "2"})["solo"]["max"] == every_name(2)

    def test_names_that_disagree_open_without_loss(self, mirror, admin):
        uneven = {PLUGIN_GPU: "8", GPU_CORE: "250"}
        build(mirror, quota("odd", max=uneven))
        editor = Editor(admin, "odd/edit/?all_gpu_names=on")
        assert editor.value("gpu_cards.max") == ""
        assert "<details open>" in editor.page.text
        assert editor.preview({"gpu_cards.max": "", "namespaces": "x"})["odd"]["max"] == uneven

    def test_a_child_is_told_what_stays_open_and_errors_show_at_the_field(self, admin):
        editor = Editor(admin, "ads/edit/")
        assert "ElasticQuotaEnableUpdateResourceKey" in editor.notes("gpu_cards.max")
        assert 'name="all_gpu_names"' not in editor.page.text
        editor.preview({"gpu_cards.min": "5", "gpu_cards.max": "6"})
        assert "can be at most 4, not 5" in editor.notes("gpu_cards.min")

    def test_a_leaf_that_moves_gets_the_names_of_its_new_parent(self, mirror, admin):
        build(mirror, quota("new", is_parent=True, min=every_name(4), max=every_name(8)))
        moved = Editor(admin, "ads/edit/").preview({"parent": "new"})["ads"]
        assert (moved["min"], moved["max"]) == (every_name(1), every_name(4))

    def test_a_new_child_opens_with_its_parents_cards(self, admin):
        editor = Editor(admin, "-/new/?parent=dept")
        assert editor.value("gpu_cards.max") == "8"
        assert editor.preview({"name": "kid", "gpu_cards.max": "3"})["kid"]["max"] == {PLUGIN_GPU: "3"}

    def test_rebalance_moves_cards_and_completes_a_family(self, mirror, cluster, admin):
        editor = Editor(admin, "dept/rebalance/")
        assert f"ads max.{PLUGIN_GPU}" not in editor.page.text
        assert "does not limit pods that ask for" in editor.notes("gpu_cards.max")
        assert editor.preview({"ads gpu_cards.min": "3"})["ads"]["min"] == {PLUGIN_GPU: "3"}
        turn_on_key_gate(mirror, cluster)
        after = Editor(admin, "dept/rebalance/").preview({"all_gpu_names": "on"})
        assert (after["dept"]["max"], after["ads"]["max"]) == (every_name(8), every_name(4))
        assert (after["dept"]["min"], after["ads"]["min"]) == (every_name(4), every_name(1))


def test_findings_follow_the_pods_and_the_max(mirror, api):
    build(mirror, gpu_node(), quota("team", max=WHOLE))
    build(mirror, pod("p", quota="team", requests=share(50), node="n1", spec=KOORD))
    assert list(gpu_findings(api)) == ["uncapped_gpu"]
    mirror.delete("ElasticQuota", "team", "default")
    build(mirror, quota("team", max=every_name(4)))
    assert gpu_findings(api) == {}


@pytest.mark.parametrize(
    ("maximum", "message", "raised"),
    [
        (every_name(1), "Raise the GPU max of team to 3 cards, under each of its names.", every_name(3)),
        (every_name(0), "Raise the GPU max of team to 3 cards, under each of its names.", every_name(3)),
        # Keys that differ were set so on purpose.
        ({PLUGIN_GPU: 1, GPU_CORE: 50}, f"Raise the {PLUGIN_GPU} max of team to 3.", {PLUGIN_GPU: "3"}),
    ],
)
def test_advice_keeps_a_max_one_number_of_cards(mirror, api, admin, maximum, message, raised):
    build(mirror, gpu_node(), quota("team", max=maximum), pod("p", quota="team", requests={PLUGIN_GPU: 3}, spec=KOORD))
    [workload] = api.get(f"{API}/pending/").json()["results"]
    advice = api.get(f"{API}/pending/{workload['id']}/").json()["advice"][0]
    assert advice["message"] == message
    assert {one["field"].removeprefix("max."): one["after"] for one in advice["suggestion"]} == raised
    page = people.session(admin).get(f"{PAGES}/pending/{workload['id']}/").text
    link = unescape(re.search('href="([^"]*suggest=[^"]*)"', page)[1])
    assert Editor(admin, link.partition("/quotas/")[2]).preview({})["team"]["max"].items() >= raised.items()


def test_differences_say_how_many_cards_a_percentage_is(mirror, admin):
    build(mirror, gpu_node(), quota("team", max=every_name(1)))
    editor = Editor(admin, "team/edit/")
    editor.preview({"gpu_cards.max": "2.5"})
    text = " ".join(re.sub(r"<[^>]+>", " ", editor.response.text).split())
    assert f"max.{GPU_CORE} 100 (1 card) 250 (2.5 cards)" in text
    assert "80Gi 200Gi" in text


def test_idle_names_neither_open_the_tree_nor_count_as_lent(mirror, admin):
    teams = (quota(name, min=every_name(2), max=every_name(8)) for name in ("busy", "idle"))
    build(mirror, gpu_node(), *teams, pod("p", quota="busy", requests=WHOLE, node="n1", spec=KOORD))
    client = people.session(admin)
    assert client.get(f"{PAGES}/quotas/").context["resource"] == PLUGIN_GPU
    assert ">Lends GPUs<" in client.get(f"{PAGES}/quotas/idle/").text
    assert not re.search('class="badge[^>]*>Lends', client.get(f"{PAGES}/quotas/busy/").text)


@pytest.mark.parametrize(
    ("budgeted", "cards", "expected"),
    [("other", 8, None), ("dept", 8, None), ("dept", 1, False), ("team", 8, True)],
)
def test_a_subtree_user_cannot_tell_that_a_hidden_quota_has_a_budget(mirror, budgeted, cards, expected):
    def team(name, **fields):
        return quota(
            name, max=WHOLE, annotations={BUDGETS: json.dumps({"A100": cards})} if name == budgeted else {}, **fields
        )

    waiting = pod("p", quota="team", requests=WHOLE, spec=KOORD | {"nodeSelector": {GPU_MODEL: "A100"}})
    build(mirror, gpu_node(), team("other"), team("dept", is_parent=True), team("team", parent="dept"), waiting)
    client = people.rest(people.user("lead", "viewer", quota="team"))
    [workload], [listed] = (client.get(f"{API}/{path}/").json()["results"] for path in ("pending", "pods"))
    answers = workload, listed, client.get(f"{API}/pending/{workload['id']}/").json()
    assert [answer.get("within_budget") for answer in answers] == [expected] * 3
