"""Every form of the console, sent without a session."""

from urllib.parse import parse_qs, urlsplit

from django.test import Client

from tests.urls import routes
from tests.urls.visitor import Visitor, is_rest


def forms(ids):
    posts = (case for case in routes.cases(ids) if case.method == "POST" and "anonymous" not in case.allowed)
    return {case.route: case.path for case in posts if not is_rest(case.path) and case.route != "account_logout"}


def test_each_says_that_nothing_was_done_and_leads_back_to_its_page(ids):
    assert forms(ids).keys() >= {"change-decide", "token-revoke", "group-delete", "grant-revoke", "pins"}
    for path in forms(ids).values():
        answer = Client().post(path, headers={"Referer": "http://testserver/page/?search=a&page=2"}, follow=True)
        [(location, _)] = answer.redirect_chain
        assert parse_qs(urlsplit(location).query) == {"next": ["/page/?search=a&page=2"]}, path
        assert "nothing was done" in answer.text, path


def test_opening_the_address_of_one_gives_a_page(ids):
    visitor = Visitor("global-admin")
    for path in forms(ids).values():
        answer = visitor.ask("GET", path)
        assert "<h1>" in answer.text, path
        assert answer.status != 405 or "Nothing was done" in answer.text, path
