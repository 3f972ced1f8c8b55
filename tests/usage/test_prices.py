from datetime import date
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from koordui.usage import prices, sampling
from koordui.usage.models import Price, PriceList, Sample
from koordui.usage.price_forms import MAX_PRICES
from koordui.usage.running_totals import Levels, current_minute
from tests import builders, people
from tests.browsing import assert_accessible
from tests.people import API, PAGES
from tests.usage.conftest import set_prices

CPU = {"resource": "cpu", "since": "2026-10-01", "price": "0.05"}


def entries():
    return list(AuditEntry.objects.filter(action="prices.update").order_by("pk"))


def posted(revision, *rows, **fields):
    cells = {f"form-{index}-{name}": row[name] for index, row in enumerate(rows) for name in row}
    counts = {"form-TOTAL_FORMS": len(rows), "form-INITIAL_FORMS": 0}
    return {"currency": "EUR", "time_zone": "UTC", "revision": revision, **counts, **cells, **fields}


def test_a_model_has_the_general_price_until_it_has_its_own():
    listed = [
        Price("gpu", model, date(2026, month, 1), Decimal(price))
        for model, month, price in (("", 1, 1), ("", 2, 1), ("H100", 3, 5), ("", 4, 2))
    ]

    def by_month(resource):
        return {day.month: price for day, (price, _) in prices.schedule(listed, resource).items()}

    assert (by_month("gpu:H100"), by_month("gpu:"), by_month("cpu")) == ({1: 1, 3: 5}, {1: 1, 4: 2}, {})


def test_rest_saves_once_audits_and_refuses_a_stale_etag(clock, api):
    etag = api.get(f"{API}/prices/")["ETag"]
    body = {"currency": "eur", "prices": [CPU | {"price": 0.00001, "borrowed_price": "0"}]}

    assert api.patch(f"{API}/prices/?dry_run=true", body).json()["dry_run"]
    assert not PriceList.objects.exists()
    for _ in range(2):
        assert api.patch(f"{API}/prices/?reason=Budget", body).status_code == 200

    assert api.get(f"{API}/prices/").json() == {
        "currency": "EUR",
        "time_zone": "UTC",
        "prices": [CPU | {"model": "", "price": "0.00001", "borrowed_price": "0"}],
    }
    [entry] = entries()
    assert (entry.actor, entry.reason, entry.before["prices"]) == ("admin", "Budget", {})
    assert entry.after["prices"] == {"cpu since 2026-10-01": {"price": "0.00001", "borrowed_price": "0"}}
    assert api.patch(f"{API}/prices/", {"prices": []}, headers={"If-Match": etag}).status_code == 412
    assert people.rest(people.user("editor", "editor")).patch(f"{API}/prices/", {"prices": []}).status_code == 403


def test_a_change_to_a_month_that_has_ended_needs_confirmation(clock, api):
    old = CPU | {"since": "2026-08-15"}
    assert api.patch(f"{API}/prices/", {"currency": "EUR", "prices": [old]}).status_code == 200
    assert api.patch(f"{API}/prices/", {"prices": [old, CPU | {"price": "9"}]}).status_code == 200

    for body in {"prices": [old | {"price": "9"}]}, {"prices": []}, {"currency": "USD"}, {"time_zone": "Asia/Tokyo"}:
        response = api.patch(f"{API}/prices/", body)
        assert (response.status_code, response.json()["harms"][0]["code"]) == (409, "changes_past_statements")
        assert "from August 2026 on" in response.json()["detail"]
        assert ("keep the old prices" in response.json()["detail"]) == ("prices" in body)
    assert api.patch(f"{API}/prices/?confirm=true", {"prices": []}).status_code == 200


def test_a_first_price_for_another_resource_needs_confirmation_if_it_raises_a_past_total(clock, api):
    old, memory = CPU | {"since": "2026-08-15"}, {"resource": "memory", "price": "1", "since": "2026-01-01"}
    api.patch(f"{API}/prices/", {"currency": "EUR", "prices": [old]})

    response = api.patch(f"{API}/prices/", {"prices": [old, memory]})

    assert (response.status_code, "from August 2026 on" in response.json()["detail"]) == (409, True)
    assert api.patch(f"{API}/prices/", {"prices": [old, memory | {"since": "2026-10-01"}]}).status_code == 200


