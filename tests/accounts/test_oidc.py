"""A second web server on the stack's database signs people in through an OpenID provider on loopback."""

import base64
import re
import sys
from types import SimpleNamespace
from urllib.parse import unquote_plus

import pytest
import requests
from django.conf import settings
from django.contrib.auth.models import User
from oidc_provider_mock import run_server_in_thread

from koordui.audit.models import AuditEntry
from koordui.cli.supervisor import commands
from koordui.sandbox.processes import Child, free_ports, stop
from tests import people
from tests.stack import CLUSTER

SECRET = "a+b/c=:%41 é"


def read_basic_credentials(patch, decode):
    """Dex decodes them, and some providers do not."""

    def read(headers):
        credentials = base64.b64decode(headers["Authorization"].split()[1]).decode()
        return tuple(map(decode, credentials.split(":", 1)))

    patch.setattr(sys.modules["authlib.oauth2.rfc6749.authenticate_client"], "extract_basic_authorization", read)


@pytest.fixture(scope="module")
def sso(running_stack):
    with pytest.MonkeyPatch.context() as patch, run_server_in_thread(require_client_registration=True) as provider:
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        issuer, address = f"http://127.0.0.1:{provider.server_port}", f"127.0.0.1:{free_ports()[0]}"
        registration = {"redirect_uris": [f"http://{address}/sign-in/oidc/callback/"]}
        registration["token_endpoint_auth_method"] = "client_secret_basic"
        client = requests.post(f"{issuer}/oauth2/clients", json=registration).json()
        # The provider cannot be told which secret to issue.
        patch.setattr("oidc_provider_mock._storage.Client.check_client_secret", lambda _, given: given == SECRET)
        read_basic_credentials(patch, unquote_plus)
        environment = {
            "KOORDUI_OIDC_ISSUER": issuer,
            "KOORDUI_OIDC_CLIENT_ID": client["client_id"],
            "KOORDUI_OIDC_CLIENT_SECRET": SECRET,
            "KOORDUI_OIDC_GROUPS_CLAIM": "teams",
            "KOORDUI_OIDC_LABEL": "Company sign-in",
        }
        web = Child(commands(address)["web"], env=settings.ENVIRONMENT | environment, cwd=settings.PACKAGE_DIR.parent)

        def ready():
            try:
                return requests.get(f"http://{address}/sign-in/")
            except requests.ConnectionError:
                return False

        try:
            web.wait_until(ready)
            yield SimpleNamespace(issuer=issuer, url=f"http://{address}")
        finally:
            stop([web], grace=0)


def sign_in(sso, subject, *, browser=None, start=None, answer=None, **claims):
    """The page where a browser ends up."""
    browser = browser or requests.Session()
    requests.put(f"{sso.issuer}/users/{subject}", json=claims).raise_for_status()
    assert "Company sign-in" in requests.get(f"{sso.url}/sign-in/").text
    browser.get(f"{sso.url}/sign-in/")
    form = {"csrfmiddlewaretoken": browser.cookies["koordui_csrf"], "next": "/account/"} | (start or {})
    prompt = browser.post(f"{sso.url}/sign-in/oidc/", form)
    return browser.post(prompt.url, answer or {"sub": subject})


def signed_in_as(page):
    return re.search(r'aria-label="Account of ([^"]+)"', page.text)[1]


