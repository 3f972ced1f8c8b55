"""The pages of changes, where no change has to be applied."""

import pytest

from koordui.changes.models import Change
from tests import people
from tests.builders import quota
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


def test_a_frozen_cluster_offers_no_approval(mirror, cluster, admin):
    mirror.create(quota("team", max=10))
    mirror.settle()
    proposal = people.rest(people.user("viewer", "viewer")).patch(
        f"{API}/quotas/team/?propose=true", {"max": {"cpu": 9}}
    )
    url, session = f"{PAGES}/changes/{proposal.json()['id']}/", people.session(admin)
    assert " disabled" not in session.get(url).text

    cluster.update(frozen=True)

    assert "cannot be approved until an admin unfreezes it" in (text := session.get(url).text)
    assert " disabled" in text
