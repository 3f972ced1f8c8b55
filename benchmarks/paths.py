"""Every page and endpoint that reads, with the names that a generated cluster has."""

import contextlib
import secrets
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from benchmarks.cluster import NAME
from benchmarks.console import API, PAGES, RunningKoordui
from benchmarks.run import BenchmarkRun
from quotas.engine.tree import lineage

TREE = f"{API}/quota-tree/"
WHOLE_CLUSTER = [
    *(API + path for path in ("/export/", "/nodes.csv", "/usage.csv", "/statement.csv", "/upgrade/")),
    *(PAGES + path for path in ("/quotas/-/export/", "/quotas/-/export/?format=csv", "/upgrade/")),
    *(PAGES + path for path in ("/settings/control/", "/settings/?enforce_budgets=true")),
    *("/metrics", "/api/v1/audit/export.csv", "/api/v1/audit/export.jsonl"),
]
"""Downloads and previews that cover every quota or node."""
_OUTSIDE_CLUSTERS = [
    *("/audit/", "/audit/?search=billing", "/access/", "/access/groups/", "/access/roles/", "/access/tokens/"),
    *("/access/destinations/", "/notifications/", "/account/", "/tokens/", "/api/schema/", "/api/docs/", "/healthz"),
    *(f"/api/v1/{name}/" for name in ("audit", "clusters", "users", "groups", "grants", "tokens")),
    *("/api/v1/destinations/", "/api/v1/notifications/"),
]


def _paths(*, both: list[str], rest: list[str], pages: list[str]) -> list[str]:
    return [*(API + path for path in both + rest), *(PAGES + path for path in both + pages)]


class Paths:
    """The reads about the top-level quota that has the most leaves, and about one of those."""

    def __init__(self, run: BenchmarkRun) -> None:
        self._console, self.node = run.console, run.cluster.machines[len(run.cluster.machines) // 2].name
        parents = {team.name: team.parent for team in run.cluster.layout.teams}
        tops = {team.name: lineage(team.name, parents)[-1] for team in run.leaves}
        [(self.top, _)] = Counter(tops.values()).most_common(1)
        self.team = next(name for name, top in tops.items() if top == self.top)

    def in_subtree(self) -> list[str]:
        """The reads that do other work for a user whose role is on `top` only."""
        team, top = f"/quotas/{self.team}", f"/quotas/{self.top}"
        return _paths(
            both=[
                *("/quotas/", "/pods/", "/pods/?search=worker-7", "/pods/?search=nothing", "/pods/?pending=true"),
                *("/pending/", *self._first_workload(f"subtree={self.top}"), "/changes/", "/usage/", "/evictions/"),
            ],
            rest=["/quota-tree/", "/findings/", f"{team}/derivation/", "/gpu-account/", "/owed/", "/statement/"],
            pages=["/", f"{top}/", f"{top}/pods/", f"{team}/runtime/", f"{team}/edit/", "/search/?q=nothing"],
        )

    def in_cluster(self) -> list[str]:
        """Every read except those of `WHOLE_CLUSTER`."""
        team, top = f"/quotas/{self.team}", f"/quotas/{self.top}"
        others = _paths(
            both=[
                *("/", f"{team}/", f"{top}/", f"{team}/usage/", f"/pods/?node={self.node}", "/pods/?ordering=node"),
                *("/pending/?cause=devices", *self._first_workload(""), "/gpus/"),
                *("/nodes/", "/nodes/?ordering=-batch_cpu", f"/nodes/{self.node}/"),
            ],
            rest=[
                *("/quota-defects/", f"/pods/?quota={self.team}", f"{team}/owed/", f"{top}/right-sizing/"),
                *("/capacity/", "/capacity/?group=kubernetes.io/hostname", "/capacity/usage/", "/gpu-models/"),
                *("/node-policies/", "/node-policies/colocation/", "/gpu-account/totals/", "/pins/"),
                *("/statement/lines/", "/prices/", "/right-sizing/", "/schedules/", "/calendar/"),
            ],
            pages=[
                *("/quotas/?search=billing", "/quotas/-/new/", "/quotas/-/import/", f"{top}/rebalance/"),
                *(f"{team}/{tab}/" for tab in ("pods", "history", "evictions", "delete", "reclaim")),
                *("/policies/", "/policies/colocation/", "/policies/colocation/history/", "/search/?q=billing-api"),
                *("/settings/", "/status/", "/gpus/teams/", "/usage/statement/", "/usage/prices/", "/changes/pins/"),
                *("/planning/", "/planning/right-sizing/", f"/planning/right-sizing/{self.top}/"),
                "/planning/schedules/",
            ],
        )
        return list(dict.fromkeys([*self.in_subtree(), *others, *_OUTSIDE_CLUSTERS]))

    def _first_workload(self, query: str) -> list[str]:
        return [f"/pending/{row['id']}/" for row in self._console.json("GET", f"{API}/pending/?{query}")["results"][:1]]

    @contextlib.contextmanager
    def subtree_editor(self) -> Iterator[RunningKoordui]:
        """A client that is signed in as the editor of `top`."""
        user = {"username": "lead", "password": secrets.token_urlsafe()}
        self._console.request("POST", "/api/v1/users/", user)
        grant = {"user": "lead", "role": "editor", "cluster": NAME, "quota": self.top}
        self._console.request("POST", "/api/v1/grants/", grant)
        yield self._console.signed_in_as(*user.values())
        self._console.request("DELETE", "/api/v1/users/lead/")

    @contextlib.contextmanager
    def of_a_schedule(self) -> Iterator[list[str]]:
        """The reads of a schedule that lasts for the block. Its first window is hours away, so it writes nothing."""
        start = datetime.now(UTC) + timedelta(hours=6)
        edit = {"kind": "quota", "action": "update", "name": self.team, "fields": {"shared_weight": {"cpu": "7"}}}
        body = {"operations": [edit], "weekly": f"daily {start:%H}:00-{start:%H}:45", "time_zone": "UTC"}
        number = self._console.json("POST", f"{API}/schedules/?confirm=true", body)["id"]
        endpoint, page = f"{API}/schedules/{number}/", f"{PAGES}/planning/schedules/{number}/"
        yield [endpoint, page, f"{page}edit/"]
        self._console.request("DELETE", endpoint)

    def of_the_last_change(self) -> list[str]:
        """There is one only after a part that writes."""
        changes = self._console.json("GET", f"{API}/changes/")["results"][:1]
        return _paths(both=[f"/changes/{change['id']}/" for change in changes], rest=[], pages=[])
