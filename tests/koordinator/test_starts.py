"""``koordui evaluate`` on a dump of the cluster says what the real webhooks and scheduler then do with a workload."""

import json
import time

import pytest

from koordui.cli import main
from koordui.sandbox.controlplane import ControlPlane
from koordui.sandbox.demo.nodes import timestamp
from quotas.engine.start.coscheduling import LATE_MEMBERS
from quotas.engine.start.cycle import SHARED_ONCE
from tests.conformance.test_recorded import arguments
from tests.koordinator import programs
from tests.koordinator.live_cluster import LiveCluster, causes_in, node_of, scheduler_message
from tests.koordinator.scenarios import Scenario

SEEDS = 35
REPEATS = 5


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("cluster")) as plane:
        programs.prepare(plane)
        with programs.KoordManager(plane, plane.folder):
            yield plane


@pytest.fixture
def live(plane, tmp_path):
    live = LiveCluster(programs.KoordScheduler(plane, tmp_path))
    yield live
    live.clear()


def observe(live, workload, together=False):
    """What happens to the workload. The scheduler sees its pods one by one as they are created, or else `together`."""
    running = {key for key, pod in live.pods().items() if node_of(pod)}
    if together:
        live.scheduler.stop()
    else:
        live.scheduler.start()
        live.settle()
    created, refusals = live.submit(workload)
    if together:
        live.scheduler.start()
    pods = live.settle_with_retries(created)
    waiting = [pods[key] for key in created if key in pods and not node_of(pods[key])]
    # Blockers are about the next pod. In a gang, the members that were placed first do not name the cause.
    messages = [message for message in map(scheduler_message, waiting) if causes_in(message)][:1]
    return {
        "pods": sum(bool(key in pods and node_of(pods[key])) for key in created),
        "refused": bool(refusals),
        "preempts": not running <= pods.keys(),
        "blockers": sorted(set().union(*map(causes_in, messages))),
        "messages": refusals[:1] + messages,
    }


def agrees(predicted, observed):
    codes = {blocker["code"] for blocker in predicted["blockers"]}
    exact = ("pods", "refused", "preempts")
    return all(predicted[field] == observed[field] for field in exact) and codes >= set(observed["blockers"])


def in_brief(outcome):
    return json.dumps({field: outcome[field] for field in ("pods", "refused", "preempts", "blockers")})


def test_koordui_says_what_starts(seed, live, tmp_path, capsys):
    scenario = Scenario(seed)
    live.populate(scenario)
    live.scheduler.stop()
    case = {"name": f"mixed-{seed}", "kind": "start", "now": timestamp(time.time()), "settings": {}}
    case |= {"objects": live.dump(), "apply": [scenario.workload]}
    outcomes = [observe(live, scenario.workload)]
    case["expected"] = {"start": outcomes[0]}
    saved = tmp_path / "case.jsonl"
    saved.write_text(json.dumps(case) + "\n")

    main(arguments(case, tmp_path))
    report = json.loads(capsys.readouterr().out)
    assert not report["errors"]
    (predicted,) = [workload["start"] for workload in report["workloads"]]
    if agrees(predicted, outcomes[0]):
        return

    # Ties and timing also decide. That is the cause only if the scheduler does something else in the very same state.
    while len(outcomes) <= REPEATS and not agrees(predicted, outcomes[-1]):
        live.clear()
        live.create(case["objects"])
        outcomes.append(observe(live, scenario.workload, together=len(outcomes) % 2 == 0))
    seen = " or ".join(dict.fromkeys(map(in_brief, outcomes)))
    if agrees(predicted, outcomes[-1]):
        pytest.xfail(f"The state does not decide it, and koordui gives one of the scheduler's outcomes: {seen}")
    if races := {LATE_MEMBERS, SHARED_ONCE}.intersection(predicted["unchecked"]):
        pytest.xfail(f"koordui gives {in_brief(predicted)}, and says that it does not check {races}: {seen}")
    warned = any(note["code"] == "may_preempt_in_vain" for note in predicted["notes"])
    if warned and agrees(predicted | {"preempts": True}, outcomes[0]):
        pytest.xfail(f"koordui says that timing decides whether this gang deletes pods, and it did: {seen}")
    pytest.fail(
        f"Features: {', '.join(sorted(scenario.features))}\nKoordinator: {seen}\n{outcomes[0]['messages']}\n"
        f"koordui: {in_brief(predicted)}\nThe case is saved in {saved}",
        pytrace=False,
    )
