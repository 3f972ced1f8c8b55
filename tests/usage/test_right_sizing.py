"""The ranking and the proposals, over REST and in the browser."""

import pytest
from playwright.sync_api import expect

from koordui.core.quantity import UNIT
from koordui.usage import tasks
from koordui.usage.demand import history, readings
from koordui.usage.demand.records import Day, pack, unpack
from koordui.usage.models import DemandDay
from koordui.usage.running_totals import DAY, HOUR, current_minute
from quotas.engine.demand import Demand
from quotas.engine.gpu_limits import GpuRequests
from quotas.engine.records import PARENT, ROOT
from quotas.engine.status import compute
from quotas.snapshot import Snapshot
from tests import people
from tests.browsing import assert_accessible
from tests.builders import node, quota
from tests.changes.timing import later, repeat, window
from tests.people import API, PAGES
from tests.quotas.changes.helpers import update
from tests.quotas.scene import GPU

RATIO = "koordinator.sh/gpu-memory-ratio"
PROPOSAL = f"{API}/quotas/research/right-sizing/"


def limits(amount):
    return {"cpu": amount, GPU: amount, RATIO: amount * 100}


def asked(hour):
    """``vision`` needs 24 from 08:00 to 20:00. ``speech`` needs 2, and 14 once a day. ``finance`` takes the rest."""
    return {"vision": 24 if 8 <= hour % 24 < 20 else 4, "speech": 14 if hour % 24 == 12 else 2, "finance": 77}


def record(cluster, hours, asked=asked):
    today, keys, now = Snapshot(cluster).state, readings.identity_keys(cluster), current_minute() // HOUR

    def reading(hour):
        demand = []
        for name, amount in asked(hour).items():
            gpus = GpuRequests((GPU,), (GPU,), "koord-scheduler", waiting=amount * UNIT)
            demand.append(Demand("work", name, 1, 1, dict.fromkeys(("cpu", GPU), amount * UNIT), gpu_requests=[gpus]))
        return readings.readings_of(compute(today.tree.quotas.values(), demand, today.total, today.config), keys)

    history.backfill(cluster, ((hour, reading(hour)) for hour in range(now - hours, now)))


@pytest.fixture
def tree(mirror):
    for manifest in (
        node("n1", allocatable=limits(40)),
        quota("research", is_parent=True, min=limits(30), max=limits(100)),
        quota("vision", parent="research", min=limits(10), max=limits(40)),
        quota("speech", parent="research", min=limits(20), max=limits(40), lends=False),
        quota("finance", min=limits(10), max=limits(100)),
    ):
        mirror.create(manifest)
    mirror.settle()


def get(client, path):
    response = client.get(path)
    assert response.status_code == 200, response.text
    return response.json()


def siblings(proposal):
    return {row["demand"]["quota"]: row for row in proposal["siblings"]}


def test_the_ranking_starts_with_the_largest_idle_min(tree, cluster, api):
    record(cluster, 168)

    found = get(api, f"{API}/right-sizing/?resource=gpu")

    assert (found["unit"], found["resources"]) == ("cards", ["cpu", "gpu"])
    assert [row["quota"] for row in found["results"]] == ["speech", "research", "vision", "finance"]
    assert found["results"][0] == {
        **{"quota": "speech", "parent": "research", "is_parent": False, "lends": False, "min": 20},
        **{"recorded_hours": 168, "typical": 2, "busy": 2, "peak": 14, "idle": 17.5, "unlent": 17.5},
        **{"held_back_hours": 0, "cannot_start": 0, "cannot_start_hours": 0},
    }
    assert get(api, f"{API}/right-sizing/?search=vis")["results"][0]["held_back_hours"] == 84
    assert "28 or 7 days" in api.get(f"{API}/right-sizing/?days=3").json()["detail"]
    assert "limit only cpu, gpu" in api.get(f"{API}/right-sizing/?resource=tpu").json()["detail"]


