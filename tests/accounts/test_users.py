import re

import pytest
from django.contrib.auth.models import Group, User

from koordui.accounts.access import Access
from koordui.accounts.models import Grant, Role
from koordui.audit.models import AuditEntry
from tests import builders, people
from tests.stack import CLUSTER

USERS, GROUPS, GRANTS = (f"/api/v1/{name}/" for name in ("users", "groups", "grants"))


def code(response):
    return response.status_code, response.json()["errors"][0]["code"]


def test_a_users_whole_life_is_in_the_history_without_secrets(cluster, api):
    group = api.post(GROUPS, {"name": "/org/platform"}).json()
    first = api.post(USERS, {"username": "editor"}).json()["password"]
    assert User.objects.get(username="editor").check_password(first)
    api.post(GRANTS, {"group": "/org/platform", "role": "viewer", "cluster": CLUSTER})
    api.post(GRANTS, {"group": "/org/platform", "role": "editor", "cluster": CLUSTER})
    assert api.patch(f"{USERS}editor/", {"groups": ["/org/platform"]}).json()["groups"] == ["/org/platform"]
    assert Access(User.objects.get(username="editor")).has(Role.EDITOR, cluster)
    assert api.post(f"{USERS}editor/password/", {"password": "another long one"}).json() == {}
    assert User.objects.get(username="editor").check_password("another long one")
    assert api.delete(f"{GROUPS}{group['id']}/").status_code == api.delete(f"{USERS}editor/").status_code == 204

    entries = {entry.action: entry for entry in AuditEntry.objects.filter(actor="admin").order_by("id")}
    assert list(entries) == [
        *("group.create", "user.create", "grant.create", "grant.update", "user.update", "user.password"),
        *("grant.delete", "group.delete", "user.delete"),
    ]
    assert (entries["grant.update"].before["role"], entries["grant.update"].after["role"]) == ("viewer", "editor")
    assert (entries["user.update"].before["groups"], entries["user.update"].after["groups"]) == ([], ["/org/platform"])
    stored = str(list(AuditEntry.objects.values()))
    assert not any(secret in stored for secret in (first, "another long one", "pbkdf2"))


def test_bad_input_is_refused_with_its_cause(api, tree):
    assert code(api.post(USERS, {"username": "ADMIN"})) == (409, "duplicate")
    assert code(api.post(USERS, {"username": "(koordui)"})) == (400, "invalid")
    assert code(api.post(USERS, {"username": "editor", "password": "1234567890"})) == (400, "weak_password")
    assert code(api.post(USERS, {"username": "editor", "groups": ["none"]})) == (400, "does_not_exist")
    assert code(api.post(GRANTS, {"role": "viewer"})) == (400, "invalid")
    grant = {"user": "admin", "role": "viewer"}
    assert code(api.post(GRANTS, grant | {"cluster": CLUSTER, "qouta": "dept"})) == (400, "unknown_field")
    assert code(api.post(GRANTS, grant | {"cluster": CLUSTER, "quota": ""})) == (400, "blank")
    for wrong in ({"user": "nobody"}, {"cluster": "none"}, {"quota": "dept"}, {"cluster": CLUSTER, "quota": "none"}):
        assert code(api.post(GRANTS, grant | wrong)) == (400, "unknown")
    assert (User.objects.count(), Grant.objects.count()) == (1, 1)


def test_the_last_admin_cannot_be_removed_in_any_way(api, admin):
    people.user("spare", "admin")
    api.patch(f"{USERS}spare/", {"is_active": False})
    direct = f"{GRANTS}{admin.grants.get().pk}/"
    before = AuditEntry.objects.count()

    for refused in (
        api.delete(f"{USERS}admin/"),
        api.patch(f"{USERS}admin/", {"is_active": False}),
        api.delete(direct),
        api.post(GRANTS, {"user": "admin", "role": "viewer"}),
    ):
        assert code(refused) == (409, "last_admin")
    assert "leave nobody" in people.session(admin).post("/access/users/admin/", {"do": "delete"}, follow=True).text
    assert AuditEntry.objects.count() == before

    group = api.post(GROUPS, {"name": "admins"}).json()
    api.post(GRANTS, {"group": "admins", "role": "admin"})
    api.patch(f"{USERS}admin/", {"groups": ["admins"]})
    assert api.delete(direct).status_code == 204
    assert code(api.patch(f"{USERS}admin/", {"groups": []})) == (409, "last_admin")
    assert code(api.delete(f"{GROUPS}{group['id']}/")) == (409, "last_admin")


