import json

from koordui.sandbox.resources import manifest
from quotas.engine.records import RESOURCE_KEYS
from tests.builders import quota
from tests.noderesources import machines
from tests.noderesources.machines import BATCH_CPU
from tests.people import API


def test_the_preview_of_a_policy_resizes_the_quota_of_a_watched_profile(mirror, api):
    def new_mins():
        mirror.settle()
        policy = {"enable": True, "cpuReclaimThresholdPercent": 30}
        response = api.put(f"{API}/node-policies/colocation/?dry_run=true", policy)
        return {changed["name"]: changed["after"]["min"] for changed in response.json()["preview"]["quota"]["quotas"]}

    machines.set_policy(mirror)
    machines.add_node(mirror, "n1", offers={BATCH_CPU: "57k"})
    mirror.create(quota("pool", min={BATCH_CPU: "57k"}, max={BATCH_CPU: "999k"}))
    assert new_mins() == {}
    profile = manifest("ElasticQuotaProfile", "pool", spec={"quotaName": "pool", "nodeSelector": {}})
    profile["metadata"] |= {"namespace": "default", "annotations": {RESOURCE_KEYS: json.dumps([BATCH_CPU])}}
    mirror.create(profile)
    assert new_mins() == {"pool": {BATCH_CPU: "27k"}}