def test_a_proposal_shows_who_gets_worse(tree, cluster, api):
    record(cluster, 168)

    found = get(api, f"{PROPOSAL}?keep=busy")

    rows = siblings(found)
    assert (found["outcome"], found["replayed_hours"]) == ("proposed", 168)
    assert [rows[name]["proposed_min"] for name in ("speech", "vision")] == [6, 24]
    assert [(rows[name]["before"]["hours"], rows[name]["after"]["hours"]) for name in rows] == [(0, 7), (84, 0)]
    assert (found["before"], found["after"]) == ({"hours": 84, "amount": 84 * 14}, {"hours": 7, "amount": 7 * 8})


def test_a_giver_keeps_what_its_daily_job_needs_unless_asked(tree, cluster, api):
    record(cluster, 168)

    rows = siblings(get(api, PROPOSAL))

    assert [(row["proposed_min"], row["below_peak"]) for row in rows.values()] == [(14, False), (16, False)]
    assert rows["speech"]["after"]["hours"] == 0
    assert "peak or its busy" in api.get(f"{PROPOSAL}?keep=all").json()["detail"]


def test_a_burst_that_no_hourly_sample_saw_is_kept_or_warned_of(tree, cluster, api, admin):
    record(cluster, 168, lambda hour: asked(hour) | {"speech": 2})
    for row in DemandDay.objects.filter(resource="cpu", day=current_minute() // DAY - 2):
        if speech := (day := unpack(row.data, Day)).get("/research/speech/"):
            speech.totals.peak = 20_000
            DemandDay.objects.filter(pk=row.pk).update(data=pack(day))

    speech = siblings(get(api, f"{PROPOSAL}?keep=busy"))["speech"]
    page = people.session(admin).get(f"{PAGES}/planning/right-sizing/research/?keep=busy").text

    assert get(api, PROPOSAL)["outcome"] == "needed_at_peaks"
    assert (speech["proposed_min"], speech["after"]["hours"], speech["below_peak"]) == (6, 0, True)
    assert "min that speech needed at its peak" in page
    assert "None is short for longer" not in page


def test_a_quota_that_does_not_lend_receives_nothing_for_its_nights(tree, cluster, api):
    record(cluster, 168, lambda hour: {"vision": 1, "speech": 29 if hour % 24 < 6 else 0, "finance": 77})

    found = get(api, PROPOSAL)

    assert found["outcome"] == "nothing_wanted"
    assert "only up to its typical demand" in siblings(found)["speech"]["note"]


def test_a_parent_keeps_the_room_that_a_childs_schedule_needs(tree, mirror, cluster, api):
    mirror.patch("ElasticQuota", "speech", {"spec": {"min": {"cpu": "5"}}}, "default")
    mirror.settle()
    record(cluster, 168, lambda hour: {"finance": 30})
    top = f"{API}/quotas/{ROOT}/right-sizing/"
    assert siblings(get(api, top))["research"]["proposed_min"] == 15

    assert repeat(api, update("vision", min={"cpu": 25}), weekly=window(3, 5)).status_code == 201

    research = siblings(get(api, top))["research"]
    assert (research["proposed_min"], "one of its children" in research["note"]) == (30, True)


@pytest.mark.parametrize("hours", [0, 149])
def test_too_little_history_proposes_nothing(tree, cluster, api, admin, hours):
    record(cluster, hours)

    found = get(api, PROPOSAL)

    assert (found["outcome"], found["operations"], found["before"]) == ("too_little_history", [], None)
    assert f"recorded {hours} hours" in found["message"]
    assert siblings(found)["speech"]["demand"]["peak"] == (14 if hours else None)
    page = people.session(admin).get(f"{PAGES}/planning/right-sizing/research/rebalance/", follow=True)
    assert "There is too little history" in page.text


def test_a_quota_that_moves_in_brings_no_history_and_keeps_its_min(tree, mirror, cluster, api):
    record(cluster, 168)
    mirror.patch("ElasticQuota", "finance", {"metadata": {"labels": {PARENT: "research"}}}, "default")
    mirror.settle()
    history.store(cluster, current_minute(), readings.current(cluster))
    lead = people.rest(people.user("lead", "viewer", quota="research"))

    (row,) = get(lead, f"{API}/right-sizing/?search=finance")["results"]
    finance = siblings(get(lead, PROPOSAL))["finance"]

    assert (row["recorded_hours"], row["peak"], finance["demand"]["peak"]) == (0, None, None)
    assert (finance["proposed_min"], finance["note"]) == (10, "It has too little history, so its min stays.")


def test_a_subtree_user_learns_nothing_of_other_quotas_demand(tree, cluster):
    lead = people.rest(people.user("lead", "viewer", quota="research"))
    answers = []
    for hidden in (77, 55):
        record(cluster, 168, lambda hour, hidden=hidden: asked(hour) | {"finance": hidden})
        answers.append((get(lead, f"{API}/right-sizing/"), get(lead, PROPOSAL)))

    assert answers[0] == answers[1]
    parents = {row["quota"]: row["parent"] for row in answers[0][0]["results"]}
    assert parents == {"research": "", "vision": "research", "speech": "research"}
    assert [lead.get(f"{API}/quotas/{name}/right-sizing/").status_code for name in (ROOT, "finance")] == [404, 404]


def test_the_top_level_has_proposals_and_a_parent_keeps_its_childrens_mins(tree, cluster, api):
    record(cluster, 168, lambda hour: {"finance": 30})

    found = get(api, f"{API}/quotas/{ROOT}/right-sizing/")

    assert found["outcome"] == "nothing_idle"
    assert "children's mins" in siblings(found)["research"]["note"]
    assert siblings(found)["finance"]["before"] == {"hours": 168, "amount": 168 * 10}


def test_a_min_that_a_schedule_changes_stays(tree, cluster, api):
    record(cluster, 168)
    assert repeat(api, update("speech", min={"cpu": 5}), weekly=window(3, 5)).status_code == 201

    found = get(api, PROPOSAL)

    assert (found["outcome"], get(api, f"{PROPOSAL}?resource=gpu")["outcome"]) == ("nothing_idle", "proposed")
    assert "A schedule" in siblings(found)["speech"]["note"]


def test_the_operations_are_one_change_and_are_refused_once_out_of_date(stack, tree, cluster, api):
    stack.stop("beat")
    record(cluster, 168)
    operations = get(api, f"{PROPOSAL}?resource=gpu&keep=busy")["operations"]

    assert api.post(f"{API}/changes/", {"operations": operations}).json()["state"] == "applied"

    assert get(api, f"{API}/quotas/vision/")["min"] == {"cpu": "10", GPU: "24", RATIO: "2400"}
    assert api.post(f"{API}/changes/", {"operations": operations}).status_code == 409
    api.patch(f"{API}/quotas/speech/?expires_at={later(1)}", {"min": {"cpu": 19}})
    assert "running loan" in siblings(get(api, PROPOSAL))["speech"]["note"]
    tasks.sample()
    assert get(api, f"{API}/right-sizing/?resource=gpu&search=speech")["results"][0]["min"] == 6


def test_a_proposal_is_saved_from_the_rebalance_editor(stack, tree, cluster, admin, api, visit):
    stack.stop("beat")
    record(cluster, 168)
    page = visit(admin)
    page.goto(f"{PAGES}/planning/right-sizing/")
    page.get_by_role("link", name="All GPUs").click()
    expect(page.locator("#sizing-totals")).to_contain_text("17.5 cards")
    assert_accessible(page)
    page.locator("#demand-speech").get_by_role("link", name="Within research").click()
    page.get_by_role("link", name="Keep only busy demand").click()
    expect(page.locator("#back-test")).to_contain_text("84 → 7")
    expect(page.locator("#sibling-speech")).to_contain_text("Worse")
    assert_accessible(page)
    page.get_by_role("link", name="Open in the Rebalance editor").click()
    expect(page.get_by_label("vision GPUs min")).to_have_value("24")

    page.get_by_role("button", name="Save").click()

    expect(page.get_by_text("Saved and applied")).to_be_visible()
    assert get(api, f"{API}/quotas/speech/")["min"] == {"cpu": "20", GPU: "6", RATIO: "600"}
