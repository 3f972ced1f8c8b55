import shutil
import subprocess

import pytest
import yaml

from koordui.core.manifests import MAX_UPLOAD_BYTES
from quotas.engine.records import ELASTIC_QUOTA
from tests.builders import node, quota
from tests.people import API, session
from tests.quotas.changes.helpers import codes, cpu, names, stored

pytestmark = pytest.mark.usefixtures("org")


def send(client, body, query=""):
    data = body if isinstance(body, bytes) else yaml.safe_dump_all(body).encode()
    return client.post(f"{API}/import/?{query}", data, content_type="application/yaml")


def specs(kube):
    return {item["metadata"]["name"]: ELASTIC_QUOTA.read(item).spec for item in kube.list("ElasticQuota")}


def test_importing_an_export_changes_nothing(api, admin):
    for client in (api, session(admin)):
        for media in ("*/*", "application/yaml", "application/json"):
            exported = client.get(f"{API}/export/", headers={"Accept": media})
            assert send(client, exported.content, "prune=true").json() == {
                "change": None,
                "operations": [],
                "warnings": [],
            }


@pytest.mark.skipif(not shutil.which("kubectl"), reason="kubectl is not on PATH")
def test_kubectl_restores_the_quotas_from_an_export_and_its_own_listing_imports(stack, kube, api, tmp_path):
    def kubectl(*arguments, given=None):
        command = ["kubectl", "--kubeconfig", stack.plane.kubeconfig, "--cache-dir", tmp_path, *arguments]
        return subprocess.run(command, input=given, check=True, capture_output=True).stdout

    before, exported = specs(kube), api.get(f"{API}/export/").content
    kube.delete("ElasticQuota", namespace="default")
    kubectl("apply", "-f", "-", given=exported)
    stack.settle()

    assert specs(kube) == before
    listing = kubectl("get", "elasticquotas", "-A", "-o", "yaml")
    assert send(api, listing).json() == {"change": None, "operations": [], "warnings": []}


def test_an_import_takes_any_order_and_deletes_only_when_asked(kube, api):
    manifests = [quota("leaf", max=2, parent="top"), quota("top", max=2, is_parent=True)]
    assert len(send(api, manifests, "dry_run=true").json()["operations"]) == 2
    assert len(names(kube)) == 5

    assert send(api, yaml.safe_dump_all(manifests).replace("\n", "\r\n").encode("utf-16")).status_code == 200
    assert len(names(kube)) == 7
    assert send(api, manifests, "prune=true").status_code == 200
    assert names(kube) == {"leaf", "top"}


def test_an_import_tells_of_what_it_does_not_write_and_leaves_the_clusters_own(stack, kube, api):
    kube.patch("ElasticQuota", "search", {"metadata": {"labels": {"team": "old", "cost": "7"}}}, "default")
    stack.settle()
    manifests = [
        quota("search", min=11, max=50, parent="dept", labels={"team": "new", "koordinator.sh/x": "y"}),
        node("n2"),
    ]

    for query in ("dry_run=true", ""):
        warnings = send(api, manifests, query).json()["warnings"]
        assert [(warning["code"], warning["field"]) for warning in warnings] == [
            ("skipped", ""),
            ("unread_metadata", "metadata.labels.koordinator.sh/x"),
        ]
    labels = stored(kube, "search")["metadata"]["labels"]
    assert (cpu(kube, "search"), labels["team"], labels["cost"]) == ("11", "new", "7")
    assert "koordinator.sh/x" not in labels


def test_a_quota_changes_its_namespace_only_by_a_confirmed_prune(kube, api):
    manifests = list(yaml.safe_load_all(api.get(f"{API}/export/").content))
    manifests[-1]["metadata"]["namespace"] = "spare"

    assert codes(send(api, manifests)) == [("duplicate_name", "namespace")]
    assert codes(send(api, manifests, "prune=true")) == [("recreated", "namespace")]
    assert send(api, manifests, "prune=true&confirm=true").status_code == 200
    assert specs(kube)["search"].namespace == "spare"


def test_input_that_holds_no_usable_quotas_prunes_nothing(kube, api):
    for body, code in [
        (b"", "no_quotas"),
        (b"# nothing\n", "no_quotas"),
        ([node("n2")], "no_quotas"),
        (b"a: [", "unreadable"),
        (b"[" * 5000, "unreadable"),
        (b"#" * (MAX_UPLOAD_BYTES + 1), "too_large"),
        ([quota("ads", max="4GB")], "invalid_quantity"),
    ]:
        answer = send(api, body, "prune=true&confirm=true")
        assert (answer.status_code, codes(answer)[0][0]) == (400, code)
    assert len(names(kube)) == 5
