"""Times the engine of a reclaim on a full cluster in memory, in CPU time: ``python -m benchmarks.reclaim``."""

import random
import time

from benchmarks import report
from koordui.core.grouping import grouped
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import NODE
from koordui.core.pods import QUOTA_LABEL, Pod, PodRequest
from koordui.core.quantity import UNIT
from koordui.core.scheduler_profiles import read_profiles
from noderesources.engine.names import PLUGIN_GPU
from noderesources.engine.scheduling.snapshot import snapshot_from
from quotas.engine.demand import demand_key
from quotas.engine.reclaim.review import review
from quotas.engine.reclaim.search import choose_victims
from quotas.engine.reclaim.trials import Goal, Trials
from quotas.engine.records import IS_PARENT, PARENT, Quota, Spec, quota_from
from quotas.engine.start.inputs import StartInputs
from quotas.engine.status import compute_from

NODES, TEAMS, DEPARTMENTS, PODS_PER_NODE, OTHERS_WAITING = 5000, 5000, 50, 30, 200


def _quota(name: str, cards: int, labels: dict[str, str]) -> Quota:
    limits = {PLUGIN_GPU: str(20 * cards), "cpu": "1M"}
    return quota_from(name, Spec("work", min={PLUGIN_GPU: str(cards)}, max=limits, labels=labels))


def _pod(name: str, team: str, cards: int, node: str = "") -> Pod:
    request = PodRequest({"cpu": UNIT} | ({PLUGIN_GPU: cards * UNIT} if cards else {}))
    labels, owner = {QUOTA_LABEL: team}, f"Job/{team}"
    return Pod("work", name, node, request=request, labels=labels, owner=owner, scheduler="koord-scheduler", created=1)


def _inputs(owed_pods: int) -> StartInputs:
    rng, config, now = random.Random(1), KoordinatorConfig(), time.time()
    status = {"allocatable": {"cpu": "100", "pods": "110", PLUGIN_GPU: "8"}}
    nodes = [NODE.read({"metadata": {"name": f"node-{number}"}, "status": status}) for number in range(NODES)]
    quotas = [_quota("owed", 256, {}), *(_quota(f"dept-{n}", 700, {IS_PARENT: "true"}) for n in range(DEPARTMENTS))]
    quotas += [_quota(f"team-{n}", 6, {PARENT: f"dept-{n % DEPARTMENTS}"}) for n in range(TEAMS)]
    pods = [_pod(f"owed-{number}", "owed", 4) for number in range(owed_pods)]
    pods += [_pod(f"large-{number}", f"team-{number}", 9) for number in range(OTHERS_WAITING)]
    for node in nodes:
        free = 8
        for number in range(PODS_PER_NODE):
            free -= (cards := min(free, rng.choice([1, 1, 2, 4])))
            pods.append(_pod(f"{node.name}-{number}", f"team-{rng.randrange(TEAMS)}", cards, node.name))
    by_key = grouped(((demand_key(pod), "assigned" if pod.node else "pending"), pod) for pod in pods)
    return StartInputs(
        compute_from(quotas, pods, nodes, config, now),
        snapshot_from(nodes, pods, {}, {}, [], {}, read_profiles(None, config.scheduler), config, now),
        {},
        lambda keys, selection: [pod for key in keys for pod in by_key.get((key, selection), ())],
        now,
    )


def main() -> None:
    for owed_pods in (1, 32):
        inputs, start = _inputs(owed_pods), time.process_time()
        victims = choose_victims(Trials(inputs, Goal("owed")))
        review(Trials(inputs, Goal("owed")), victims)
        report.duration(f"Choose and review victims: {len(victims)}", time.process_time() - start)


if __name__ == "__main__":
    main()
