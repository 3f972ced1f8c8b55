"""An edit changes only what its author changed."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.audit.models import AuditEntry
from koordui.changes.handlers import HANDLERS
from koordui.changes.merge import Merge
from koordui.changes.models import Change
from koordui.changes.operations import Operation
from quotas.engine.records import SHARED_WEIGHT
from tests import people
from tests.people import API
from tests.quotas.changes.helpers import QUOTAS, change, codes, create, delete, update
from tests.stack import eventually

documents = st.fixed_dictionaries({side: st.dictionaries(st.sampled_from("xyz"), st.integers(1, 3)) for side in "ab"})


@settings(derandomize=True)
@given(documents, documents, documents)
def test_each_field_is_the_authors_if_they_edited_it_and_stays_otherwise(base, mine, theirs):
    merged = Merge([base, mine, theirs])
    for side in "ab":
        for key in "xyz":
            was, wanted, now, got = (version[side].get(key) for version in (base, mine, theirs, merged.value))
            assert got == (now if wanted == was else wanted)
            assert (f"{side}.{key}" in merged.conflicts) == (len({was, wanted, now}) == 3)


def test_weights_merge_by_resource_and_a_respelt_quantity_is_no_edit():
    def spec(most, **weights):
        weights = json.dumps({"cpu": "1", "memory": "1"} | weights, separators=(",", ":"))
        return {"namespace": "default", "max": {"memory": most}, "annotations": {SHARED_WEIGHT: weights}}

    operation = Operation("quota", "team", spec("2Gi"), spec("4Gi", cpu="2"))
    rebased, conflicts = HANDLERS["quota"].rebase(operation, spec("2048Mi", memory="3"))
    assert (rebased.after, conflicts) == (spec("4Gi", cpu="2", memory="3"), [])


def test_two_first_edits_of_a_policy_merge():
    mine, theirs = ({"kind": "colocation", "text": text} for text in ('{"enable": true}', '{"degradeTimeMinutes": 5}'))
    rebased, conflicts = HANDLERS["policy"].rebase(Operation("policy", "colocation", None, mine), theirs)
    assert (json.loads(rebased.after["text"]), conflicts) == ({"enable": True, "degradeTimeMinutes": 5}, [])


@pytest.mark.usefixtures("family")
class TestInTheCluster:
    def test_a_proposal_survives_an_edit_of_another_field_but_not_of_its_own(self, api, spec):
        viewer = people.rest(people.user("viewer", "viewer"))
        memory, cpu = (
            viewer.patch(f"{QUOTAS}other/?propose=true", {"max": edit})["Location"]
            for edit in ({"memory": "8Gi"}, {"cpu": 40})
        )
        assert api.patch(f"{QUOTAS}other/", {"max": {"cpu": 30}}).status_code == 200

        assert api.post(f"{memory}approve/").status_code == 200
        assert codes(api.post(f"{cpu}approve/")) == [("conflict", "max.cpu")]
        assert spec("other")["max"] == {"cpu": "30", "memory": "8Gi"}

    def test_patches_of_different_keys_all_land(self, admin, spec):
        keys = {f"example.com/key-{number}": str(number) for number in range(1, 9)}
        clients = [people.rest(admin) for _ in keys]
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda c, key: c.patch(f"{QUOTAS}other/", {"max": {key: keys[key]}}), clients, keys)
            assert {answer.status_code for answer in answers} <= {200, 202}
        eventually(lambda: spec("other")["max"] == {"cpu": "20"} | keys)
        assert Change.objects.filter(source="outside", operations__contains="key-").count() == 0

    def test_of_writers_with_one_etag_and_one_value_exactly_one_wins(self, stack, admin, api):
        headers = {"If-Match": api.get(f"{QUOTAS}other/")["ETag"]}
        clients = [people.rest(admin) for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            with stack.paused("apply"):
                answers = pool.map(lambda c: c.patch(f"{QUOTAS}other/", {"max": {"cpu": 21}}, headers=headers), clients)
                eventually(lambda: Change.objects.filter(state="queued").count() == 4)
            assert sorted(answer.status_code for answer in answers) == [200, 412, 412, 412]

    def test_a_kubectl_edit_of_another_field_stays_when_it_comes_just_before_the_write(
        self, stack, admin, spec, kubectl_edit
    ):
        client = people.rest(admin)
        with ThreadPoolExecutor(1) as pool:
            with stack.paused("apply"):
                answer = pool.submit(change, client, update("other", max={"cpu": 21}))
                eventually(Change.objects.filter(state="queued").exists)
                kubectl_edit("other", min={"cpu": "6"})
            assert answer.result().status_code == 201
        assert spec("other") == {"min": {"cpu": "6"}, "max": {"cpu": "21"}}
        assert client.get(f"{API}/changes/{answer.result().json()['id']}/").json()["operations"][0]["after"]["min"] == {
            "cpu": "6"
        }

    def test_of_identical_writes_only_one_is_recorded_as_written(self, stack, admin):
        clients = [people.rest(admin) for _ in range(4)]
        operations = [update("other", max={"cpu": 21})] * 2 + [create("new", max={"cpu": 1})] * 2
        with ThreadPoolExecutor(4) as pool:
            with stack.paused("apply"):
                answers = pool.map(change, clients, operations)
                eventually(lambda: Change.objects.filter(state="queued").count() == 4)
            assert sorted(answer.status_code for answer in answers) == [201, 201, 201, 409]
        details = AuditEntry.objects.filter(object="other", actor="admin").values_list("detail", flat=True)
        assert sorted(details) == ["", "Another edit had already set these values, so nothing was written."]

    def test_a_write_that_changed_nothing_is_not_made_when_it_is_repeated(self, api, spec):
        for amount, headers in ((20, {"Idempotency-Key": "a"}), (25, {}), (20, {"Idempotency-Key": "a"})):
            assert api.patch(f"{QUOTAS}other/", {"max": {"cpu": amount}}, headers=headers).status_code == 200
        assert spec("other")["max"] == {"cpu": "25"}

    def test_a_member_that_an_operation_would_ignore_is_refused(self, api):
        for operation in (
            create("new") | {"revision": "a"},
            delete("other", fields={"min": {}}),
            update("other") | {"recursive": True},
        ):
            assert codes(change(api, operation)) == [("invalid", "operations")]
