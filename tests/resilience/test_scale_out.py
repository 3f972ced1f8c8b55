"""Two of every process, and two clusters."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from koordui.cli.supervisor import commands
from tests.builders import pod
from tests.quotas.changes.helpers import cpu, names
from tests.resilience.installation import PATIENCE
from tests.resilience.ledger import Ledger
from tests.resilience.script import Script, Sent, furnish
from tests.stack import eventually

DEPARTMENTS = ["ads", "search", "video"]
TAKEOVER_SECONDS = 30


def start(koordui, twice):
    """Start every process, and a second replica of those named in `twice`."""
    for site in koordui.sites:
        furnish(site, DEPARTMENTS)
    koordui.start_all()
    # The first watcher holds the leases by now.
    koordui.start(*(f"{name}-2" for name in twice))
    for name in twice:
        if name == "web":
            eventually(lambda: koordui.request("GET", "", web="web-2"), PATIENCE)
        else:
            eventually((koordui.folder / f"{name}-2" / f"{name}.heartbeat").exists, PATIENCE)
    return koordui


class Impatient(Script):
    """It sends each request to both web servers at once."""

    def repeat(self, *request):
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(lambda web: Script.repeat(self, *request, web=web), ["web", "web-2"]))
        assert self.outcome(answers[0]) == self.outcome(answers[1])
        return answers[0]


def test_each_change_applies_once(install):
    koordui = start(install("near"), twice=commands(""))
    initial = names(koordui.site.kube)
    scripts = [Impatient(koordui, name, number) for number, name in enumerate(DEPARTMENTS)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda script: [script.act() for _ in range(15)], scripts))

    koordui.settle()
    ledger = Ledger(koordui, scripts, initial)
    ledger.check()
    assert sum(change["state"] == "applied" for change in ledger.changes) > 20


def test_the_standby_watcher_takes_over(install):
    koordui = start(install("near"), twice=["watcher"])
    site, killed = koordui.site, koordui.holder("watch", koordui.site)
    assert killed

    koordui.kill("watcher")
    started = time.monotonic()
    site.kube.patch("ElasticQuota", "ads", {"spec": {"max": {"cpu": "77"}}}, "default")

    eventually(lambda: koordui.holder("watch", site) not in (None, killed), TAKEOVER_SECONDS)
    eventually(lambda: koordui.get("quotas/ads/").json()["max"] == {"cpu": "77"}, PATIENCE)
    print(f"The figures showed an edit {time.monotonic() - started:.1f} s after the kill.")
    assert [change["actor"] for change in koordui.listed("changes/") if change["source"] == "outside"] == ["kubectl"]


def test_a_cluster_that_never_answers_does_not_hold_up_another(install):
    # With one worker of each kind, no spare can hide a blocked one.
    koordui = start(install("near", "far"), twice=[])
    near, far = koordui.sites
    script, stranded = Script(koordui, "search", 3), Script(koordui, "ads", 0, site=far)

    def edit_and_see_a_pod():
        """Seconds for each."""
        started = time.monotonic()
        assert script.edit().state == "applied"
        edited, name = time.monotonic(), f"job-{script.value()}"
        before = koordui.get("quotas/video-a/").json()["used"]
        near.kube.create(pod(name, requests="10m", quota="video-a", node="n1"))
        eventually(lambda: koordui.get("quotas/video-a/").json()["used"] != before, PATIENCE)
        return edited - started, time.monotonic() - edited

    def measure(when):
        edits, pods = zip(*(edit_and_see_a_pod() for _ in range(9)), strict=True)
        print(f"{when}: an edit takes {statistics.median(edits):.2f} s, a pod shows in {statistics.median(pods):.2f} s")

    def strand(team):
        request = "PATCH", f"quotas/{team}/", {"max": {"cpu": 55}}
        return stranded.repeat(Sent(f"far-{team}", []), *request)

    def within_one_wait_for_far():
        waiting = koordui.holder("retry", far)
        edit_and_see_a_pod()
        return waiting and koordui.holder("retry", far) == waiting

    measure("Both clusters answer")
    far.gateway.silent = True
    teams = sorted(names(far.kube) - {*DEPARTMENTS})
    with ThreadPoolExecutor(len(teams)) as pool:
        # There are more of them than one cluster may have threads.
        assert {answer.status for answer in pool.map(strand, teams)} == {202}
    eventually(lambda: "Cannot reach the API server" in koordui.get("", far).json()["error"], PATIENCE)

    eventually(within_one_wait_for_far, PATIENCE)
    measure("One never answers")
    assert koordui.get("", near).json()["error"] == ""
    assert {change["state"] for change in koordui.listed("changes/", far)} <= {"queued", "applying"}

    far.gateway.silent = False
    eventually(lambda: {cpu(far.kube, team, "max") for team in teams} == {"55"}, PATIENCE)
