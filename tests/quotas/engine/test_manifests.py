import json

import pytest
import yaml

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.manifests import MAX_UPLOAD_BYTES, read_manifests
from koordui.core.problems import Invalid
from quotas.engine import records
from quotas.engine.manifests import export_manifests, export_yaml, import_change
from quotas.engine.plan import plan_change
from quotas.engine.records import DEFAULT, ELASTIC_QUOTA
from quotas.engine.tree import built_in_quotas
from tests import builders
from tests.quotas.engine.changes import NO_PODS, PLAIN, group, leaf, stored

QUOTAS = built_in_quotas(KoordinatorConfig()) + stored(
    {
        "a-team": leaf("y", cpu="1e1", memory=4, namespaces=["x"], labels={records.TREE_ID: "089"}),
        "y": group(cpu=20, memory="4.5", labels={records.TREE_ID: "089"}),
    }
)


def imported(text, prune=False):
    return import_change(QUOTAS, read_manifests(text.encode(), "q.yaml", MAX_UPLOAD_BYTES), PLAIN.manager, prune=prune)


@pytest.mark.parametrize("text", [export_yaml(QUOTAS), json.dumps(export_manifests(QUOTAS))], ids=["yaml", "json"])
def test_importing_an_export_changes_nothing(text):
    assert imported(text, prune=True) == {}


def test_importing_the_same_file_again_changes_nothing():
    top = builders.quota("top", max="4.5", is_parent=True, labels={records.TREE_ID: "1"})
    manifests = read_manifests(json.dumps([builders.quota("a", max=1, parent="top"), top]).encode(), "q", 10_000)
    created = plan_change([], import_change([], manifests, PLAIN.manager, prune=False), NO_PODS, PLAIN).quotas
    assert len(created) == 2
    assert import_change(created, manifests, PLAIN.manager, prune=True) == {}


def test_an_export_has_parents_first_and_only_quotas_that_can_be_edited():
    assert [manifest["metadata"]["name"] for manifest in yaml.safe_load_all(export_yaml(QUOTAS))] == [
        DEFAULT,
        "y",
        "a-team",
    ]


def test_text_that_kubectl_would_read_as_a_number_or_boolean_is_quoted():
    assert all(text in export_yaml(QUOTAS) for text in ('name: "y"', '"089"', '"1e1"'))


def test_an_export_has_nothing_of_the_scheduler():
    clean = builders.quota("a", min=1, max=2, parent="b", weight=3)
    live = builders.quota("a", min=1, max=2, parent="b", weight=3) | {"status": {"used": {"cpu": "1"}}}
    live["metadata"]["annotations"]["quota.scheduling.koordinator.sh/runtime"] = '{"cpu":"1"}'
    live["metadata"]["uid"] = "1"
    assert export_manifests([ELASTIC_QUOTA.read(live)]) == [clean]


def test_import_deletes_only_when_asked_and_never_a_built_in():
    text = json.dumps(builders.quota("new", max=1))
    assert list(imported(text)) == ["new"]
    assert [name for name, spec in imported(text, prune=True).items() if spec is None] == ["quotas/a-team", "quotas/y"]


@pytest.mark.parametrize(
    ("manifests", "expected"),
    [
        ([builders.quota("a") | {"spec": {"Max": {"cpu": 1}}}], "spec.Max: There is no such field. Write max."),
        ([builders.quota("a") | {"max": {"cpu": 1}}], "Check its spelling and its indentation"),
        ([builders.quota("a", max=1), builders.quota("a", max=2)], "has different values for this quota"),
        ([builders.quota("a"), builders.quota("a", namespace="b")], "in two namespaces"),
    ],
)
def test_an_ambiguous_import_is_refused(manifests, expected):
    with pytest.raises(Invalid, match=expected):
        imported(json.dumps(manifests))
