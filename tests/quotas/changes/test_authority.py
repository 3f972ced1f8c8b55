"""What the editor of the subtree `dept` can do, cannot do, and never learns."""

import pytest

from koordui.accounts.models import Grant, Role
from koordui.audit.models import AuditEntry
from koordui.changes.models import Change
from quotas.engine import records
from tests import people
from tests.builders import node, pod, quota
from tests.people import API
from tests.quotas.changes.helpers import QUOTAS, admit_only, change, codes, cpu, create, delete, names, update

pytestmark = pytest.mark.usefixtures("org")
CHILD = {"parent": "dept", "max": {"cpu": 5}}


@pytest.fixture
def lead_user(org):
    return people.user("dept-lead", "editor", quota="dept")


@pytest.fixture
def lead(lead_user):
    return people.rest(lead_user)


def assert_forbidden(client, cases):
    for field, *operations in cases:
        answer = change(client, *operations, query="confirm=true")
        assert answer.status_code == 403, (operations, answer.json())
        assert field in [refused_field for _, refused_field in codes(answer)], (operations, answer.json())
    assert not Change.objects.filter(source="api").exists()


def test_they_divide_their_quota_and_may_give_some_of_it_up(kube, lead):
    for operations in [
        [update("ads", min={"cpu": 5}), update("search", min={"cpu": 35}, shared_weight={"cpu": 999})],
        [create("unit", is_parent=True, **CHILD), create("crew", parent="unit", max={"cpu": 5})],
        [update("ads", namespaces=[]), update("crew", namespaces=["ads-prod"])],
        [update("ads", parent="unit", min=None)],
        [update("dept", min={"cpu": 39}, max={"cpu": 59}, shared_weight={"cpu": 1}, budgets={"A100": 1})],
        [delete("unit", recursive=True)],
    ]:
        answer = change(lead, *operations)
        assert answer.status_code == 201, answer.json()
    assert (cpu(kube, "search"), names(kube)) == ("35", {"holding", "secret", "dept", "search"})


def test_they_cannot_get_their_own_quota_more(stack, kube, lead):
    annotations = {records.SHARED_WEIGHT: '{"cpu":"10"}', records.BUDGETS: '{"A100":"4"}'}
    kube.patch("ElasticQuota", "dept", {"metadata": {"annotations": annotations}}, "default")
    stack.settle()
    assert_forbidden(
        lead,
        [
            ("min.cpu", update("dept", min={"cpu": 41})),
            ("max.cpu", update("dept", max={"cpu": 61})),
            ("max.cpu", update("dept", max=None, min=None)),
            ("shared_weight.cpu", update("dept", shared_weight={"cpu": 11})),
            ("shared_weight.cpu", update("dept", shared_weight=None)),
            ("shared_weight.cpu", update("dept", shared_weight={"cpu": 0})),
            ("budgets.A100", update("dept", budgets={"A100": 5})),
            ("budgets.A100", update("dept", budgets=None)),
            ("allow_lent", update("dept", allow_lent=False)),
            (f"annotations.{records.ADMISSION}", update("dept", annotations={records.ADMISSION: '{"cpu":"99"}'})),
            ("", delete("dept", recursive=True)),
            ("parent", update("dept", parent=None)),
            ("namespace", update("dept", namespace="ads-prod")),
        ],
    )


@pytest.mark.parametrize("viewed", ["secret", ""])
def test_they_cannot_move_anything_in_or_out(stack, kube, cluster, lead_user, lead, viewed):
    kube.create(quota("second", max=5, is_parent=True))
    kube.create(quota("orphan", max=5, parent="missing"))
    stack.settle()
    Grant.objects.create(user=lead_user, role=Role.EDITOR, cluster=cluster, quota="second")
    Grant.objects.create(user=lead_user, role=Role.VIEWER, cluster=cluster, quota=viewed)
    assert_forbidden(
        lead,
        [
            ("parent", update("search", parent=None)),
            ("parent", update("search", parent="holding")),
            ("parent", update("search", parent="second", min=None)),
            ("parent", update("secret", parent="dept", min=None)),
            ("", update("secret", min={"cpu": 1})),
            ("parent" if viewed else "", create("top", max={"cpu": 1})),
            ("name", create(records.DEFAULT, **CHILD)),
            ("name", create("missing", is_parent=True, **CHILD)),
            ("name", create("holding", is_parent=True, **CHILD)),
        ],
    )


