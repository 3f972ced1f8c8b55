"""A query string selects the same changes on the page as in REST."""

import pytest

from koordui.changes.models import Change
from tests import people
from tests.people import API, PAGES


@pytest.mark.parametrize(
    ("query", "reasons"),
    [
        ("", ["Undo the launch", "Night batch", "More for the launch"]),
        ("search=launch", ["Undo the launch", "More for the launch"]),
        ("search=LAUNCH+ci", ["Undo the launch"]),
        ("state=failed&state=proposed", ["Undo the launch", "Night batch"]),
        ("ordering=actor", ["More for the launch", "Undo the launch", "Night batch"]),
    ],
)
def test_the_page_and_rest_agree(cluster, admin, api, query, reasons):
    for actor, reason, state in (
        ("admin", "More for the launch", "applied"),
        ("ci", "Night batch", "failed"),
        ("ci", "Undo the launch", "proposed"),
    ):
        Change.objects.create(cluster=cluster, actor=actor, reason=reason, state=state, source="api", operations=[])

    page = people.session(admin).get(f"{PAGES}/changes/?{query}").context["page"]

    assert [change.reason for change in page] == reasons
    assert [change["reason"] for change in api.get(f"{API}/changes/?{query}").json()["results"]] == reasons
