"""Stores this release's database, for later releases to open: ``pytest tests/operations/releases/record.py``."""

import gzip
import tomllib
from datetime import UTC, datetime
from pathlib import Path

from django.db import connection

from koordui.accounts import tokens
from koordui.accounts.models import Token
from koordui.usage import sampling
from koordui.usage.models import Sample
from koordui.usage.running_totals import Levels
from tests import people
from tests.builders import quota
from tests.operations.releases.contents import PASSWORD, TOKEN

HERE = Path(__file__).parent


def test_record(stack, kube, cluster, tmp_path):
    kube.create(quota("team", min=1, max=10))
    stack.settle()
    admin = people.user("admin", "admin", password=PASSWORD)
    people.user("team-lead", "editor", quota="team")
    api = people.rest(admin)
    assert api.patch(f"{people.API}/quotas/team/?reason=For the launch", {"min": {"cpu": 2}}).status_code == 200
    assert api.post(f"{people.API}/pins/", {"kind": "quota", "name": "team"}).status_code == 201
    for name in list(stack.children):
        stack.stop(name)
    Token.objects.update(digest=tokens._digest(TOKEN), expires=datetime(2999, 1, 1, tzinfo=UTC))
    Sample.objects.all().delete()
    for minute in 1000, 1001, 1002:
        sampling.store(cluster, minute, {"team": Levels("/team/", {"cpu": [2, 1, 4, 2]})})
    version = tomllib.loads((HERE.parents[2] / "pyproject.toml").read_text())["project"]["version"]
    connection.connection.execute("VACUUM INTO ?", [str(tmp_path / "copy")])
    (HERE / f"{version}.sqlite3.gz").write_bytes(gzip.compress((tmp_path / "copy").read_bytes()))
