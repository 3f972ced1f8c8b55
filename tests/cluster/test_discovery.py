from datetime import UTC, datetime, timedelta

import pytest

from koordui.audit.models import AuditEntry
from koordui.cluster.models import Cluster
from koordui.sandbox.resources import manifest
from tests.stack import eventually

HOME = "koordinator-system"


def deployment(app, *args, namespace=HOME, labelled=True):
    container = {"name": "main", "image": f"example.test:5000/koordinator-sh/{app}:v1.7.0", "args": args}
    template = {"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": {"app": app}}, "template": template}
    return manifest("Deployment", app, namespace, {"koord-app": app} if labelled else None, spec=spec)


def manager_lease(age):
    renewed = f"{datetime.now(UTC) - timedelta(seconds=age):%Y-%m-%dT%H:%M:%S.%fZ}"
    spec = {"holderIdentity": "replica", "leaseDurationSeconds": 120, "renewTime": renewed}
    return manifest("Lease", "koordinator-manager", HOME, spec=spec)


def test_reads_arguments_gates_and_version(kube, cluster):
    config = """
profiles:
  - pluginConfig:
      - name: ElasticQuota
        args: {kind: ElasticQuotaArgs, monitorAllQuotas: true, enableMinQuotaScale: nonsense}
"""
    kube.create(manifest("ConfigMap", "koord-scheduler-config", HOME, data={"koord-scheduler-config": config}))
    kube.create(deployment("koord-scheduler", "--feature-gates=MultiQuotaTree=true,Unknown=true"))
    gates = "ElasticQuotaEnableUpdateResourceKey=true,DisableDefaultQuota=true"
    kube.create(deployment("koord-manager", "--feature-gates", gates))

    expected = {
        "monitorAllQuotas": True,
        "MultiQuotaTree": True,
        "ElasticQuotaEnableUpdateResourceKey": True,
        "managerMultiQuotaTree": False,
        "managerDisableDefaultQuota": True,
        "version": "v1.7.0",
    }
    eventually(lambda: Cluster.objects.get(pk=cluster.pk).detected == expected)


@pytest.mark.parametrize(
    "sign",
    [
        lambda: deployment("koord-manager"),
        lambda: deployment("koord-manager", namespace="default", labelled=False),
        lambda: manager_lease(age=0),
    ],
    ids=["deployment", "unlabelled deployment elsewhere", "lease"],
)
def test_control_mode_ends_for_good_when_a_manager_appears(stack, kube, cluster, sign):
    row = Cluster.objects.filter(pk=cluster.pk)
    eventually(lambda: row.get().manager == "absent")
    cluster.update(mode="control")

    made = kube.create(sign())
    eventually(lambda: row.get().mode == "observe")
    kube.delete(made["kind"], made["metadata"]["name"], made["metadata"]["namespace"])

    eventually(lambda: row.get().manager == "absent")
    assert row.get().mode == "observe"
    assert "koord-manager" in AuditEntry.objects.get(action="cluster.update").reason


def test_a_lapsed_lease_is_no_manager(stack, kube, cluster):
    kube.create(manager_lease(age=600))
    stack.settle()
    row = Cluster.objects.filter(pk=cluster.pk)
    seen = row.get().seen

    eventually(lambda: row.get().seen > seen + timedelta(seconds=1))
    assert row.get().manager == "absent"
