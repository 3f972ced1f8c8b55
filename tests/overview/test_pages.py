import re

import pytest
from playwright.sync_api import expect

from tests import builders, people
from tests.browsing import assert_accessible
from tests.people import PAGES


@pytest.fixture
def objects(mirror):
    mirror.create(builders.node("alpha-node", allocatable=100))
    for name in ("alpha-team", "beta-team"):
        mirror.create(builders.quota(name, min=4, max=20))
        mirror.create(builders.pod(f"{name}-pod", requests=10, quota=name, node="alpha-node"))
    mirror.settle()


def test_a_finding_appears_in_place_and_leads_to_its_cause(objects, kube, admin, visit):
    page = visit(admin)
    page.goto("/")
    expect(page.locator("#beside")).to_contain_text("20 cores of 100 cores")
    link = page.get_by_role("link", name="All changes")
    link.focus()

    kube.patch("ElasticQuota", "beta-team", {"spec": {"max": {"cpu": "5"}}}, "default")

    finding = page.locator("#findings li").filter(has_text="beta-team")
    expect(finding).to_contain_text("runtime")
    expect(link).to_be_focused()
    assert_accessible(page)
    finding.get_by_role("link").first.click()
    expect(page.locator("main")).to_contain_text("beta-team")


def test_slash_searches_and_the_keyboard_follows_a_hit(objects, admin, visit):
    page = visit(admin)
    page.goto(f"{PAGES}/changes/")

    page.keyboard.press("/")
    page.keyboard.type("Alpha")
    expect(page.locator("#hits a")).to_contain_text(["alpha-team", "alpha-node", "default/alpha-team-pod"])
    assert_accessible(page)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")

    expect(page).to_have_url(re.compile("/quotas/alpha-team/$"))


def test_a_subtree_user_finds_only_their_own(objects):
    lead = people.session(people.user("beta-lead", "viewer", quota="beta-team"))

    found = lead.get(f"{PAGES}/search/?q=a").text

    assert "default/beta-team-pod" in found
    assert "alpha-team" not in found
    assert "/nodes/" not in found


def test_a_banner_says_when_the_cluster_is_unreachable(objects, stack, admin, visit):
    page = visit(admin)
    page.goto(f"{PAGES}/")
    try:
        stack.plane.api_server.stop()
        expect(page.locator("#banners")).to_contain_text("Cannot reach the API server")
    finally:
        stack.plane.api_server.start()
    expect(page.locator("#banners .note")).to_have_count(0, timeout=60_000)


def test_the_theme_follows_the_system_until_it_is_chosen_and_plotly_waits_for_a_chart(objects, admin, visit):
    page = visit(admin, color_scheme="dark")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{PAGES}/changes/")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert_accessible(page)

    page.get_by_role("button", name="Switch between light and dark").click()
    page.reload()

    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    assert not any("plotly" in url for url in requested)
    with page.expect_response(lambda response: "plotly" in response.url) as plotly:
        page.goto(f"{PAGES}/nodes/")
    assert plotly.value.headers["content-encoding"] == "gzip"
    assert "immutable" in plotly.value.headers["cache-control"]


def test_plotly_is_downloaded_while_the_user_signs_in(objects, visit):
    people.user("ada", "viewer", password="a long password")
    page = visit()
    page.goto(f"{PAGES}/nodes/")
    page.wait_for_function("() => window.Plotly")
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password").fill("a long password")
    page.get_by_role("button", name="Sign in").click()

    expect(page.locator(".chart .main-svg").first).to_be_visible()
    entries = page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.toJSON())")
    assert [entry["transferSize"] for entry in entries if "plotly" in entry["name"]] == [0]


def test_a_long_user_name_leaves_room_for_the_search_box(stack, visit):
    user = people.user("a-very-long-user-name.with.a.domain@engineering.subsidiary.example.com", "viewer")
    page = visit(user, viewport={"width": 1280, "height": 720})
    page.goto(f"{PAGES}/changes/")
    assert page.locator(".top .search").bounding_box()["width"] >= 200
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_long_names_leave_room_for_a_finding_and_for_search_results(stack, kube, admin, visit):
    quota, node = "machine-learning-platform-recommendations-training-europe-west4", "highmem-gpu-pool-" * 3 + "x9z8"
    kube.create(builders.node(node, allocatable=100))
    kube.create(builders.quota(quota, max=5))
    kube.create(builders.pod(f"{quota}-0", requests=10, quota=quota, node=node))
    stack.settle()
    page = visit(admin, viewport={"width": 1280, "height": 800})

    page.goto(f"{PAGES}/")
    assert page.locator("#findings li p").first.bounding_box()["width"] > 300
    page.goto(f"{PAGES}/search/?q=machine")
    assert page.locator(".scroll").evaluate_all("all => all.map(box => box.scrollWidth - box.clientWidth)") == [0, 0]
