"""Setting destinations and one's own choices, in REST and on the pages."""

import subprocess
import sys

import pytest
from django.apps import apps
from django.test import override_settings
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from koordui.notifications.models import Destination
from koordui.sandbox.processes import free_ports
from tests import people
from tests.browsing import assert_accessible
from tests.builders import node, quota
from tests.notifications.scene import DESTINATIONS, HOOK, OWN, SECRET, deliver, mail_server, subscriber, webhook
from tests.notifications.servers import HttpServer, serving
from tests.quotas.changes.helpers import change, codes, update
from tests.settings import ENVIRONMENT
from tests.stack import eventually


def test_a_secret_is_in_no_response_page_table_or_log(api, admin, http, caplog):
    pages, url = people.session(admin), http.url + HOOK
    body = {"name": "hook", "kind": "webhook", "url": url, "secret": SECRET}
    responses = [api.post(f"{DESTINATIONS}?dry_run=true", body)]
    responses += [api.post(DESTINATIONS, body, headers={"Idempotency-Key": "a"}) for _ in range(2)]
    hook = Destination.objects.get()
    http.status = 500
    responses += [
        api.post(DESTINATIONS, body),
        api.patch(f"{DESTINATIONS}{hook.pk}/", {"url": f"ftp://{HOOK}", "secret": SECRET}),
        api.patch(f"{DESTINATIONS}{hook.pk}/", {"url": url, "secret": SECRET}),
        pages.post(hook.get_absolute_url(), {"url": url, "secret": SECRET, "name": ""}),
        api.post(f"{DESTINATIONS}{hook.pk}/test/"),
    ]
    assert [response.status_code for response in responses] == [200, 201, 201, 409, 400, 200, 200, 202]
    deliver()
    responses += [pages.get(path) for path in (DESTINATIONS, hook.get_absolute_url(), "/access/destinations/")]
    assert all("The server returned 500." in response.text for response in responses[-3:])
    tables = [list(model.objects.values()) for model in apps.get_models()]
    everything = "".join([str(tables), caplog.text, *(response.text for response in responses)])
    assert "hush" not in everything and SECRET[6:] not in everything
    actions = AuditEntry.objects.filter(object="destination hook").order_by("pk").values_list("action", flat=True)
    assert list(actions) == ["destination.create", "destination.update", "destination.test"]


def test_an_edit_keeps_the_secret_and_another_key_cannot_read_it(api, http):
    hook = webhook(api, http)
    path = f"{DESTINATIONS}{hook.pk}/"
    assert api.patch(path, {"name": "renamed", "cluster": "test"}).json()["cluster"] == "test"
    assert api.patch(path, {"cluster": None}).json()["cluster"] is None
    api.post(f"{path}test/")
    deliver()
    assert [payload["type"] for payload in http.take()] == ["test"]
    api.post(f"{path}test/")
    with override_settings(SECRET_KEY="another"):
        deliver()
    assert "Enter the URL again" in api.get(path).json()["error"] and not http.take()


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"kind": "webhook", "url": "http://localhost/"}, "secret"),
        ({"kind": "webhook", "url": "http://me:hush@localhost/", "secret": SECRET}, "url"),
        ({"kind": "slack"}, "url"),
        ({"kind": "slack", "secret": "hush"}, "secret"),
        ({"kind": "smtp", "url": "smtp://me@localhost", "secret": "hush"}, "url"),
        ({"kind": "smtp", "url": "smtps://me:hush@localhost"}, "url"),
        ({"kind": "smtp", "url": "smtp://localhost", "address": "a@example.com\nBcc: b@example.com"}, "address"),
        ({"kind": "smtp", "url": "smtp://localhost", "domains": ["no domain"]}, "domains"),
        ({"kind": "email", "address": "a@example.com"}, "address"),
        ({"kind": "email", "quota": "ads"}, "cluster"),
        ({"kind": "email", "cluster": "test", "quota": "missing"}, "quota"),
    ],
)
def test_bad_input_names_its_field(api, fields, field):
    response = api.post(DESTINATIONS, {"name": "new"} | fields)
    assert codes(response) == [("invalid", field)] and "hush" not in response.text


