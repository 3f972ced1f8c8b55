"""Service accounts, and the time for which a provider user's tokens outlast their sign-in."""

from datetime import timedelta

from allauth.socialaccount.models import SocialAccount
from django.contrib.auth.models import User
from django.utils import timezone
from playwright.sync_api import expect
from rest_framework.test import APIClient

from koordui.audit.models import AuditEntry
from tests import people
from tests.browsing import assert_accessible
from tests.stack import CLUSTER

USERS, TOKENS, ROBOT = "/api/v1/users/", "/api/v1/tokens/", "serviceaccount:deploy"


def bearer(text):
    return APIClient(headers={"Authorization": f"Bearer {text}"})


def test_the_tokens_of_a_provider_user_work_only_soon_after_a_sign_in(mirror, settings):
    settings.OIDC_TOKEN_DAYS = 3
    remote = people.user("remote")
    SocialAccount.objects.create(user=remote, provider="https://id.example", uid="1")
    theirs, local = people.rest(remote), people.rest(people.user("local"))

    User.objects.update(last_login=timezone.now() - timedelta(days=2))
    assert theirs.get(TOKENS).status_code == 200
    User.objects.update(last_login=timezone.now() - timedelta(days=4))
    refused = theirs.get(TOKENS)
    assert (refused.status_code, refused.json()["errors"][0]["code"]) == (401, "sign_in_again")
    assert "3 days" in refused.json()["detail"]
    assert local.get(TOKENS).status_code == 200

    assert "work for 3 days" in people.session(remote).get("/tokens/").text
    assert theirs.get(TOKENS).status_code == 200


def test_a_service_account_acts_with_its_roles_and_the_tokens_that_an_admin_makes(api):
    account = api.post(USERS, {"username": "deploy", "service_account": True}).json()
    assert (account["username"], account["service_account"], "password" in account) == (ROBOT, True, False)
    made = api.post(TOKENS, {"user": ROBOT, "name": "pipeline"}).json()
    robot = bearer(made["token"])
    assert (made["user"], robot.get(f"{people.API}/").status_code) == (ROBOT, 404)

    api.post("/api/v1/grants/", {"user": ROBOT, "role": "admin", "cluster": CLUSTER})
    assert robot.patch(f"{people.API}/", {"frozen": True}, format="json").status_code == 200
    assert AuditEntry.objects.values_list("actor", "token").get(action="cluster.update") == (ROBOT, "pipeline")
    assert robot.post(TOKENS, {"name": "copy"}, format="json").status_code == 403
    assert api.delete(f"{TOKENS}{made['id']}/").status_code == 204
    assert robot.get(TOKENS).status_code == 401


def test_a_service_account_never_has_a_password(api):
    assert api.post(USERS, {"username": ROBOT, "password": "a long enough one"}).status_code == 400
    assert api.post(USERS, {"username": "x" * 150, "service_account": True}).status_code == 400
    assert api.post(USERS, {"username": ROBOT}).json()["service_account"]
    assert api.post(f"{USERS}{ROBOT}/password/").json()["errors"][0]["code"] == "service_account"
    assert not User.objects.get(username=ROBOT).has_usable_password()


def test_nobody_else_gets_a_token_of_another_user(api, cluster):
    api.post(USERS, {"username": ROBOT})
    owner = people.user("owner", "admin", cluster=cluster)

    assert people.rest(owner).post(TOKENS, {"user": ROBOT, "name": "mine"}).status_code == 403
    assert (
        people.session(owner).post(f"/access/users/{ROBOT}/", {"do": "token", "name": "a", "days": 1}).status_code
        == 403
    )
    assert api.post(TOKENS, {"user": "owner", "name": "theirs"}).json()["errors"][0]["field"] == "user"


def test_an_admin_manages_a_service_account_in_the_console(visit, admin):
    page = visit(admin)
    page.goto("/access/")
    page.get_by_label("Username").fill("deploy")
    page.get_by_label("Service account").check()
    page.get_by_role("button", name="Create user").click()
    expect(page.get_by_role("heading", name=ROBOT, exact=True)).to_be_visible()
    expect(page.get_by_role("button", name="Reset password")).to_have_count(0)

    page.get_by_label("Name", exact=True).fill("pipeline")
    page.get_by_role("button", name="Create token").click()
    robot = bearer(page.locator("#secret").inner_text())
    assert robot.get(TOKENS).json()["results"][0]["user"] == ROBOT
    assert_accessible(page)

    page.get_by_role("button", name="Revoke pipeline").click()
    page.get_by_role("dialog").get_by_role("button", name="Revoke").click()
    expect(page.get_by_text("Token pipeline is revoked.")).to_be_visible()
    expect(page.get_by_role("heading", name=ROBOT, exact=True)).to_be_visible()
    assert robot.get(TOKENS).status_code == 401
