"""The rules of scheduled changes and weekly schedules. No worker runs, so a start ends as a queued change."""

from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from koordui.accounts.models import Grant
from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Schedule
from koordui.changes.schedules import starts
from koordui.cluster.models import Cluster
from tests import builders, people
from tests.changes.timing import later, repeat, window
from tests.people import API, PAGES
from tests.quotas.changes.helpers import change, codes, create, update

TEAM = f"{API}/quotas/team-a/"
MORE = update("team-a", max={"cpu": 36})


@pytest.fixture(autouse=True)
def quotas(mirror):
    mirror.create(builders.node("n1", allocatable=100))
    mirror.create(builders.quota("dept", min=20, max=50, is_parent=True))
    for name in ("team-a", "team-b"):
        mirror.create(builders.quota(name, min=5, max=20, parent="dept"))
    mirror.create(builders.quota("other", min=5, max=20))
    mirror.settle()


@pytest.fixture
def run(cluster):
    """Does what the sweep does, and returns the latest change."""

    def run():
        Change.objects.filter(state="scheduled").update(starts_at=timezone.now())
        starts.record_missed(Cluster.objects.get(pk=cluster.pk))
        starts.start_due(Cluster.objects.get(pk=cluster.pk))
        return Change.objects.exclude(source="outside").order_by("pk").last()

    return run


@pytest.fixture
def edit(mirror):
    def edit(name, **spec):
        mirror.patch("ElasticQuota", name, {"spec": spec}, "default")
        mirror.settle()

    return edit


def findings(api):
    return {finding["code"] for finding in api.get(f"{API}/findings/").json()["results"]}


def problem_codes(row):
    return [problem.code for problem in row.problems]


def collisions(response):
    return [warning["message"] for warning in response.json()["warnings"] if warning["code"] == "collision"]


def test_a_scheduled_change_waits_without_expiring_and_can_be_cancelled(api, run):
    answer = api.patch(f"{TEAM}?starts_at={later(1)}", {"max": {"cpu": 30}})
    assert (answer.status_code, answer.json()["state"]) == (202, "scheduled")
    assert not Change.objects.in_progress().exists()
    assert api.post(f"{answer['Location']}cancel/").json()["state"] == "cancelled"
    assert run().state == "cancelled"

    api.patch(f"{TEAM}?starts_at={later(1)}", {"max": {"cpu": 30}})
    Change.objects.update(progressed=timezone.now() - timedelta(days=40))
    started = run()
    assert started.state == "queued"
    assert timezone.now() - started.progressed < timedelta(minutes=5)
    outcomes = AuditEntry.objects.filter(change=started.pk).order_by("pk").values_list("outcome", flat=True)
    assert list(outcomes) == ["started", "queued"]


@pytest.mark.parametrize(
    ("query", "cpu", "says"),
    [
        (f"starts_at={later(-1)}", 30, "in the future"),
        (f"starts_at={later(9000)}", 30, "within 366 days"),
        ("starts_at=tonight", 30, "wrong format"),
        (f"starts_at={later(3)}&expires_at={later(2)}", 30, "must start before"),
        (f"starts_at={later(3)}", 20, "no change to schedule"),
    ],
)
def test_a_bad_start_is_refused(api, query, cpu, says):
    answer = api.patch(f"{TEAM}?{query}", {"max": {"cpu": cpu}})
    assert (answer.status_code, answer.json()["errors"][0]["field"]) == (400, "starts_at")
    assert says in answer.json()["detail"]


def test_an_approved_change_still_waits_for_its_start(api, run):
    viewer = people.rest(people.user("lead", "viewer", quota="team-a"))
    url = viewer.patch(f"{TEAM}?starts_at={later(1)}&propose=true", {"max": {"cpu": 30}})["Location"]
    assert run().state == "proposed"
    assert api.post(f"{url}approve/").json()["state"] == "scheduled"
    assert run().state == "queued"


