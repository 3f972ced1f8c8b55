"""After a quota fix is saved, the user is back on the workload's page, which shows whether it worked."""

import html
import re
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect

from koordui.changes.models import Change
from quotas.models import PendingWorkload
from tests import people
from tests.browsing import assert_accessible
from tests.builders import pod
from tests.people import PAGES
from tests.quotas.changes.helpers import cpu
from tests.quotas.scene import KOORD

WORKLOAD_PAGE = f"{PAGES}/pending/workload/"


@pytest.fixture
def page_url(stack, kube, org):
    """A pod of 55 cores waits in ads, whose max is 50."""
    kube.create(pod("big", requests=55, namespace="ads-prod", spec=KOORD))
    stack.settle()
    return PendingWorkload.objects.get().get_absolute_url()


def editor_link(client, page_url):
    return html.unescape(re.search(r'href="([^"]+/adjust/[^"]+)"', client.get(page_url).text)[1])


def test_the_page_follows_a_fix_until_the_pod_has_started(kube, visit, admin, page_url):
    page = visit(admin, viewport={"width": 390, "height": 800})
    page.goto(page_url)
    expect(page).to_have_url(re.compile(f"{WORKLOAD_PAGE}.*pods=big"))
    assert_accessible(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.get_by_role("link", name="Preview it in the editor").click()
    page.dblclick("#save")
    # On a busy machine the change is still in progress, so its own page comes first.
    page.wait_for_url(re.compile("/pending/workload/|/changes/"))
    if "/changes/" in page.url:
        page.get_by_role("link", name="See whether it starts").click()
    expect(page.locator("#workload")).to_contain_text("waiting for the scheduler's next attempt")
    expect(page.locator("#fix")).to_contain_text(f"Change {Change.objects.get(source='console').pk} was applied.")

    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "big"}, "target": {"name": "n1"}}
    kube.request("POST", "/api/v1/namespaces/ads-prod/pods/big/binding", binding)
    expect(page.locator("#followed h2")).to_have_text("Its pod has been scheduled")
    kube.patch_status("Pod", "big", {"phase": "Running"}, "ads-prod")
    expect(page.locator("#followed h2")).to_have_text("Its pod has started")
    assert_accessible(page)


def test_the_way_back_survives_an_approval_and_says_what_still_blocks(stack, kube, admin, page_url):
    author, approver = people.session(people.user("author", "viewer")), people.session(admin)
    editor_url = editor_link(author, page_url)
    base = html.unescape(re.search(r'name="base" value="([^"]*)"', author.get(editor_url).text)[1])
    author.post(editor_url, {"base": base, "ads max.cpu": "52", "propose": "true"}, format="multipart")
    proposal = Change.objects.get(source="console")
    back = f"{proposal.return_url}&change={proposal.pk}"
    assert html.escape(back) in author.get(proposal.get_absolute_url()).text
    assert "is waiting for approval" in author.get(back).text
    lead = people.session(people.user("lead", "viewer", quota="dept"))
    assert WORKLOAD_PAGE not in lead.get(proposal.get_absolute_url()).text

    approved = approver.post(f"{proposal.get_absolute_url()}decide/", {"decision": "approve"}, format="multipart")
    stack.settle()
    assert cpu(kube, "ads", "max") == "52"
    assert approved.url in (back, proposal.get_absolute_url())
    assert "was applied, but 1 pod is still blocked." in author.get(back).text


@pytest.mark.parametrize("workload", ["https://example.org/", "namespace=//example.org&name=%0D%0Ax&change=7"])
def test_the_way_back_can_only_be_a_workloads_page(mirror, admin, workload):
    query = urlencode({"suggest": "{}", "workload": workload})
    page = people.session(admin).get(f"{PAGES}/quotas/-/adjust/?{query}").text
    cancel = urlsplit(html.unescape(re.search(r'href="([^"]*)" data-discard', page)[1]))
    assert (cancel.netloc, cancel.path) == ("", WORKLOAD_PAGE if "name=" in workload else f"{PAGES}/quotas/")
    assert "change=" not in cancel.query
