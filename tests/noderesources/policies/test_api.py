import json

import pytest

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from koordui.cluster.client import api_for
from koordui.cluster.connection import ApiError
from noderesources.changes.handler import HANDLER
from tests import people
from tests.people import API

POLICIES = f"{API}/node-policies/"
COLOCATION = f"{POLICIES}colocation/"
AMPLIFICATION = f"{POLICIES}amplification/"
ON = {"colocation-config": '{"enable": true}'}
BATCH_CPU = "kubernetes.io/batch-cpu"


def put_text(api, url, text, **options):
    return api.put(url, text, content_type="application/json", **options)


def codes(response, member="errors"):
    return [problem["code"] for problem in response.json()[member]]


def rule(labels, **fields):
    return {"nodeSelector": {"matchLabels": labels}, **fields}


def test_a_write_leaves_the_other_keys_byte_for_byte(api, config):
    others = {"cpu-burst-config": '{ "a" :\t1.50 }\r\n', "notes": "naïve ~/ text", "cpu-normalization-config": "{oops"}
    config.create(ON | others, labels={"team": "platform"})
    document = {"enable": True, "midUnallocatedPercent": 20, "extensions": {"plugin": [1.0, None]}}

    response = api.put(f"{COLOCATION}?reason=more+mid", document)

    assert (response.status_code, response.json()) == (200, document)
    assert config.colocation == document
    assert others.items() <= config.data.items()
    assert config.get()["metadata"]["labels"] == {"team": "platform"}
    assert api.get(COLOCATION)["ETag"] == response["ETag"]
    entry = AuditEntry.objects.get(action="policy.update", actor="admin")
    assert (entry.before, entry.after, entry.reason, entry.outcome) == (
        {"enable": True},
        document,
        "more mid",
        "applied",
    )
    assert Change.objects.filter(source="outside").count() == 1


@pytest.mark.parametrize("exists", [False, True])
def test_the_config_map_or_its_data_is_created_when_missing(api, config, exists):
    if exists:
        config.create({})
    assert api.get(COLOCATION).json() == {}
    assert api.put(COLOCATION, {}).status_code == 200
    assert not Change.objects.exists()

    assert put_text(api, COLOCATION, b'\xef\xbb\xbf{"enable":\ntrue}').status_code == 200
    assert api.put(AMPLIFICATION, {"enable": False}).status_code == 200

    assert config.data == {
        "colocation-config": '{"enable":\ntrue}',
        "resource-amplification-config": '{"enable":false}',
    }


def test_saying_the_same_changes_nothing(api, config):
    config.create({"colocation-config": '{"enable": true, "resourceDiffThreshold": 1, "degradeTimeMinutes": 60}'})
    version = config.get()["metadata"]["resourceVersion"]

    same = put_text(api, COLOCATION, '{"degradeTimeMinutes":60,\n "resourceDiffThreshold":1.0,"enable":true}')
    spoiled = put_text(api, COLOCATION, '{"enable": true, "resourceDiffThreshold": 1, "degradeTimeMinutes": 60.0}')

    assert same.status_code == 200
    assert (spoiled.status_code, spoiled.json()["errors"][0]["field"]) == (400, "degradeTimeMinutes")
    assert config.get()["metadata"]["resourceVersion"] == version


