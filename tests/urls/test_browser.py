"""Every page in Chromium."""

import pytest
from django.contrib.auth.models import User

from tests.browsing import Visits, assert_accessible
from tests.urls import routes
from tests.urls.visitor import is_rest

NOT_PAGES = {"healthz", "cluster-status", "quota-export", "account_logout"}


@pytest.mark.parametrize(("scheme", "width"), [("light", 1024), ("dark", 390)])
def test_no_page_has_an_error_a_serious_violation_or_a_part_off_the_screen(ids, browser, running_stack, scheme, width):
    cases = [case for case in reversed(routes.cases(ids)) if case.method == "GET" and not case.status]
    paths = {case.route: case.path for case in cases if not is_rest(case.path) and case.route not in NOT_PAGES}
    visits = Visits(browser, running_stack.url)
    try:
        admin = User.objects.get(username="global-admin")
        page = visits(admin, color_scheme=scheme, viewport={"width": width, "height": 800})
        for path in paths.values():
            assert page.goto(path).ok, path
            assert_accessible(page)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path
    finally:
        visits.close()
    assert not visits.faults
