"""A stream of changes, with each fault striking in the middle of a multi-step one. See docs/resilience.md."""

import contextlib
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.builders import pod
from tests.quotas.changes.helpers import names
from tests.resilience.faults import DENIAL, FAULTS
from tests.resilience.gateway import Ambush, Exchange
from tests.resilience.installation import PATIENCE
from tests.resilience.ledger import Ledger
from tests.resilience.script import REFUSAL, Script, furnish
from tests.stack import eventually

CHANGES = int(os.environ.get("KOORDUI_FAULT_CHANGES", 70))
SEED = int(os.environ.get("KOORDUI_FAULT_SEED", 1))
CHANGES_AN_EPISODE = 40
OUTAGE_SECONDS = 2.5
DEPARTMENTS = ["ads", "search", "video"]


def schedule(chance):
    """Every fault once by itself and, in a longer run, pairs of a killed process and any other fault."""
    episodes = [[name] for name in chance.sample(list(FAULTS), len(FAULTS))]
    while len(episodes) < CHANGES / CHANGES_AN_EPISODE:
        killed = chance.choice(["apply worker killed", "watcher killed", "web server killed"])
        # The kill comes second, since an expired credential waits for a live process to be refused.
        episodes.append([chance.choice([name for name in FAULTS if name != killed]), killed])
    return episodes


class Run:
    def __init__(self, koordui):
        self.koordui, self.chance, self.outside = koordui, random.Random(SEED), []
        self.scripts = [Script(koordui, name, number, SEED) for number, name in enumerate(DEPARTMENTS)]

    @property
    def accepted(self):
        return sum(sent.state not in ("", "rejected") for script in self.scripts for sent in script.sent)

    def episode(self, number, faults, until):
        """The scripts run until the outage is over, and `until` changes have been accepted in all."""
        gateway, target = self.koordui.site.gateway, self.chance.choice(self.scripts)
        gateway.meddle = ambush = Ambush(target.department, landed=self.chance.random() < 0.5)
        over = threading.Event()

        def work(script):
            if script is target:
                script.rebalance()
            else:
                assert ambush.sprung.wait(PATIENCE)
            while self.accepted < until or not over.is_set():
                script.act()

        with ThreadPoolExecutor(len(self.scripts)) as pool:
            working = [pool.submit(work, script) for script in self.scripts]
            assert ambush.sprung.wait(PATIENCE), target.sent[-1]
            with contextlib.ExitStack() as outage:
                outage.callback(over.set)
                outage.callback(ambush.released.set)
                self.use_kubectl(number)
                for name in faults:
                    outage.enter_context(FAULTS[name](self.koordui))
                ambush.released.set()
                time.sleep(OUTAGE_SECONDS)
            self.churn_pods(number)
            for future in working:
                future.result()
        gateway.meddle = Exchange.relay
        self.koordui.settle()

    def use_kubectl(self, number):
        team = self.chance.choice([team for script in self.scripts for team in script.teams])
        edit = {"spec": {"max": {"cpu": str(1000 * number + 505)}}}
        self.outside.append(self.koordui.site.kube.patch("ElasticQuota", team, edit, "default"))

    def churn_pods(self, number):
        self.koordui.site.kube.create(pod(f"job-{number}", requests=1, quota="ads-a", node="n1"))
        if number % 2:
            self.koordui.site.kube.delete("Pod", f"job-{number - 1}", "default")


def test_no_fault_loses_repeats_or_hides_a_change(install):
    koordui = install("prod")
    furnish(koordui.site, DEPARTMENTS)
    initial = names(koordui.site.kube)
    koordui.start_all()
    run = Run(koordui)
    episodes = schedule(run.chance)
    print(f"Seed {SEED}. The logs are in {koordui.folder}.")

    for number, faults in enumerate(episodes):
        started = time.monotonic()
        run.episode(number, faults, until=CHANGES * (number + 1) / len(episodes))
        print(f"{' and '.join(faults)}: {time.monotonic() - started:.0f} s, {run.accepted} changes so far")
    run.scripts[0].overreach()
    koordui.settle()

    ledger = Ledger(koordui, run.scripts, initial, run.outside)
    problems = [problem for change in ledger.changes for problem in change["problems"]]
    print("Requests:", dict(Counter(sent.state for sent in ledger.sent)))
    print("Problems:", dict(Counter(problem["code"] for problem in problems)))
    print(f"{sum(sent.attempts > 1 for sent in ledger.sent)} requests were repeated.")
    print(f"The cluster took {ledger.landed.total()} writes from koordui, and {len(run.outside)} from kubectl.")
    ledger.check()
    # An outage delays a change. Only a refusal or a competing edit may end one.
    assert {problem["code"] for problem in problems} <= {"refused", "conflict", "unconfirmed"}
    refusals = [problem["message"] for problem in problems if problem["code"] == "refused"]
    assert any(REFUSAL in message for message in refusals)
    assert [message for message in refusals if REFUSAL not in message and DENIAL not in message] == []
    assert all(child.running for child in koordui.children.values())
    eventually(lambda: not koordui.sql("SELECT name FROM changes_step WHERE awaiting_watch"), PATIENCE)