def test_a_start_keeps_other_edits_and_never_overwrites_one(api, run, edit):
    api.patch(f"{TEAM}?starts_at={later(1)}", {"max": {"cpu": 30}})
    edit("team-a", max={"cpu": "25"})
    assert run().state == "conflict"

    api.patch(f"{TEAM}?starts_at={later(1)}", {"max": {"cpu": 30}})
    edit("team-a", min={"cpu": "6"})
    [operation] = run().operations
    assert (operation.after["min"], operation.after["max"]) == ({"cpu": "6"}, {"cpu": "30"})


@pytest.mark.parametrize("weekly", [False, True])
def test_only_confirmed_harms_are_accepted(api, mirror, run, weekly):
    def store(query=""):
        lower = update("team-a", max={"cpu": 10})
        return repeat(api, lower, query=query) if weekly else change(api, lower, query=f"starts_at={later(1)}&{query}")

    store()
    mirror.create(builders.pod("big", requests=15, quota="team-a", node="n1"))
    mirror.settle()
    assert problem_codes(run())[:2] == ["unconfirmed_harm", "under_use"]
    assert store().status_code == 409
    store("confirm=true")
    assert run().state == "queued"


def test_a_loan_whose_end_has_passed_is_missed(api, run):
    api.patch(f"{TEAM}?starts_at={later(1)}&expires_at={later(2)}", {"max": {"cpu": 30}})
    Change.objects.filter(state="scheduled").update(expires_at=timezone.now())
    assert problem_codes(run())[0] == "missed"
    assert "failed_changes" in findings(api)


def test_a_window_starts_once_and_counts_from_the_permanent_value(api, run, edit):
    answer = repeat(api, MORE)
    assert (answer.status_code, answer.json()["edits"][0]["text"]) == (201, "+16")
    edit("team-a", max={"cpu": "24"})
    seen_by_second_worker = Schedule.objects.get()

    started = run()

    assert (started.source, started.actor, started.operations[0].after["max"]) == ("schedule", "admin", {"cpu": "40"})
    Change.objects.filter(pk=started.pk).update(state="applied", locks={})
    assert not starts._start_window(seen_by_second_worker)
    assert run() == started


def test_a_window_fails_rather_than_overwrite_another_field(api, mirror, run):
    repeat(api, update("team-a", labels={"shift": "night"}))
    mirror.patch("ElasticQuota", "team-a", {"metadata": {"labels": {"shift": "day"}}}, "default")
    mirror.settle()
    assert run().state == "conflict"
    assert "failing_schedules" in findings(api)
    assert 'koordui_schedules_failing{cluster="' in (metrics := api.get("/metrics").text)
    assert [line[-1] for line in metrics.splitlines() if line.startswith("koordui_schedules_failing")] == ["1"]


def test_windows_that_closed_are_reported_and_an_open_one_starts_late(api, cluster, run):
    repeat(api, MORE)
    Schedule.objects.update(next_start=timezone.now() - timedelta(days=3))
    cluster.update(frozen=True)
    starts.record_missed(Cluster.objects.get(pk=cluster.pk))
    missed = Change.objects.get(source="schedule")
    assert (missed.state, problem_codes(missed)) == ("failed", ["missed", "frozen", "missed"])
    assert "2 earlier windows" in missed.problems[2].message
    assert {"failing_schedules", "late_starts"} <= findings(api)

    warnings = api.patch(f"{API}/?dry_run=true", {"frozen": False}).json()["warnings"]
    assert "from 20 to 36" in warnings[0]["message"]
    cluster.update(frozen=False)
    assert run().state == "queued"
    assert findings(api).isdisjoint({"failing_schedules", "late_starts"})


def test_a_schedule_is_approved_once_by_a_second_person_and_again_after_an_edit(api, cluster, run):
    cluster.update(require_approval=True)
    second = people.rest(people.user("second", "editor"))
    url = repeat(api, MORE)["Location"]
    assert run() is None
    assert "proposed_schedules" in findings(second)
    assert codes(api.post(f"{url}approve/", {"revision": 1})) == [("own_change", "")]
    assert second.post(f"{url}approve/", {"revision": 1}).json()["state"] == "active"

    edited = api.patch(url, {"differences": {"team-a": {"max.cpu": "+20"}}}).json()
    assert (edited["state"], edited["decided_by"], edited["edits"][0]["text"]) == ("proposed", "", "+20")
    assert run() is None
    assert codes(second.post(f"{url}approve/", {"revision": 1})) == [("stale", "")]
    second.post(f"{url}approve/", {"revision": 2})
    assert (run().state, run().decided_by, run().operations[0].after["max"]) == ("queued", "second", {"cpu": "40"})