def test_bad_documents_are_refused_with_their_field(api, config):
    config.create(ON)
    bad_selector = json.dumps({"nodeConfigs": [rule({"a b": "c"})]})
    for url, text, code, field in [
        (COLOCATION, "null", "malformed", ""),
        (COLOCATION, "", "malformed", ""),
        (COLOCATION, "[]", "malformed", ""),
        (COLOCATION, b"\xff{}", "malformed", ""),
        (COLOCATION, '{"enable": "true"}', "malformed", "enable"),
        (COLOCATION, '{"enable": true, "midUnallocatedPercent": 101}', "out_of_range", "midUnallocatedPercent"),
        (COLOCATION, '{"enabled": true}', "unknown_field", "enabled"),
        (COLOCATION, '{"cpuCalculatePolicy": "request"}', "unknown_choice", "cpuCalculatePolicy"),
        (COLOCATION, bad_selector, "invalid_selector", "nodeConfigs.0.nodeSelector"),
        (COLOCATION, "[" * 100_000, "too_large", ""),
        (COLOCATION, json.dumps({"extensions": {"a": "x" * 300_000}}), "too_large", ""),
        (
            AMPLIFICATION,
            '{"resourceAmplificationRatio": {"cpu": 0.9}}',
            "out_of_range",
            "resourceAmplificationRatio.cpu",
        ),
    ]:
        response = put_text(api, f"{url}?confirm=true", text)
        assert response.status_code == 400, text[:60]
        assert [(error["code"], error["field"]) for error in response.json()["errors"]] == [(code, field)]
    assert config.data == ON
    assert api.get(f"{POLICIES}other/").status_code == 404


def test_a_dry_run_previews_and_warns(admin, config, nodes):
    config.create(ON)
    rules = [rule({"pool": "big"}, cpuReclaimThresholdPercent=70), rule({"pool": "big"}), rule({"pool": "none"})]
    reader = people.rest(admin, read_only=True)

    response = reader.put(f"{COLOCATION}?dry_run=true", {"enable": True, "nodeConfigs": rules})

    preview = response.json()["preview"]["policy"]
    assert codes(response, "warnings") == ["shadowed_rule", "matches_nothing"]
    assert (preview["before"][BATCH_CPU], preview["after"][BATCH_CPU]) == ("180k", "200k")
    changes = {change["name"]: change["after"]["resources"][BATCH_CPU] for change in preview["changes"]}
    assert changes == {"big-1": "70k", "big-2": "70k"}
    assert reader.put(COLOCATION, {"enable": True, "nodeConfigs": rules}).status_code == 403
    assert config.data == ON


def test_harm_needs_confirming(api, config, nodes):
    config.create(ON)
    tight = {"enable": True, "cpuReclaimThresholdPercent": 40}

    short, off = api.put(COLOCATION, tight), api.put(COLOCATION, {"enable": False})

    assert (short.status_code, codes(short)) == (409, ["below_requested"])
    assert short.json()["preview"]["policy"]["changes"][0]["short"] == {BATCH_CPU: "50k"}
    assert (off.status_code, off.json()["preview"]["policy"]["zeroed"]) == (409, 3)
    assert "GPU" in off.json()["detail"]
    assert config.data == ON
    assert api.put(f"{COLOCATION}?confirm=true", tight).status_code == 200
    assert config.colocation == tight


def test_an_outside_edit_is_recorded_and_makes_an_etag_stale(api, config):
    config.create(ON)
    tag = api.get(COLOCATION)["ETag"]
    config.edit({"colocation-config": '{"enable": true, "degradeTimeMinutes": 5}', "system-config": "{}"})

    assert api.put(COLOCATION, {"enable": True}, headers={"If-Match": tag}).status_code == 412

    entry = AuditEntry.objects.get(action="policy.update")
    assert (entry.actor, entry.source, entry.object) == ("kubectl", "outside", "colocation")
    assert entry.after == {"enable": True, "degradeTimeMinutes": 5}


@pytest.mark.parametrize("name", ["colocation", "amplification"])
def test_a_patch_fails_if_its_key_was_written_meanwhile(cluster, config, name):
    config.create(ON)
    step = Operation("policy", name, None, {"kind": name, "text": "{}"})
    live = HANDLER.fetch(api_for(cluster), cluster, step)
    theirs = {"colocation-config": '{"enable": false}', "resource-amplification-config": '{"enable": true}'}
    config.edit(theirs)

    with pytest.raises(ApiError):
        HANDLER.send(api_for(cluster), cluster, step, live)

    assert config.data == theirs


