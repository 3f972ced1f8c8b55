from datetime import datetime, timedelta

from django.utils import timezone
from rest_framework.test import APIClient

from koordui.accounts.models import Token
from koordui.audit.models import AuditEntry
from tests import people

TOKENS = "/api/v1/tokens/"


def bearer(made):
    return APIClient(headers={"Authorization": f"Bearer {made['token']}"})


def test_a_token_is_shown_once_notes_its_use_and_can_be_revoked(mirror):
    owner = people.rest(people.user("viewer"))
    made = owner.post(TOKENS, {"name": "reports", "read_only": True}).json()
    url = f"{TOKENS}{made['id']}/"

    assert made["last_used"] is None
    assert bearer(made).get(url).json()["last_used"]
    assert bearer(made).post(TOKENS, {"name": "stronger"}, format="json").status_code == 403
    assert made["token"] not in owner.get(TOKENS).text + str([*Token.objects.values(), *AuditEntry.objects.values()])
    assert owner.delete(url).status_code == 204
    assert bearer(made).get(TOKENS).status_code == 401
    assert AuditEntry.objects.get(action="token.revoke", actor="viewer", token="tests").before["name"] == "reports"


def test_a_token_expires_and_cannot_make_one_that_outlives_it(admin):
    end = timezone.now() + timedelta(days=1)
    brief = people.rest(admin, expires=end)

    assert datetime.fromisoformat(brief.post(TOKENS, {"name": "child"}).json()["expires"]) == end
    for expires in (end + timedelta(seconds=1), timezone.now()):
        assert brief.post(TOKENS, {"name": "child", "expires": expires}).json()["errors"][0]["field"] == "expires"
    assert brief.post(TOKENS, {"name": "child", "readonly": True}).json()["errors"][0]["code"] == "unknown_field"
    forever = people.session(admin).post(TOKENS, {"name": "forever", "expires": "2999-01-01T00:00Z"}, format="json")
    assert forever.status_code == 400
    Token.objects.update(expires=timezone.now())
    assert brief.get(TOKENS).status_code == 401


def test_only_admins_of_everything_reach_the_tokens_of_others(cluster, api):
    people.rest(people.user("viewer"))
    owner = people.user("owner", "admin", cluster=cluster)
    (theirs,) = api.get(TOKENS, {"user": "viewer"}).json()["results"]

    assert [token["user"] for token in people.rest(owner).get(TOKENS).json()["results"]] == ["owner"]
    assert people.rest(owner).delete(f"{TOKENS}{theirs['id']}/").status_code == 404
    assert people.session(owner).post(f"/tokens/{theirs['id']}/revoke/").status_code == 404
    assert api.delete(f"{TOKENS}{theirs['id']}/").status_code == 204