def test_what_was_stored_before_approval_became_required_needs_it(api, cluster, run):
    repeat(api, MORE)
    change(api, update("other", max={"cpu": 21}), query=f"starts_at={later(1)}")
    cluster.update(require_approval=True)
    assert run().state == "scheduled"
    assert not Change.objects.in_progress().exists()

    Change.objects.filter(state="scheduled").update(starts_at=later(1))
    Schedule.objects.update(next_start=later(1))
    starts.ask_for_approval()
    assert (run().state, Schedule.objects.get().state) == ("proposed", "proposed")


def test_a_cancelled_change_keeps_its_start_when_it_is_resumed(api, admin):
    planned = change(api, MORE, query=f"starts_at={later(50)}").json()
    api.post(f"{API}/changes/{planned['id']}/cancel/")
    assert api.post(f"{API}/changes/{planned['id']}/resume/").json()["starts_at"] == planned["starts_at"]
    people.session(admin).post(f"{PAGES}/changes/{planned['id']}/resume/")
    assert Change.objects.filter(state="scheduled", starts_at=planned["starts_at"]).count() == 2


def test_the_gpu_keys_of_a_schedule_are_one_amount_in_cards(api, admin, mirror, run):
    def cards(count):
        return {"nvidia.com/gpu": str(count), "koordinator.sh/gpu-core": str(count * 100)}

    mirror.create(builders.quota("research", max=cards(32)))
    mirror.settle()
    answer = repeat(api, update("research", gpu_cards={"max": 48}))
    assert [(edit["field"], edit["text"]) for edit in answer.json()["edits"]] == [("gpu_cards.max", "+16")]
    page = people.session(admin).get(f"{Schedule.objects.get().get_absolute_url()}edit/").text
    assert "gpu_cards.max of research" in page

    api.patch(answer["Location"], {"differences": {"research": {"gpu_cards.max": "+7"}}})
    assert run().operations[0].after["max"] == cards(39)


def test_a_schedule_needs_the_role_for_its_undo_too():
    lead = people.rest(people.user("lead", "editor", quota="team-a"))
    assert repeat(lead, MORE).status_code == 403
    assert "allowed to undo it" in repeat(lead, update("team-a", max={"cpu": 10})).json()["detail"]
    assert repeat(lead, MORE, query="propose=true").json()["state"] == "proposed"


@pytest.mark.parametrize("loss", ["role", "deactivated", "deleted"])
def test_an_author_who_lost_their_role_starts_nothing(api, run, loss):
    lead = people.rest(people.user("lead", "editor", quota="dept"))
    url = repeat(lead, MORE)["Location"]
    change(lead, update("team-b", max={"cpu": 21}), query=f"starts_at={later(1)}")
    user = User.objects.filter(username="lead")
    if loss == "role":
        Grant.objects.filter(user__in=user).delete()
    else:
        user.delete() if loss == "deleted" else user.update(is_active=False)

    run()

    assert [problem_codes(one) for one in Change.objects.filter(actor="lead")] == [["permission_denied"]] * 2
    assert api.get(url).json()["state"] == "suspended"
    assert codes(api.post(f"{url}resume/")) == [("permission_denied", "")]
    assert api.patch(url, {}).json()["actor"] == "admin"
    assert run().state == "queued"


def test_a_deleted_quota_suspends_a_schedule_and_a_reused_name_ends_it(api, mirror, run):
    url = repeat(api, MORE)["Location"]
    mirror.delete("ElasticQuota", "team-a", "default")
    mirror.settle()
    assert (problem_codes(run()), api.get(url).json()["state"]) == (["deleted"], "suspended")

    mirror.create(builders.quota("team-a", max=20))
    mirror.settle()
    assert api.get(url).json()["state"] == "obsolete"
    assert (api.post(f"{url}resume/").status_code, api.patch(url, {}).status_code) == (409, 409)
    assert people.rest(people.user("newcomer", "editor", quota="team-a")).get(url).status_code == 404
    assert api.delete(url).status_code == 204


