"""Behind Traefik, over TLS and under a path, both as a proxy that strips the path and as one that does not."""

import contextlib
import json
from urllib.parse import urljoin, urlsplit

import pytest
import urllib3
from django.conf import settings
from playwright.sync_api import expect

from koordui.accounts import tokens
from koordui.audit.models import AuditEntry
from koordui.cli.address import Address
from koordui.cli.supervisor import commands
from koordui.sandbox import programs
from koordui.sandbox.certificates import self_signed
from koordui.sandbox.processes import Child, free_ports, stop
from tests import people
from tests.browsing import Visits
from tests.builders import pod, quota
from tests.noderesources.machines import add_node
from tests.operations import remote

PREFIX = "/tools/koordui"
PASSWORD = "a long pass phrase"


class Site:
    def __init__(self, folder, strips):
        port, inner = free_ports(2)
        self.origin, self.web = f"https://localhost:{port}", Address("127.0.0.1", inner)
        self.url = self.origin + PREFIX
        certificate, key = self_signed(folder, "proxy")
        # Another address of this machine, to tell the client from the proxy.
        self.pool = urllib3.PoolManager(ca_certs=certificate, source_address=("127.0.0.2", 0))
        router = {"rule": f"PathPrefix(`{PREFIX}`)", "service": "web", "tls": {}, "middlewares": ["strip"][:strips]}
        routes = {
            "routers": {"web": {name: value for name, value in router.items() if value != []}},
            "middlewares": {"strip": {"stripPrefix": {"prefixes": [PREFIX]}}},
            "services": {"web": {"loadBalancer": {"servers": [{"url": f"http://{self.web}"}]}}},
        }
        tls = {"certificates": [{"certFile": str(certificate), "keyFile": str(key)}]}
        (folder / "routes.yml").write_text(json.dumps({"http": routes, "tls": tls}))
        options = [f"--entrypoints.tls.address=127.0.0.1:{port}", f"--providers.file.filename={folder}/routes.yml"]
        proxy = [
            programs.find("traefik"),
            "--global.checknewversion=false",
            "--global.sendanonymoususage=false",
            *options,
        ]
        environment = settings.ENVIRONMENT | {"KOORDUI_URL": self.url, "KOORDUI_TRUSTED_PROXIES": "1"}
        self.children = Child(commands(str(self.web))["web"], env=environment), Child(proxy, folder / "proxy.log")

    def answers(self):
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return self.pool.request("GET", f"{self.url}/healthz", retries=False).status == 200


@pytest.fixture(scope="module", params=[True, False], ids=["stripped", "whole"])
def site(request, running_stack, tmp_path_factory):
    made = Site(tmp_path_factory.mktemp("proxy"), request.param)
    try:
        made.children[1].wait_until(made.answers)
        yield made
    finally:
        stop(made.children, grace=0)


@pytest.fixture
def owner(stack, kube):
    add_node(kube, "a")
    kube.create(quota("team", min=1, max=10))
    kube.create(quota("other", min=1, max=10))
    kube.create(pod("waiting", requests=30, quota="team"))
    stack.settle()
    return people.user("admin", "admin", password=PASSWORD)


def test_someone_signs_in_edits_and_never_leaves_the_path(site, owner, kube, browser):
    with contextlib.closing(Visits(browser, site.url)) as visit:
        page = visit(ignore_https_errors=True)
        editor = f"{site.url}{people.PAGES}/quotas/team/edit/"
        page.goto(editor.rstrip("/"))
        page.fill("[name=login]", "admin")
        page.fill("[name=password]", PASSWORD)
        page.keyboard.press("Enter")
        page.wait_for_url(editor)
        page.get_by_label("cpu min").fill("2")
        expect(page.locator("#review")).to_contain_text("min.cpu")
        page.click("#save")
        page.wait_for_url(lambda url: "/edit/" not in url)
        assert kube.get("ElasticQuota", "team", "default")["spec"]["min"] == {"cpu": "2"}

        menu = page.locator("nav a[href]").evaluate_all("links => links.map(link => link.href)")
        for url in {site.url, f"{site.url}/api/docs/", f"{site.url}{people.PAGES}/nodes/a/", page.url, *menu}:
            assert page.goto(url).status == 200, url
            targets = page.locator("a[href], form[action]").evaluate_all(
                "all => all.map(e => new URL(e.getAttribute('href') ?? e.getAttribute('action'), location).href)"
            )
            assert not [t for t in targets if t.startswith(site.origin) and not t.startswith(site.url)], url
        assert {(cookie["path"].rstrip("/")) for cookie in page.context.cookies()} == {PREFIX}
        assert all(cookie["secure"] for cookie in page.context.cookies() if cookie["name"] != "koordui_cluster")

        unsigned = page.request.patch(f"{site.url}{people.API}/quotas/team/", data={"min": {"cpu": 3}})
        assert (unsigned.status, "CSRF" in unsigned.text()) == (403, True)
        assert not visit.faults


def test_rest_links_lead_through_the_proxy_and_the_history_has_the_client(site, owner):
    send = remote.client(site.url + people.API, tokens.issue(owner, "tests"), site.pool)
    following = send("GET", "/quotas/?limit=1").json()["next"]
    assert following.startswith(f"{site.url}{people.API}/quotas/?")
    assert send("GET", following).json()["results"]
    created = send("POST", "/quotas/", {"name": "new", "namespace": "default", "max": {"cpu": 1}})
    assert send("GET", urljoin(site.url, created.headers["Location"])).json()["name"] == "new"
    assert AuditEntry.objects.get(action="quota.create", actor="admin").address == "127.0.0.2"
    schema = send("GET", f"{site.url}/api/schema/", headers={"Accept": "application/json"}).json()
    assert schema["servers"] == [{"url": PREFIX}] and "/api/v1/clusters/" in schema["paths"]


def test_plain_http_is_redirected_but_for_the_probe(site):
    assert site.web.health() == 200
    answer = urllib3.request("GET", f"http://{site.web}/sign-in/", redirect=False)
    assert urlsplit(answer.headers["Location"])[:3] == (*urlsplit(site.url)[:2], f"{PREFIX}/sign-in/")
