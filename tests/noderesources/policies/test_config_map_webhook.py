import json

import pytest

from koordui.core.capabilities import release_of
from koordui.core.nodes import NODE
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, manifest
from noderesources.engine.config_map_webhook import refusals
from tests import installations
from tests.builders import node
from tests.people import API

BIG, SSD = {"matchLabels": {"pool": "big"}}, {"matchLabels": {"disk": "ssd"}}


def rules(*selectors, key="nodeConfigs"):
    return {"enable": True, key: [{"nodeSelector": selector} for selector in selectors]}


def expression(operator, *values, key="pool"):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def refused(document, labels=None, version="v1.8", key="colocation-config"):
    nodes = [NODE.read(node("n1", allocatable=4, labels=labels))]
    return [problem.field for problem in refusals({}, {key: json.dumps(document)}, nodes, release_of(version))]


@pytest.mark.parametrize(
    ("selectors", "labels", "is_refused"),
    [
        ((BIG, SSD), {"pool": "big"}, False),
        ((BIG, SSD), {"pool": "big", "disk": "ssd"}, True),
        (({"matchLabels": {"pool": "big", "disk": "ssd"}}, BIG), {}, True),
        ((expression("In", "a", "big"), BIG), {}, True),
        ((expression("NotIn", "big"), BIG), {}, False),
        ((expression("Exists"), BIG), {}, True),
        ((BIG, {}), {}, True),
        ((BIG, None), {}, True),
    ],
)
def test_no_real_or_made_up_node_may_match_two_rules(selectors, labels, is_refused):
    assert refused(rules(*selectors), labels) == ["nodeConfigs.1.nodeSelector"] * is_refused


def test_it_checks_only_some_keys_and_only_when_they_change():
    assert refused(rules(BIG, BIG), key="resource-amplification-config") == []
    assert refused(rules(BIG, BIG, key="nodeStrategies"), key="cpu-burst-config") == ["nodeStrategies.1.nodeSelector"]
    data = {"colocation-config": json.dumps(rules(BIG, BIG))}
    assert list(refusals(data, data | {"system-config": "{}"}, [], release_of("v1.8"))) == []


def test_its_limits_are_those_of_the_release():
    document = {"cpuReclaimThresholdPercent": 120, "midCPUThresholdPercent": 101, "resourceDiffThreshold": 0.5}
    assert refused(document, version="v1.5") == ["cpuReclaimThresholdPercent", "midCPUThresholdPercent"]
    assert refused(document, version="v1.7") == ["midCPUThresholdPercent"]


def test_the_preview_refuses_an_overlap_only_if_the_webhook_would_get_the_config_map(mirror, api):
    def errors():
        mirror.settle()
        response = api.put(f"{API}/node-policies/colocation/?dry_run=true", rules(BIG, expression("Exists")))
        return [error["code"] for error in response.json().get("errors", ())]

    mirror.create(manifest("ConfigMap", "slo-controller-config", KOORDINATOR_NAMESPACE))
    assert errors() == []
    mirror.create(installations.manager("--feature-gates=ConfigMapValidatingWebhook=true"))
    assert errors() == ["webhook_refuses"]
    mirror.create(installations.config_map_webhook())
    assert errors() == []
    labels = {"koordinator.sh/configmap-type": "slo-controller-config"}
    mirror.patch("ConfigMap", "slo-controller-config", {"metadata": {"labels": labels}}, KOORDINATOR_NAMESPACE)
    assert errors() == ["webhook_refuses"]
