from datetime import timedelta

from django.core.cache import cache
from django.db.models import F
from django.test import Client

from koordui.accounts import adapter, login_throttle
from koordui.accounts.models import LoginAttempt
from koordui.audit.models import AuditEntry
from tests import people

PASSWORD = "correct horse battery"


def sign_in(name, password, address="192.0.2.1", client=None):
    return (client or Client()).post("/sign-in/", {"login": name, "password": password}, REMOTE_ADDR=address)


def history():
    return list(AuditEntry.objects.order_by("id").values_list("actor", "action", "object", "outcome"))


def test_signing_in_and_out_is_recorded_but_never_what_was_typed(mirror):
    people.user("viewer", password=PASSWORD)
    client = Client()

    assert "is wrong" in sign_in(PASSWORD, "viewer").text
    assert "is wrong" in sign_in("Viewer", "a wrong guess").text
    assert sign_in("viewer", PASSWORD, client=client).status_code == 302
    client.post("/sign-out/")

    assert client.get("/tokens/").url == "/sign-in/?next=/tokens/"
    assert history() == [
        ("(anonymous)", "user.sign_in", "", "failed"),
        ("(anonymous)", "user.sign_in", "viewer", "failed"),
        ("viewer", "user.sign_in", "viewer", "applied"),
        ("viewer", "user.sign_out", "viewer", "applied"),
    ]
    stored = str([*AuditEntry.objects.values(), *LoginAttempt.objects.values()])
    assert PASSWORD not in stored and "guess" not in stored and "192.0.2.1" in stored


def test_guessing_is_throttled_whatever_happens_to_redis(stack):
    people.user("viewer", password=PASSWORD)
    for _ in range(login_throttle.PER_NAME_AND_ADDRESS):
        sign_in("viewer", "a wrong guess")
    cache.clear()
    stack.redis.stop()
    try:
        assert "Too many failed attempts. Try again in 10 min." in sign_in("VIEWER", PASSWORD).text
        assert sign_in("viewer", PASSWORD, "192.0.2.2").status_code == 302
    finally:
        stack.redis.start()
    LoginAttempt.objects.update(time=F("time") - timedelta(minutes=10))
    assert sign_in("viewer", PASSWORD).status_code == 302


def test_many_addresses_or_many_names_are_throttled_too(mirror, monkeypatch):
    monkeypatch.setattr(login_throttle, "PER_NAME", 2)
    monkeypatch.setattr(login_throttle, "PER_ADDRESS", 2)

    assert ["Too many" in sign_in("viewer", "x", f"192.0.2.{n}").text for n in range(3)] == [False, False, True]
    assert ["Too many" in sign_in(f"user-{n}", "x", "192.0.2.9").text for n in range(3)] == [False, False, True]


def test_failures_cannot_flood_the_history(mirror, monkeypatch):
    monkeypatch.setattr(adapter, "FAILURES_A_DAY", 2)
    for number in range(4):
        sign_in(f"user-{number}", "x", f"192.0.2.{number}")

    assert AuditEntry.objects.count() == 2
    assert "No more than 2" in AuditEntry.objects.latest("id").detail


def test_a_deactivated_user_is_told_only_with_the_right_password(api):
    viewer = people.user("viewer", password=PASSWORD)
    session, script = people.session(viewer), people.rest(viewer)
    api.patch("/api/v1/users/viewer/", {"is_active": False})

    assert "is wrong" in sign_in("viewer", "a wrong guess").text
    refused = sign_in("viewer", PASSWORD)
    assert (refused.status_code, "Account deactivated" in refused.text) == (403, True)
    assert (session.get("/tokens/").status_code, script.get("/api/v1/tokens/").status_code) == (302, 401)


def test_changing_ones_password_ends_only_the_other_sessions(mirror):
    viewer = people.user("viewer", password=PASSWORD)
    here, elsewhere = people.session(viewer), people.session(viewer)

    def change(current, new, again=None):
        return here.post("/account/", {"current": current, "password": new, "again": again or new})

    assert "not your current password" in change("a wrong guess", "another long one").text
    assert "too short" in change(PASSWORD, "brief").text
    assert "differ" in change(PASSWORD, "another long one", "another lung one").text
    assert change(PASSWORD, "another long one").status_code == 302
    assert (here.get("/account/").status_code, elsewhere.get("/account/").status_code) == (200, 302)
    assert history() == [("viewer", "user.password", "viewer", "applied")]
    assert sign_in("viewer", "another long one").status_code == 302


def test_there_is_no_sign_up_or_mail_flow(mirror):
    client = Client()
    assert "sign up" not in client.get("/sign-in/").text.lower()
    for path in ("/accounts/signup/", "/accounts/password/reset/", "/admin/"):
        assert client.get(path).status_code == 404
    assert client.post("/sign-in/oidc/").status_code == 404
