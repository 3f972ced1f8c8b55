"""Forms that are sent twice, to the real web server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from html import unescape

import pytest
import requests
from django.contrib.auth.models import Group, User
from django.utils import timezone
from playwright.sync_api import expect

from koordui.accounts.models import Grant, Token
from koordui.audit.actors import Actor
from koordui.audit.models import AuditEntry
from koordui.changes.models import Change
from koordui.web import idempotency
from koordui.web.errors import RequestRefused
from koordui.web.models import IdempotentRequest
from koordui.web.tasks import expire_responses
from tests import people
from tests.stack import eventually


class Page:
    """One rendering of a page, whose forms can be sent any number of times."""

    def __init__(self, stack, user, path):
        self.url, self.browser = stack.url, requests.Session()
        session = people.session(user).cookies["koordui_session"].value
        self.browser.cookies.set("koordui_session", session, domain="127.0.0.1")
        self.open(path)

    def open(self, path):
        self.path, text = path, self.browser.get(self.url + path).text
        hidden = re.findall(r'<input type="hidden" name="(csrfmiddlewaretoken|base)" value="([^"]*)"', text)
        self.hidden = {name: unescape(value) for name, value in hidden}

    def send(self, path=None, **fields):
        return self.browser.post(self.url + (path or self.path), self.hidden | fields)

    def click_twice(self, path=None, **fields):
        """Neither request has the cookies that the other is given."""

        def send(_):
            browser = requests.Session()
            browser.cookies.update(self.browser.cookies)
            return browser.post(self.url + (path or self.path), self.hidden | fields)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(send, range(2)))


def secret(answer):
    return re.search(r'id="secret">([^<]+)', answer.text)[1]


def test_a_token_is_made_once_and_its_text_is_not_stored(stack, admin):
    page = Page(stack, admin, "/tokens/")
    answers = [*page.click_twice(name="ci", days=1), page.send(name="ci", days=1)]

    [text] = set(map(secret, answers))
    assert Token.objects.count() == 1
    assert text not in str(list(IdempotentRequest.objects.values()))
    page.open("/tokens/")
    assert secret(page.send(name="ci", days=1)) != text


def test_a_generated_password_is_the_one_that_works(stack, admin):
    page = Page(stack, admin, "/access/")
    [first] = set(map(secret, page.click_twice(username="new")))
    assert User.objects.get(username="new").check_password(first)

    for name in ("new", "admin"):
        page.open(f"/access/users/{name}/")
        answers = page.click_twice(do="password")
        [reset] = set(map(secret, answers))
        assert User.objects.get(username=name).check_password(reset)
    # A reset of one's own password replaces the session, and either answer keeps the user signed in.
    for answer in answers:
        assert requests.get(f"{stack.url}/access/", cookies=answer.cookies, allow_redirects=False).status_code == 200


def test_the_session_for_a_waiting_repeat_works_as_soon_as_the_response_is_stored(admin, client, monkeypatch):
    save_response, statuses = idempotency.RequestLock.save_response, []

    def save_and_use_session(lock, response, redacted):
        save_response(lock, response, redacted)
        client.cookies["koordui_session"] = json.loads(response)["new_session"]
        statuses.append(client.get("/access/").status_code)

    monkeypatch.setattr(idempotency.RequestLock, "save_response", save_and_use_session)
    people.session(admin).post("/access/users/admin/", {"do": "password", "csrfmiddlewaretoken": "one page"})
    assert statuses == [200]


def test_a_revoke_that_is_sent_twice_says_that_it_was_made(stack, admin):
    grant = Grant.objects.get(user=people.user("viewer", "viewer"))
    page, path = Page(stack, admin, "/access/roles/"), f"/access/roles/{grant.pk}/revoke/"

    for answer in (*page.click_twice(path), page.send(path)):
        assert (answer.status_code, answer.text.count("The role of viewer is revoked.")) == (200, 1)
    assert AuditEntry.objects.filter(action="grant.delete").count() == 1


def test_a_double_click_makes_one_proposal(stack, admin, tree):
    page = Page(stack, admin, f"{people.PAGES}/quotas/other/delete/")
    answers = page.click_twice(propose="1", reason="Unused", expires_at="")

    proposal = Change.objects.get(state="proposed")
    assert {answer.url for answer in answers} == {f"{stack.url}{people.PAGES}/changes/{proposal.pk}/"}


def test_a_form_is_made_again_after_its_opposite(stack, admin, api):
    people.user("viewer")
    page = Page(stack, admin, "/access/users/viewer/")
    for undo in (lambda: page.send(do="activate"), lambda: api.patch("/api/v1/users/viewer/", {"is_active": True})):
        page.send(do="deactivate")
        undo()
        assert User.objects.get(username="viewer").is_active
        page.send(do="deactivate")
        assert not User.objects.get(username="viewer").is_active

    first = secret(page.send("/tokens/", name="ci", days=1))
    page.send(f"/tokens/{Token.objects.get(name='ci').pk}/revoke/")
    assert secret(page.send("/tokens/", name="ci", days=1)) != first


def test_a_form_that_was_refused_can_be_sent_again(stack, admin):
    page = Page(stack, admin, "/access/groups/")
    Group.objects.create(name="platform")
    assert "There already is a group" in page.send(name="platform").text
    Group.objects.all().delete()
    assert "Group platform is created" in page.send(name="platform").text


def test_a_token_is_not_shown_again_by_a_reload_or_by_going_back(visit, admin):
    page = visit(admin)
    page.goto("/tokens/")
    page.get_by_label("Name", exact=True).fill("ci")
    page.get_by_role("button", name="Create token").dblclick()
    expect(page.locator("#secret")).to_contain_text("kui_")
    page.get_by_role("link", name="Audit history").click()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(page.get_by_role("rowheader", name="ci")).to_be_visible()
        assert (page.locator("#secret").count(), Token.objects.count()) == (0, 1)


def grow_old(**age):
    IdempotentRequest.objects.update(created=timezone.now() - timedelta(**age))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/tokens/", {"name": "ci", "days": 1}),
        ("/access/", {"username": "new"}),
        ("/access/users/bob/", {"do": "password"}),
    ],
)
def test_after_five_minutes_a_secret_is_dropped_and_its_form_is_still_not_repeated(stack, admin, path, fields):
    people.user("bob")
    page = Page(stack, admin, path)
    text = secret(page.send(**fields))
    grow_old(minutes=4)
    assert secret(page.send(**fields)) == text
    kept = IdempotentRequest.objects.get()
    Actor("colleague").record("user.update", object="bob")
    entries = AuditEntry.objects.count()

    grow_old(minutes=6)
    again = page.send(**fields).text
    assert "This was already done" in again
    assert text not in again
    assert AuditEntry.objects.count() == entries
    assert kept.response not in str(list(IdempotentRequest.objects.values()))


def test_a_secret_is_dropped_even_if_nobody_sends_anything_more(stack, api):
    def create():
        return api.post("/api/v1/tokens/", {"name": "ci"}, headers={"Idempotency-Key": "a"})

    assert create().json()["token"] == create().json()["token"]
    kept = IdempotentRequest.objects.get().response
    IdempotentRequest.objects.update(created=timezone.now() - timedelta(minutes=6))
    eventually(lambda: kept not in str(list(IdempotentRequest.objects.values())), timeout=60)
    gone = create()
    assert (gone.status_code, gone.json()["errors"][0]["code"]) == (410, "secret_gone")
    assert Token.objects.filter(name="ci").count() == 1


@pytest.mark.parametrize("approving", [False, True])
def test_a_form_whose_server_died_after_storing_the_change_leads_to_that_change(stack, admin, tree, approving):
    path, fields = f"{people.PAGES}/quotas/other/delete/", {"reason": "Unused", "expires_at": ""}
    page = Page(stack, admin, path)
    if approving:
        Page(stack, people.user("viewer", "viewer"), path).send(propose="1", **fields)
        path, fields = (
            f"{people.PAGES}/changes/{Change.objects.get(source='console').pk}/decide/",
            {"decision": "approve"},
        )
    with stack.paused("apply"), ThreadPoolExecutor() as pool:
        lost = pool.submit(page.send, path, **fields)
        change = eventually(lambda: Change.objects.filter(state="queued").first())
        stack.stop("web", grace=0)
        assert isinstance(lost.exception(), requests.ConnectionError)
    stack.start("web")

    def resend():
        with suppress(requests.ConnectionError):
            return page.send(path, **fields).url

    assert eventually(resend) == f"{stack.url}{people.PAGES}/changes/{change.pk}/"
    grow_old(minutes=3)
    assert resend() == f"{stack.url}{people.PAGES}/changes/{change.pk}/"
    assert Change.objects.filter(source="console").count() == 1


def answer(user, key):
    with idempotency.lock_request(user, key, "") as claim:
        if (earlier := claim.response) is None:
            claim.save_response(key.encode())
        return earlier


def test_the_store_keeps_only_the_newest_answers_of_a_user_and_only_for_a_day(admin, monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_PER_USER", 2)
    other = people.user("other")
    assert [answer(other, "a"), *(answer(admin, key) for key in "abcca")] == [None, None, None, None, b"c", None]
    assert answer(other, "a") == b"a"

    monkeypatch.setattr(idempotency, "MAX_BYTES_PER_USER", 1)
    answer(admin, "d")
    assert IdempotentRequest.objects.filter(user=admin).count() == 1
    grow_old(hours=25)
    expire_responses()
    assert (answer(admin, "d"), IdempotentRequest.objects.count()) == (None, 1)


def test_a_write_that_has_no_answer_holds_its_key_until_it_is_abandoned(admin, monkeypatch):
    monkeypatch.setattr(idempotency, "WAIT_SECONDS", 0)
    with idempotency.lock_request(admin, "a", ""):
        with pytest.raises(RequestRefused, match="still in progress"):
            answer(admin, "a")
        IdempotentRequest.objects.update(created=timezone.now() - timedelta(minutes=3))
        assert answer(admin, "a") is None
    assert answer(admin, "a") == b"a"