def test_a_malformed_document_is_shown_repaired_and_reverted_to(api, config):
    broken = '{"enable": true,\r\n  "degradeTimeMinutes": 60.0 }'
    config.create({"colocation-config": broken})

    shown = api.get(COLOCATION)
    assert (shown.status_code, shown.json()["text"], codes(shown)) == (409, broken, ["malformed"])
    assert "degradeTimeMinutes" in api.get(POLICIES).json()["results"][0]["error"]
    assert put_text(api, COLOCATION, broken).status_code == 400

    repair = api.put(COLOCATION, {"enable": True, "degradeTimeMinutes": 60}, headers={"If-Match": shown["ETag"]})
    assert repair.status_code == 200

    revert = f"{API}/changes/{Change.objects.get(source='api').pk}/revert/"
    assert api.post(revert).status_code == 409
    assert api.post(f"{revert}?confirm=true").status_code == 201
    assert config.data == {"colocation-config": broken}


def test_a_revert_keeps_a_later_edit_of_another_field(api, config):
    config.create(ON)
    api.put(COLOCATION, {"enable": True, "midUnallocatedPercent": 20})
    first = Change.objects.get(source="api")
    api.put(COLOCATION, {"enable": True, "midUnallocatedPercent": 20, "degradeTimeMinutes": 5})

    assert api.post(f"{API}/changes/{first.pk}/revert/").status_code == 201

    assert config.colocation == {"enable": True, "degradeTimeMinutes": 5}


def test_an_unread_key_is_listed_and_moved_in_one_change(api, config, nodes):
    ratios = {"enable": True, "resourceAmplificationRatio": {"cpu": 1.5}}
    config.create(ON | {"amplification-config": json.dumps(ratios)})
    listed = {policy["kind"]: policy for policy in api.get(POLICIES).json()["results"]}
    assert listed["amplification"]["unread_keys"] == ["amplification-config"]
    assert (listed["colocation"]["enabled"], listed["colocation"]["nodes"]) == (True, 3)
    assert (listed["colocation"]["agreeing"], listed["colocation"]["rules"]) == (0, 0)
    removal = {"kind": "policy", "name": "unread:amplification-config", "document": None}
    write = {"kind": "policy", "name": "amplification", "document": ratios}

    for wrong, status in [({"revision": "old"}, 409), ({"document": None}, 400), ({"name": "system-config"}, 400)]:
        assert api.post(f"{API}/changes/", {"operations": [write | wrong]}).status_code == status
    write["revision"] = listed["amplification"]["revision"]
    assert api.post(f"{API}/changes/", {"operations": [removal, write]}).status_code == 201

    assert config.data.keys() == {"colocation-config", "resource-amplification-config"}
    assert api.get(AMPLIFICATION).json() == ratios
    assert Change.objects.filter(source="outside").count() == 1


def test_policies_need_a_role_on_the_whole_cluster(config):
    config.create(ON)
    viewer = people.rest(people.user("viewer", "viewer"))
    lead = people.rest(people.user("dept-lead", "admin", quota="dept"))
    document = {"enable": True, "midUnallocatedPercent": 5}

    assert viewer.put(COLOCATION, document).status_code == 403
    assert viewer.put(f"{COLOCATION}?propose=true", document).status_code == 202
    assert {lead.get(POLICIES).status_code, lead.get(COLOCATION).status_code} == {403}
    operations = [{"kind": "policy", "name": "colocation", "document": document}]
    assert lead.post(f"{API}/changes/?dry_run=true", {"operations": operations}).status_code == 403
    assert config.data == ON


def test_a_selector_is_counted(admin, nodes):
    api, url = people.rest(admin, read_only=True), f"{API}/node-selector/"
    others = {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["small"]}]}

    assert api.post(url, others).json() == {"count": 2, "total": 3, "nodes": ["big-1", "big-2"]}
    assert api.post(url, {}).json()["count"] == 3
    for wrong in ({"pool": "big"}, {"matchExpressions": [{"key": "pool", "operator": "Is"}]}):
        assert codes(api.post(url, wrong)) == ["invalid_selector"]
