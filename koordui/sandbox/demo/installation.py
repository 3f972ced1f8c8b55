"""The objects that Koordinator's Helm chart installs, apart from its workloads, and one colocation profile."""

import json
from collections.abc import Iterator

from koordui.core.configmaps import SCHEDULER_CONFIG, SLO_CONFIG
from koordui.sandbox.demo.layout import BATCH, POOLS
from koordui.sandbox.demo.nodes import POOL_LABEL
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE, Manifest, manifest

COLOCATION_LABEL = {"koordinator.sh/enable-colocation": "true"}
"""In a namespace with this label, the colocation profile turns pods into batch pods."""
_SCHEDULER = f"""\
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
profiles:
  - schedulerName: koord-scheduler
    pluginConfig:
      - name: ElasticQuota
        args:
          apiVersion: kubescheduler.config.k8s.io/v1
          kind: ElasticQuotaArgs
          quotaGroupNamespace: {KOORDINATOR_NAMESPACE}
"""


def _for_pool(name: str, **fields: object) -> Manifest:
    return {"name": name, "nodeSelector": {"matchLabels": {POOL_LABEL: name}}, **fields}


def _policies() -> dict[str, Manifest]:
    amplified = [
        _for_pool(pool.name, enable=True, resourceAmplificationRatio={"cpu": pool.ratio})
        for pool in POOLS
        if pool.ratio > 1
    ]
    models = {
        POOLS[0].cpu_model: {"hyperThreadEnabledRatio": 1.0, "hyperThreadTurboEnabledRatio": 1.1},
        POOLS[1].cpu_model: {"hyperThreadEnabledRatio": 1.2, "hyperThreadTurboEnabledRatio": 1.3},
    }
    return {
        "colocation-config": {
            "enable": True,
            "midUnallocatedPercent": 20,
            "nodeConfigs": [_for_pool("highmem", memoryReclaimThresholdPercent=75)],
        },
        "resource-amplification-config": {"enable": False, "nodeConfigs": amplified},
        "cpu-normalization-config": {"enable": False, "defaultRatio": 1.0, "ratioModel": models},
        "resource-threshold-config": {"clusterStrategy": {"enable": True, "cpuSuppressThresholdPercent": 65}},
    }


def installation() -> Iterator[Manifest]:
    documents = {key: json.dumps(policy, indent=2) for key, policy in _policies().items()}
    yield manifest("ConfigMap", SLO_CONFIG, KOORDINATOR_NAMESPACE, data=documents)
    yield manifest("ConfigMap", SCHEDULER_CONFIG, KOORDINATOR_NAMESPACE, data={SCHEDULER_CONFIG: _SCHEDULER})
    to_batch = {
        "namespaceSelector": {"matchLabels": COLOCATION_LABEL},
        "qosClass": "BE",
        "priorityClassName": BATCH,
        "schedulerName": "koord-scheduler",
    }
    yield manifest("ClusterColocationProfile", "etl-as-batch", spec=to_batch)
    # It tells koordui that amplification is on. It has no rules and is never called: the simulator does its work.
    webhook = {
        "name": "mnode-status.koordinator.sh",
        "clientConfig": {"service": {"namespace": KOORDINATOR_NAMESPACE, "name": "koordinator-webhook-service"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
    }
    yield manifest("MutatingWebhookConfiguration", "koordinator-mutating-webhook-configuration", webhooks=[webhook])
