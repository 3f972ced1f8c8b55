"""REST and ``koordui evaluate`` judge every recorded change and workload alike."""

import json
import time
from datetime import datetime

import pytest
from django.utils import timezone

from koordui.cli import main
from koordui.cluster import workqueue
from koordui.cluster.leases import lease
from koordui.cluster.mirror import Mirror
from koordui.cluster.models import Cluster
from koordui.cluster.watches import NODES, PODS
from koordui.core.configmaps import SLO_CONFIG
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from quotas.watches import QUOTAS
from tests.builders import pod, quota
from tests.conformance.test_recorded import CASES, arguments
from tests.noderesources import machines
from tests.people import API
from tests.quotas.changes.helpers import delete

STARTS = {name: case for name, case in CASES.items() if "start" in case["expected"]}
CHANGES = {name: case for name, case in CASES.items() if name not in STARTS and ("apply" in case or "delete" in case)}


@pytest.fixture
def recorded(request, mirror):
    """A cluster that nothing watches, whose mirror holds the objects of a case."""
    case = CHANGES[request.param]
    cluster = Cluster.objects.create(name="recorded", listed=True, seen=timezone.now(), overrides=case["settings"])
    with lease("recorded") as held:
        for source in (NODES, PODS, QUOTAS):
            found = [manifest for manifest in case["objects"] if manifest["kind"] == source.kind.name]
            keys = ("/".join(filter(None, map(each["metadata"].get, ("namespace", "name")))) for each in found)
            Mirror(cluster, source, held).store(
                list(zip(keys, map(source.kind.read, found), strict=True)), listed=False
            )
    workqueue.enqueue(cluster, workqueue.EVERYTHING)
    assert workqueue.reconcile(cluster.pk, "quotas", wait=30)
    return case


def judgement(answer):
    return {side: {(found["code"], found["object"]) for found in answer.get(side, ())} for side in ("errors", "harms")}


@pytest.mark.parametrize("recorded", CHANGES, indirect=True)
def test_rest_and_evaluate_agree_with_and_without_pruning(recorded, api, tmp_path, capsys):
    base = "/api/v1/clusters/recorded"
    for prune in (False, True) if "apply" in recorded else (False,):
        main([*arguments(recorded, tmp_path), *["--prune"] * prune])
        evaluated = json.loads(capsys.readouterr().out)
        if "apply" in recorded:
            manifests = {"kind": "List", "items": recorded["apply"]}
            answer = api.post(f"{base}/import/?dry_run=true&prune={str(prune).lower()}", manifests)
        else:
            answer = api.post(f"{base}/changes/?dry_run=true", {"operations": [*map(delete, recorded["delete"])]})
        assert judgement(answer.json()) == judgement(evaluated), f"prune={prune}"


@pytest.mark.parametrize("name", {name.split("-")[0]: name for name in sorted(STARTS)}.values())
def test_rest_and_evaluate_agree_on_whether_a_workload_starts(name, mirror, api, tmp_path, capsys):
    case = STARTS[name]
    for manifest in case["objects"]:
        mirror.ensure(manifest)
    mirror.cluster.update(clock_skew=time.time() - datetime.fromisoformat(case["now"]).timestamp())
    mirror.settle()
    main(arguments(case, tmp_path))
    [evaluated] = json.loads(capsys.readouterr().out)["workloads"]
    answer = api.post(f"{API}/admission/", {"pod": case["apply"][0]}).json()
    assert (answer["start"], answer["advice"]) == (evaluated["start"], evaluated["advice"])


def test_a_policy_that_leaves_a_quota_under_its_use_is_harmful_in_both(stack, kube, api, tmp_path, capsys):
    batch = machines.BATCH_CPU
    machines.set_policy(kube)
    machines.add_node(kube, "n1", offers={batch: "57k"})
    kube.create(quota("borrower", max={batch: "99k"}))
    kube.create(quota("owner", min={batch: "20k"}, max={batch: "99k"}))
    kube.create(pod("runs", requests={batch: "20k"}, quota="borrower", node="n1", priority_class="koord-batch"))
    kube.create(pod("waits", requests={batch: "20k"}, quota="owner", priority_class="koord-batch"))
    stack.settle()
    document = {"enable": True, "cpuReclaimThresholdPercent": 30}
    state = [
        item | {"kind": kind} for kind in ("Node", "NodeMetric", "ElasticQuota", "Pod") for item in kube.list(kind)
    ]
    config = kube.get("ConfigMap", SLO_CONFIG, KOORDINATOR_NAMESPACE)
    edited = config | {"data": {"colocation-config": json.dumps(document)}}
    case = {"objects": [*state, config], "apply": [edited], "settings": {}, "now": timezone.now().isoformat()}

    assert main(arguments(case, tmp_path)) == 3
    answer = api.put(f"{API}/node-policies/colocation/", document)

    assert answer.status_code == 409
    assert judgement(json.loads(capsys.readouterr().out))["harms"] == judgement(answer.json())["harms"]
    assert judgement(answer.json())["harms"] == {("under_use", "borrower")}
