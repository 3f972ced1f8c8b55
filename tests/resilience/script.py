"""Scripts that make changes over REST, and retry as a careful one would.

Every value that a script asks for is new, so a write that reaches the cluster shows which change it belongs to.
"""

import random
import time
from dataclasses import dataclass

from tests.builders import node, quota
from tests.quotas.changes.helpers import admit_only, create, delete, update
from tests.resilience.installation import PATIENCE
from tests.stack import eventually

REFUSAL = "No max may end in 9."
_SHARES = [10, 20, 30]


@dataclass
class Sent:
    key: str
    """Its Idempotency-Key, and also its reason."""
    deletes: list[str]
    attempts: int = 0
    state: str = ""
    """As the script was told. It is ``rejected`` if no change was made."""


def furnish(site, departments):
    """Each department has three teams, whose mins use up its own, so the order of a change's steps matters."""
    site.kube.create(node("n1", allocatable=1000))
    for department in departments:
        site.kube.create(quota(department, min=sum(_SHARES), max=100, is_parent=True))
        for team, share in zip(teams_of(department), _SHARES, strict=True):
            site.kube.create(quota(team, min=share, max=100, parent=department))
    admit_only(site.kube, "!string(object.spec.max.cpu).endsWith('9')", REFUSAL)


def teams_of(department):
    return [f"{department}-{letter}" for letter in "abc"]


class Script:
    """It looks after one department. The script with `number` 0 also edits the node policy."""

    def __init__(self, koordui, department, number, seed=0, site=None):
        self.koordui, self.department, self.number, self.site = koordui, department, number, site
        self.teams, self.projects, self.sent = teams_of(department), [], []
        self.random, self._serial = random.Random(f"{seed}/{department}"), 0

    def value(self, refused=False):
        self._serial += 1
        return 1000 * self._serial + 100 * self.number + (9 if refused else 1)

    def act(self):
        actions = [self.edit, self.edit, self.rebalance, self.open_project, self.close_project, self.overreach]
        return self.random.choice(actions + [self.edit_policy] * (self.number == 0))()

    def edit(self):
        return self.send("PATCH", f"quotas/{self.random.choice(self.teams)}/", {"max": {"cpu": self.value()}})

    def edit_policy(self):
        return self.send("PUT", "node-policies/colocation/", {"enable": True, "degradeTimeMinutes": self.value()})

    def rebalance(self):
        shares = zip(self.teams, self.random.sample(_SHARES, len(_SHARES)), strict=True)
        return self.change(*(update(team, min={"cpu": min}, max={"cpu": self.value()}) for team, min in shares))

    def overreach(self):
        """The cluster's admission policy refuses one of the steps."""
        refused = self.random.choice(self.teams)
        return self.change(*(update(team, max={"cpu": self.value(team == refused)}) for team in self.teams))

    def open_project(self):
        name = f"project-{self.value()}"
        sent = self.change(
            create(name, parent=self.department, is_parent=True, max={"cpu": self.value()}),
            create(f"{name}-job", parent=name, max={"cpu": self.value()}),
        )
        if sent.state == "applied":
            self.projects.append(name)
        return sent

    def close_project(self):
        if not self.projects:
            return self.open_project()
        name = self.projects.pop(0)
        return self.change(delete(name), delete(f"{name}-job"))

    def change(self, *operations):
        deletes = [operation["name"] for operation in operations if operation["action"] == "delete"]
        return self.send("POST", "changes/", {"operations": operations}, deletes)

    def send(self, method, path, body, deletes=()):
        sent = Sent(f"{self.department}-{self.number}-{len(self.sent)}", list(deletes))
        self.sent.append(sent)
        response = self.repeat(sent, method, path, body)
        sent.state = self.outcome(response)
        return sent

    def repeat(self, sent, method, path, body, web="web"):
        """Until there is an answer that is not a server error."""
        path, headers = f"{path}?confirm=true&reason={sent.key}", {"Idempotency-Key": sent.key}

        def attempt():
            time.sleep(0.3 if sent.attempts else 0)
            sent.attempts += 1
            response = self.koordui.request(method, path, body, site=self.site, web=web, headers=headers)
            return response and response.status < 500 and response

        return eventually(attempt, PATIENCE)

    def outcome(self, response):
        if response.status == 202:

            def ended():
                state = self.koordui.get(response.headers["Location"]).json()["state"]
                return state not in ("queued", "applying") and state

            return eventually(ended, PATIENCE)
        assert response.status in (200, 201, 204, 400, 404, 409), response.data
        return "applied" if response.status < 300 else response.json().get("state", "rejected")
