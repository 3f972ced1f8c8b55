import os
import subprocess
import sys

import pytest
from django.conf import settings
from django.test import Client

from tests import people


def manage(folder, *arguments, **variables):
    environment = settings.ENVIRONMENT | {"KOORDUI_DATA_DIR": str(folder), "DATABASE_URL": ""} | variables
    command = [sys.executable, settings.PACKAGE_DIR.parent / "manage.py", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, umask=0o022)


def test_no_script_may_be_inline_or_from_elsewhere(admin):
    for response in (Client().get("/sign-in/"), *map(people.session(admin).get, ("/audit/", "/api/docs/", "/none"))):
        policy = dict(directive.split(maxsplit=1) for directive in response["Content-Security-Policy"].split("; "))
        assert policy.get("script-src", policy["default-src"]) == "'self'"
        assert policy["frame-ancestors"] == "'none'"


def test_pages_and_session_rest_need_the_csrf_token(admin):
    client = Client(enforce_csrf_checks=True)
    assert client.post("/sign-in/", {"login": "admin", "password": "x"}).status_code == 403
    client.force_login(admin)
    client.get("/tokens/")
    proof = {"X-CSRFToken": client.cookies[settings.CSRF_COOKIE_NAME].value}

    def post(**headers):
        page = client.post("/tokens/", {"name": "page", "days": 1}, headers=headers)
        rest = client.post("/api/v1/tokens/", {"name": "rest"}, "application/json", headers=headers)
        return page.status_code, rest.status_code

    assert post() == post(**proof, Origin="https://elsewhere.example") == (403, 403)
    assert not admin.tokens.exists()
    assert post(**proof) == (200, 201)


def test_the_api_reference_needs_a_sign_in(api):
    assert Client().get("/api/schema/").status_code == 401
    assert Client().get("/api/docs/").url == "/sign-in/?next=/api/docs/"
    assert api.get("/api/schema/").status_code == api.get("/api/docs/").status_code == 200


_SIGN_IN = """
from django.core.management import call_command
from django.test import Client
from koordui import bootstrap
bootstrap.collect_static()
call_command("migrate", verbosity=0)
bootstrap.create_admin()
client = Client(headers={"Host": "console.example", "X-Forwarded-Proto": "https"})
print(client.post("/sign-in/", {"login": "admin", "password": "correct horse battery"}).cookies)
"""


@pytest.mark.system
def test_behind_tls_cookies_are_secure_and_the_deployment_check_is_clean(tmp_path):
    production = {"KOORDUI_URL": "https://console.example", "KOORDUI_ADMIN_PASSWORD": "correct horse battery"}
    tmp_path.chmod(0o755)

    check = manage(tmp_path, "check", "--deploy", "--fail-level", "WARNING", **production)
    assert check.returncode == 0, check.stderr
    signed_in = manage(tmp_path, "shell", "-v0", "-c", _SIGN_IN, **production)
    cookies = {line.split()[1].partition("=")[0]: line for line in signed_in.stdout.splitlines()}
    assert "Secure" in cookies["koordui_csrf"], signed_in.stderr
    assert all(flag in cookies["koordui_session"] for flag in ("Secure", "HttpOnly", "SameSite=Lax"))
    assert [os.stat(tmp_path / name).st_mode & 0o077 for name in ("secret-key", "koordui.sqlite3")] == [0, 0]