@pytest.mark.parametrize(
    ("url", "notes"), [("", ["have no links"]), ("http://127.0.0.1:8000", ["cannot open"]), ("https://example.com", [])]
)
def test_the_list_says_when_links_will_not_work(admin, settings, url, notes):
    settings.LINK_URL = url
    text = people.session(admin).get("/access/destinations/").text
    assert [note for note in ("have no links", "cannot open") if note in text] == notes


def test_people_can_use_only_the_domains_that_an_admin_allows(api, smtp):
    own = people.rest(people.user("lead", "viewer"))
    assert "admin must first" in own.patch(OWN, {"address": "lead@example.com"}).json()["detail"]
    mail_server(api, smtp)
    assert own.post(f"{OWN}test/").status_code == 409
    for address in ("lead@example.org", "lead@notexample.com", "lead%example.org@example.com", ""):
        assert codes(own.patch(OWN, {"address": address, "events": ["loan.stuck"]})) == [("invalid", "address")]
    assert own.patch(OWN, {"address": "lead@Example.com"}).status_code == 200
    assert own.post(f"{OWN}test/").json()["waiting"] == 1
    deliver()
    assert "This is a test" in smtp.take()["lead"]
    assert own.patch(OWN, {"address": "", "events": []}).status_code == 200


def test_from_the_browser_and_past_destinations_that_hang(stack, kube, admin, api, visit, http, smtp):
    kube.create(node("n1", allocatable=10))
    kube.create(quota("ads", min=1, max=10))
    stack.settle()
    page = visit(admin)
    page.goto("/access/destinations/")
    page.get_by_label("Add Webhook").click()
    for label, text in {"Name": "Team bot", "URL": http.url, "Signing secret": SECRET, "Quota": "ads"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Cluster", exact=True).select_option("test")
    assert_accessible(page)
    page.get_by_role("button", name="Save").click()
    page.get_by_label("Send a test to Team bot").click()
    expect(page.get_by_role("row", name="Team bot")).to_contain_text("Delivered")
    assert [payload["type"] for payload in http.take()] == ["test"]

    mail_server(api, smtp)
    page = visit(people.user("lead", "editor", quota="ads"))
    page.goto("/notifications/")
    page.get_by_label("Your e-mail address").fill("lead@example.com")
    page.get_by_label("an approval that I may give").check()
    page.get_by_role("button", name="Save").click()
    page.get_by_role("button", name="Send a test").click()
    expect(page.locator("#result")).to_contain_text("Delivered")
    assert_accessible(page)
    smtp.take()

    with serving(HttpServer()) as hanging:
        hanging.may_answer.clear()
        try:
            # They are more than the worker has threads.
            for number in range(8):
                webhook(api, hanging, f"hangs {number}")
            author = people.rest(subscriber("author", "viewer"))
            change(author, update("ads", max={"cpu": 9}), query="propose=true")
            eventually(lambda: len(hanging.received) == 8 and http.received and smtp.received)
            assert not Destination.objects.exclude(error="").exists()
        finally:
            Destination.objects.all().delete()
            hanging.may_answer.set()
    assert "waits for approval" in smtp.take()["lead"]


@pytest.mark.parametrize("public", ["", "https://console.example.com/koordui"])
def test_links_begin_with_the_public_address_or_else_with_the_one_of_up(tmp_path, public):
    script = (
        "import sys, pathlib; from koordui.cli import address, supervisor\n"
        "with supervisor.supervising(pathlib.Path(sys.argv[1]), address.Address('127.0.0.1', int(sys.argv[2]))):\n"
        "    from koordui import settings; print(settings.LINK_URL)"
    )
    port = free_ports()[0]
    command = [sys.executable, "-c", script, str(tmp_path), str(port)]
    printed = subprocess.check_output(command, env=ENVIRONMENT | {"KOORDUI_URL": public}, text=True)
    assert printed.strip() == (public or f"http://127.0.0.1:{port}")