def test_they_cannot_capture_pods_or_let_their_own_escape(stack, kube, cluster, lead):
    kube.create(pod("own", requests=1, namespace="ads-prod"))
    kube.create(pod("stray", requests=1, namespace="spare", quota="unborn"))
    stack.settle()
    cluster.update(overrides={"ElasticQuotaEnableUpdateResourceKey": True})
    assert_forbidden(
        lead,
        [
            ("namespaces", update("search", namespaces=["spare"])),
            ("namespaces", update("dept", namespaces=["vault-prod"])),
            ("name", create("vault-prod", namespace="vault-prod", **CHILD)),
            ("name", create("default", **CHILD)),
            ("name", create("unborn", **CHILD)),
            ("namespace", create("lodger", namespace="kube-system", **CHILD)),
            ("", update("ads", namespaces=[])),
            ("", delete("ads")),
            ("max.cpu", update("ads", max=None, min=None)),
        ],
    )


def test_they_cannot_use_escape_labels(stack, kube, lead):
    kube.patch("ElasticQuota", "search", {"metadata": {"labels": {records.ALLOW_FORCE_UPDATE: "true"}}}, "default")
    stack.settle()
    keys = (records.ALLOW_FORCE_UPDATE, records.IS_ROOT, records.TREE_ID, records.PROFILE, records.IGNORE_DEFAULT_TREE)
    cases = [(f"labels.{key}", update(name, labels={key: "true"})) for key in keys for name in ("ads", "dept")]
    cases += [(f"labels.{key}", create("new", labels={key: "true"}, **CHILD)) for key in keys]
    assert_forbidden(lead, [*cases, ("min", update("search", min={"cpu": 50}))])


def test_they_propose_what_they_can_see_and_a_hidden_quota_is_like_none(kube, lead, api):
    assert lead.patch(f"{QUOTAS}secret/", {}).status_code == lead.delete(f"{QUOTAS}secret/").status_code == 404
    under = [lead.patch(f"{QUOTAS}ads/?dry_run=true", {"parent": parent}).json() for parent in ("secret", "absent")]
    assert under[0] == under[1]

    proposed = lead.patch(f"{QUOTAS}dept/?propose=true", {"min": {"cpu": 43}})
    assert (proposed.status_code, cpu(kube, "dept")) == (202, "40")
    assert api.post(f"{proposed['Location']}approve/").status_code == 200
    assert cpu(kube, "dept") == "43"


def test_no_answer_has_a_name_or_figure_of_a_hidden_quota(stack, kube, lead, api):
    kube.create(pod("ours", requests=60, namespace="ads-prod"))
    kube.create(pod("theirs", requests=47, namespace="vault-prod", node="n1"))
    stack.settle()

    def dry_run(*operations):
        answer = change(lead, *operations, query="dry_run=true").json()
        said = str({key: value for key, value in answer.items() if key != "operations"})
        assert not [word for word in ("secret", "holding", "theirs", "47", "37", "80") if word in said], said
        return answer

    for operation in (
        update("dept", min={"cpu": 44}),
        update("dept", max={"cpu": 101}),
        update("dept", shared_weight={"cpu": 9000}),
        update("ads", namespaces=["vault-prod"]),
        create("vault-prod", namespace="vault-prod", **CHILD),
    ):
        answer = dry_run(operation)
        assert (answer["needs_approval"], answer["preview"], answer["harms"]) == (True, {"quota": None}, [])
        assert [warning["code"] for warning in answer["warnings"]] == ["preview_withheld"]

    assert change(api, update("ads", max={"cpu": 45}), update("dept", shared_weight={"cpu": 9000})).status_code == 201
    squeeze = dry_run(update("ads", max={"cpu": 60}))
    assert [(harm["code"], harm["object"]) for harm in squeeze["harms"]] == [("under_use", "")]
    assert {moved["name"] for moved in squeeze["preview"]["quota"]["quotas"]} == {"dept", "ads"}