def test_the_page_points_out_a_price_that_matches_no_usage(cluster, clock, api, admin):
    for minute in clock.minute - 1, clock.minute:
        sampling.store(cluster, minute, {"a": Levels("/a/", {"gpu": [1, 0, 1, 1], "gpu:H100": [1, 0, 0, 0]})})
    set_prices(api, *((name, "2026-10-01", "1") for name in ("gpu", "gpu:H100", "gpu:h100")))

    assert people.session(admin).get(f"{PAGES}/usage/prices/").context["unused"] == ["gpu h100"]


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        *(("price", text, "is not a price") for text in ("NaN", "Infinity", "1,50", "1_5", "€2", "٣", "1e999")),
        ("price", -1, "cannot be negative"),
        ("price", "1e9", "must be less than"),
        ("price", "0.0000000001", "at most 9 decimal places"),
        ("price", True, "Not a valid string"),
        ("borrowed_price", "-0", "cannot be negative"),
        ("since", "2026-02-30", "such as 2027-01-31"),
        ("since", "01/02/2026", "such as 2027-01-31"),
        ("since", "0001-01-01", "from 2000 to 2099"),
        ("resource", "CPU", "No pod can request"),
        ("resource", "nvidia.com/gpu", "Write gpu, and not"),
        ("resource", "koordinator.sh/batch-cpu", "Write kubernetes.io/batch-cpu"),
        ("model", "H100", "Only the resource gpu has models"),
        ("cost", "1", "no such field"),
    ],
)
def test_a_bad_price_is_explained(api, field, value, words):
    response = api.patch(f"{API}/prices/", {"currency": "EUR", "prices": [CPU | {field: value}]})

    assert (response.status_code, response.json()["errors"][0]["field"]) == (400, f"prices.0.{field}")
    assert words in response.json()["detail"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prices": [CPU]}, "need a currency"),
        ({"currency": "€"}, "not a currency code"),
        ({"time_zone": "Europe/berlin"}, "Did you mean Europe/Berlin?"),
        ({"currency": "EUR", "prices": [CPU, CPU]}, "cpu already has a price from 2026-10-01"),
        ({"currency": "EUR", "prices": [CPU] * (MAX_PRICES + 1)}, f"at most {MAX_PRICES} prices"),
        ({"prices": [7]}, "must be an object"),
    ],
)
def test_a_bad_list_is_explained(api, body, words):
    assert words in api.patch(f"{API}/prices/", body).json()["detail"]
    assert not PriceList.objects.exists()


def test_the_page_saves_once_and_shows_a_second_editor_what_they_would_replace(clock, cluster, admin):
    browser, url = people.session(admin), f"{PAGES}/usage/prices/"
    opened = prices.revision(PriceList.of(cluster))

    for _ in range(2):
        assert browser.post(url, posted(opened, CPU, {"since": "2026-10-01"}, reason="Budget")).status_code == 302
    second = browser.post(url, posted(opened, CPU | {"price": "0.07"}))

    assert [entry.reason for entry in entries()] == ["Budget"]
    assert "Someone else has changed the prices" in second.text
    assert "<del>0.05</del>" in second.text
    seen = second.context["form"]["revision"].value()
    assert browser.post(url, {"currency": "EUR", "time_zone": "UTC", "revision": seen}).status_code == 302
    assert len(entries()) == 1
    assert browser.post(url, posted(seen, CPU | {"price": "bad", "remove": "on"})).status_code == 302
    assert PriceList.of(cluster).prices == []


def test_the_page_can_post_the_longest_list(clock, cluster, admin):
    rows = [CPU | {"resource": f"example.com/r{n}", "model": "", "borrowed_price": "1"} for n in range(MAX_PRICES + 3)]
    rows[:-3] = [row | {"remove": "on"} for row in rows[:-3]]

    response = people.session(admin).post(f"{PAGES}/usage/prices/", posted("none", *rows))

    assert (response.status_code, len(PriceList.of(cluster).prices)) == (302, 3)


def test_an_admin_prices_unpriced_usage_and_downloads_the_statement(stack, kube, cluster, admin, visit):
    stack.stop("beat")
    kube.create(builders.node("n1", allocatable=100))
    kube.create(builders.quota("team", min=4, max=20, labels={"cost-centre": "cc-1"}))
    kube.create(builders.pod("work", requests=10, quota="team", node="n1"))
    stack.settle()
    Sample.objects.all().delete()
    # The 10th of last month is whole in the history, whatever the day is.
    month = date.fromordinal(date.today().replace(day=1).toordinal() - 1).replace(day=1)
    start = current_minute() - (date.today() - month.replace(day=10)).days * 1440
    for minute in range(start, start + 31, 3):
        sampling.store(cluster, minute, sampling.levels(cluster))
    page = visit(admin)

    page.goto(f"{PAGES}/usage/statement/?month={month:%Y-%m}")
    expect(page.locator("#total")).to_contain_text("Unpriced")
    page.get_by_role("link", name="Set prices").click()
    page.get_by_label("Currency").fill("EUR")
    for name, text in {"resource": "cpu", "since": str(month), "price": "1,50", "borrowed_price": "1"}.items():
        page.locator(f"[name=form-0-{name}]").fill(text)
    page.get_by_role("button", name="Save").click()
    expect(page.locator("td .errorlist")).to_have_text(
        ["“1,50” is not a price. Write digits and a decimal point, such as 1.50."]
    )
    assert_accessible(page)
    page.locator("[name=form-0-price]").fill("1.50")
    page.get_by_role("button", name="Save").dblclick()
    expect(page.get_by_text("The prices are saved.")).to_be_visible()

    page.get_by_role("link", name="Statement", exact=True).click()
    page.get_by_label("Month").select_option(f"{month:%Y-%m}")
    page.get_by_role("button", name="Show").click()
    page.get_by_label("Group by").select_option("cost-centre")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#groups tbody")).to_contain_text("cc-1 6.00")
    assert_accessible(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert "2.000000,3.000000,1.50,1,6.00,EUR" in download.value.path().read_text()
    assert len(entries()) == 1