def test_pausing_resuming_and_deleting_are_audited(api, run):
    url = repeat(api, MORE)["Location"]
    assert api.post(f"{url}pause/?reason=Audit").json()["next_start"] is None
    assert run() is None
    api.post(f"{url}resume/")
    assert run().state == "queued"
    api.delete(url)
    history = AuditEntry.objects.filter(action__startswith="schedule.").order_by("pk")
    assert [entry.action.removeprefix("schedule.") for entry in history] == ["create", "pause", "resume", "delete"]
    assert history[1].reason == "Audit"


@pytest.mark.parametrize(
    ("operation", "fields", "says"),
    [
        (MORE, {"weekly": "Funday"}, "is not a day"),
        (MORE, {"time_zone": "Berlin"}, "Did you mean Europe/Berlin?"),
        (update("team-a", max={"cpu": 20}), {}, "must differ"),
        (create("night", max={"cpu": 1}), {}, "cannot create, delete or move"),
    ],
)
def test_a_bad_schedule_is_refused(api, operation, fields, says):
    answer = repeat(api, operation, **fields)
    assert answer.status_code == 400
    assert says in answer.json()["detail"]


def test_the_preview_of_the_end_counts_the_pods_that_the_window_starts(api, mirror):
    spec = {"schedulerName": "koord-scheduler"}
    mirror.create(builders.pod("day", requests=15, quota="team-a", node="n1"))
    mirror.create(builders.pod("night", requests=15, quota="team-a", spec=spec))
    mirror.settle()
    preview = repeat(api, MORE, query="dry_run=true").json()
    assert preview["preview"]["quota"]["started"][0]["pods"] == ["default/night"]
    [at_end] = preview["ending"]["quota"]["quotas"]
    assert (at_end["used"], at_end["excess"], at_end["started_pods"]) == ({"cpu": "30"}, {"cpu": "10"}, 1)
    assert not Schedule.objects.exists()


def test_the_same_field_collides_only_at_overlapping_times(api):
    repeat(api, MORE, weekly=window(2, 4))
    other = update("team-a", max={"cpu": 25})
    assert not collisions(repeat(api, other, weekly=window(4, 6), query="dry_run=true"))
    assert not collisions(repeat(api, update("team-a", min={"cpu": 6}), weekly=window(2, 4), query="dry_run=true"))
    assert (
        "both change max.cpu of team-a" in collisions(repeat(api, other, weekly=window(3, 5), query="dry_run=true"))[0]
    )
    assert "new permanent value" in collisions(change(api, other, query="dry_run=true"))[0]
    assert collisions(change(api, other, query=f"dry_run=true&starts_at={later(2400)}&expires_at={later(2405)}"))


def test_mins_that_fit_only_apart_collide_and_a_subtree_sees_only_its_own(api, admin):
    repeat(api, update("team-a", min={"cpu": 12}), weekly=window(2, 4))
    second = update("team-b", min={"cpu": 12})
    assert not collisions(repeat(api, second, weekly=window(4, 6), query="dry_run=true"))
    change(api, second, query=f"starts_at={later(3)}&expires_at={later(5)}")

    calendar = api.get(f"{API}/calendar/?days=1").json()
    assert [entry["event"] for entry in calendar["entries"]] == ["window", "start", "loan_end"]
    assert "would then add up to 24" in calendar["collisions"][0]["message"]
    assert "Collides" in people.session(admin).get(f"{PAGES}/planning/schedules/").text

    lead = people.rest(people.user("lead", "viewer", quota="team-b"))
    theirs = lead.get(f"{API}/calendar/").json()
    assert ([entry["objects"] for entry in theirs["entries"]], theirs["collisions"]) == ([["team-b"]] * 2, [])
    assert lead.get(f"{API}/schedules/").json()["results"] == []