def test_no_answer_depends_on_a_quota_that_they_cannot_see(stack, kube, cluster):
    viewer = people.rest(people.user("leaf-viewer", "viewer", quota="search"))
    probes = [update("search", parent=parent, min={"cpu": 1}) for parent in ("holding", "secret", "absent")]
    probes += [update("search", **{side: {"cpu": cpu}}) for side in ("min", "max") for cpu in (21, 45, 99)]
    probes += [update("search", max={"memory": "1Gi"}), update("search", namespaces=["vault-prod"])]
    asks = [{"pod": pod("new", requests=cpu, quota="search")} for cpu in (51, 61, 99, 101, 1000)]

    def answers():
        edits = [change(viewer, probe, query="dry_run=true").json() for probe in probes]
        verdicts = [viewer.post(f"{API}/admission/", ask).json() for ask in asks]
        return edits, verdicts

    before = answers()
    assert before[0][0] == before[0][1] == before[0][2]
    wider = {"spec": {"min": {"cpu": "75"}, "max": {"cpu": "700"}}}
    for name in ("holding", "dept"):
        kube.patch("ElasticQuota", name, wider, "default")
    kube.patch("ElasticQuota", "secret", {"metadata": {"annotations": None}}, "default")
    stack.settle()
    assert answers() == before

    def without_nodes(edits, verdicts):
        """Whether pods start depends on the nodes' room, and so does the advice. Nothing else may."""
        return edits, [verdict | dict.fromkeys(("start", "advice", "remedy")) for verdict in verdicts]

    kube.create(node("n2", allocatable=5000))
    stack.settle()
    assert without_nodes(*answers()) == without_nodes(*before)


def test_their_own_error_reads_the_same_whatever_other_quotas_are_called(stack, kube, lead):
    for name in ("memory", "cpu", "min"):
        kube.create(quota(name, max=1))
    stack.settle()
    errors = change(lead, update("search", max={"cpu": 9})).json()["errors"]
    assert [error["message"] for error in errors] == ["The cpu min of search (10) is above its max (9)."]


def test_a_withheld_refusal_stays_withheld_when_the_quota_that_it_names_is_gone(stack, kube, lead, api):
    admit_only(kube, "object.metadata.name != 'search'", "That would clash with secret.")
    number = change(lead, update("search", min={"cpu": 11})).json()["change"]
    kube.delete("ElasticQuota", "secret", "default")
    stack.settle()
    for path in (f"{API}/changes/{number}/", f"/api/v1/audit/?change={number}"):
        assert ("secret" in lead.get(path).text, "secret" in api.get(path).text) == (False, True)


def test_they_cannot_turn_lending_off_through_a_child(stack, kube, lead):
    keeper = create("keeper", allow_lent=False, min={"cpu": 5}, **CHILD)
    assert_forbidden(lead, [("allow_lent", update("ads", allow_lent=False)), ("allow_lent", keeper)])

    kube.patch("ElasticQuota", "ads", {"metadata": {"labels": {records.ALLOW_LENT: "false"}}}, "default")
    stack.settle()
    assert_forbidden(lead, [("allow_lent", update("ads", min={"cpu": 21}))])
    assert change(lead, update("ads", min={"cpu": 15}), keeper).status_code == 201


def test_export_and_prune_reach_only_their_subtree(kube, lead):
    exported = lead.get(f"{API}/export/", headers={"Accept": "application/json"}).json()
    assert [item["metadata"]["name"] for item in exported["items"]] == ["dept", "ads", "search"]

    exported["items"].pop()
    assert lead.post(f"{API}/import/?prune=true", exported).status_code == 200
    assert names(kube) == {"holding", "secret", "dept", "ads"}
    assert AuditEntry.objects.get(actor="dept-lead").scope == "/holding/dept/search/"