def test_an_admin_grants_only_where_they_are_admin(cluster, admin, tree):
    owner = people.rest(people.user("owner", "admin", cluster=cluster))
    lead = people.rest(people.user("dept-lead", "admin", quota="dept"))
    editor = people.rest(people.user("editor", "editor"))
    people.user("member")

    def give(client, **where):
        return client.post(GRANTS, {"user": "member", "role": "admin", **where})

    assert give(editor, cluster=CLUSTER).status_code == give(owner).status_code == 403
    assert give(lead, cluster=CLUSTER).status_code == 403
    hidden, missing = (give(lead, cluster=CLUSTER, quota=quota).text for quota in ("other", "none"))
    assert hidden.replace("other", "none") == missing
    assert give(lead, cluster=CLUSTER, quota="team").status_code == 201
    outside = give(owner, cluster=CLUSTER, quota="other").json()

    assert [grant["quota"] for grant in lead.get(GRANTS).json()["results"]] == ["dept", "team"]
    assert [grant["quota"] for grant in owner.get(GRANTS).json()["results"]] == [None, "dept", "team", "other"]
    assert lead.delete(f"{GRANTS}{outside['id']}/").status_code == 404
    assert owner.delete(f"{GRANTS}{admin.grants.get().pk}/").status_code == 404
    assert owner.delete(f"{GRANTS}{outside['id']}/").status_code == 204
    assert owner.get(USERS).status_code == owner.get(GROUPS).status_code == 403


def test_a_subtree_admins_grant_does_not_follow_a_name_out_of_the_subtree(mirror, cluster, tree):
    lead, member = people.user("dept-lead", "admin", quota="dept"), people.user("member")
    people.rest(lead).post(GRANTS, {"user": "member", "role": "editor", "cluster": CLUSTER, "quota": "team"})
    assert Access(member).subtrees(Role.EDITOR, cluster) == {"team"}

    mirror.delete("ElasticQuota", "team", "default")
    mirror.create(builders.quota("team", max={"cpu": "10"}))
    mirror.settle()
    assert not Access(member).has(Role.VIEWER, cluster, "/team/")


@pytest.mark.parametrize(
    ("lapse", "why"), [({"replaced": True}, "replaced by another"), ({"within": "hush"}, "has left the subtree")]
)
def test_the_home_page_says_why_a_role_has_lapsed_and_names_no_quota(mirror, lapse, why):
    client = people.session(people.user("lead", "editor", quota="hush-team"))
    Grant.objects.update(**lapse)
    text = client.get("/").text
    assert "Your role has lapsed" in text
    assert why in text
    assert "hush" not in text
    Grant.objects.all().delete()
    assert "You have no role yet" in client.get("/").text


@pytest.mark.parametrize(
    ("page", "endpoint", "query", "count"),
    [
        ("/access/", USERS, "search=ann lee", 1),
        ("/access/", USERS, "search=ann&ordering=-username", 2),
        ("/access/groups/", GROUPS, "search=ops eu", 1),
        ("/access/roles/", GRANTS, "user=ann", 1),
        ("/access/roles/", GRANTS, f"cluster={CLUSTER}&ordering=-role", 2),
        ("/access/roles/", GRANTS, "quota=team", 1),
        ("/access/tokens/", "/api/v1/tokens/", "user=ann", 1),
        ("/access/tokens/", "/api/v1/tokens/", "search=ann tests&ordering=id", 2),
    ],
)
def test_a_query_string_lists_the_same_rows_on_a_page_as_in_rest(cluster, admin, api, page, endpoint, query, count):
    people.rest(people.user("ann", "viewer", cluster=cluster))
    people.rest(people.user("ann.lee", "editor", quota="team"))
    Group.objects.bulk_create([Group(name="eu-ops"), Group(name="us-ops")])
    user_ids = dict(User.objects.values_list("username", "pk"))

    on_page = re.findall(r'<tr id="\w+-(\d+)"', people.session(admin).get(f"{page}?{query}").text)
    in_rest = [row.get("id") or user_ids[row["username"]] for row in api.get(f"{endpoint}?{query}").json()["results"]]
    assert list(map(int, on_page)) == in_rest
    assert len(in_rest) == count


def test_the_list_of_users_marks_a_role_whose_quota_left_the_granting_subtree(admin):
    people.user("member", "editor", quota="team")
    assert "Lapsed" not in people.session(admin).get("/access/").text
    Grant.objects.filter(quota="team").update(within="dept")
    assert "Lapsed" in people.session(admin).get("/access/").text