def test_groups_bring_roles_and_take_them_away(sso, api):
    api.post("/api/v1/groups/", {"name": "platform"})
    api.post("/api/v1/grants/", {"group": "platform", "role": "editor", "cluster": CLUSTER})

    first = sign_in(sso, "s1", preferred_username="operator", teams=["strangers"], groups=["platform"])
    assert (signed_in_as(first), first.url, "No role yet" in first.text) == ("operator", f"{sso.url}/account/", True)
    assert "To group platform" in sign_in(sso, "s1", preferred_username="renamed", teams=["platform"]).text
    assert "No role yet" in sign_in(sso, "s1").text

    changes = AuditEntry.objects.filter(action="user.update", actor="(identity provider)").order_by("id")
    assert [(entry.object, entry.after["groups"]) for entry in changes] == [
        ("operator", ["platform"]),
        ("operator", []),
    ]
    assert AuditEntry.objects.filter(action="user.sign_in", actor="operator").count() == 3
    assert api.patch("/api/v1/users/operator/", {"groups": ["platform"]}).json()["errors"][0]["code"] == "managed"
    assert api.post("/api/v1/users/operator/password/").json()["errors"][0]["code"] == "managed"


def test_a_local_account_is_never_taken_over(sso, admin):
    User.objects.update(email="admin@example.com")
    twin = sign_in(sso, "s1", preferred_username="Admin", email="admin@example.com", email_verified=True)
    assert (signed_in_as(twin), "No role yet" in twin.text) == ("Admin-2", True)
    assert signed_in_as(sign_in(sso, "s2", preferred_username="(koordui)")) == "koordui"

    browser = requests.Session()
    browser.cookies.set("koordui_session", people.session(admin).cookies["koordui_session"].value, domain="127.0.0.1")
    browser.get(f"{sso.url}/account/")
    assert signed_in_as(sign_in(sso, "s3", browser=browser, start={"process": "connect"})) == "s3"
    assert not admin.socialaccount_set.exists()


def test_a_failed_sign_in_says_why(sso, api):
    sign_in(sso, "s1", preferred_username="operator")
    api.patch("/api/v1/users/operator/", {"is_active": False})

    inactive = sign_in(sso, "s1")
    assert (inactive.status_code, "Account deactivated" in inactive.text) == (403, True)
    assert "Sign-in failed" in sign_in(sso, "s2", answer={"action": "deny"}).text
    assert "has expired" in requests.get(f"{sso.url}/sign-in/oidc/callback/?code=x&state=y").text


def test_an_admin_through_the_providers_group_is_not_the_last_admin(sso, api):
    api.post("/api/v1/groups/", {"name": "platform"})
    api.post("/api/v1/grants/", {"group": "platform", "role": "admin"})
    assert "Users and roles" in sign_in(sso, "s1", teams="platform").text

    assert api.delete("/api/v1/users/admin/").status_code == 409


@pytest.mark.parametrize(("decode", "status"), [(unquote_plus, 200), (str, 200), (str.upper, 502)])
def test_a_secret_with_reserved_characters_works_whether_or_not_the_provider_decodes_it(
    sso, stack, monkeypatch, decode, status
):
    read_basic_credentials(monkeypatch, decode)
    assert sign_in(sso, "s1").status_code == status
    assert User.objects.filter(username="s1").exists() == (status == 200)


def test_groups_that_the_provider_withholds_are_neither_removed_nor_trusted(sso, api):
    overage = {"_claim_names": {"teams": "src1"}, "_claim_sources": {"src1": {"endpoint": f"{sso.issuer}/groups"}}}
    api.post("/api/v1/groups/", {"name": "platform"})
    newcomer = sign_in(sso, "s1", **overage)
    assert signed_in_as(newcomer) == "s1" and "only the roles that were granted to you" in newcomer.text

    sign_in(sso, "s1", teams=["platform"])
    last_login, browser = User.objects.get(username="s1").last_login, requests.Session()
    refused = sign_in(sso, "s1", browser=browser, **overage)
    assert refused.status_code == 403 and "only the groups that are assigned to the application" in refused.text
    assert "/sign-in/" in browser.get(f"{sso.url}/account/").url
    user = User.objects.get(username="s1")
    assert ([group.name for group in user.groups.all()], user.last_login) == (["platform"], last_login)
    reported = AuditEntry.objects.filter(object="s1", outcome="failed", detail__contains="did not send the list")
    assert sorted(entry.action for entry in reported) == ["user.sign_in", "user.update"]
