"""Holding what koordui says it did against what the scripts asked for and what reached the cluster."""

import json
from collections import Counter

from koordui.core.quantity import parse_quantity

ENDED = {"applied", "conflict", "failed", "partial"}


def _mark(name, document):
    """What tells one state of an object from every other. `document` is as REST shows it, or a quota's spec."""
    if document is None:
        return name, None
    if name == "colocation":
        return name, document.get("degradeTimeMinutes")
    return name, *(parse_quantity(document.get(side, {}).get("cpu", "0")) for side in ("min", "max"))


def _written(write):
    if write.method == "DELETE":
        return _mark(write.path.rpartition("/")[2], None)
    if "data" in write.stored:
        return _mark("colocation", json.loads(write.stored["data"]["colocation-config"]))
    return _mark(write.stored["metadata"]["name"], write.stored["spec"])


def _only_disowns(write):
    """After it writes a policy, koordui gives up the key's ownership in a request that changes no value."""
    return write.method == "PATCH" and all(
        operation["path"].startswith("/metadata/managedFields/") for operation in json.loads(write.body)
    )


def _steps(changes, state):
    operations = (step["operation"] for change in changes for step in change["steps"] if step["state"] == state)
    return Counter(_mark(operation["name"], operation["after"]) for operation in operations)


class Ledger:
    """`outside` holds the quotas as each edit with kubectl left them. `initial` names the first ones."""

    def __init__(self, koordui, scripts, initial, outside=()):
        self.koordui, self.initial, self.outside = koordui, set(initial), outside
        self.sent = [sent for script in scripts for sent in script.sent]
        ids = [change["id"] for change in koordui.listed("changes/") if change["source"] != "outside"]
        self.changes = [koordui.get(f"changes/{id}/").json() for id in sorted(ids)]
        lines = koordui.get(f"/api/v1/audit/export.jsonl?cluster={koordui.site.name}").data.splitlines()
        self.entries = [json.loads(line) for line in lines]
        writes = [write for write in koordui.site.gateway.writes if not _only_disowns(write)]
        self.landed = Counter(_written(write) for write in writes if write.status in (200, 201) and write.stored)
        self.unanswered = sum(write.stored is None for write in writes)
        self.quotas = {item["metadata"]["name"]: item for item in koordui.site.kube.list("ElasticQuota")}

    def check(self):
        self.each_request_made_one_change_which_ended_as_its_script_was_told()
        self.each_change_says_what_the_cluster_got_and_nothing_came_twice()
        self.the_history_is_complete()
        self.the_figures_are_of_the_cluster()
        self.nothing_else_was_deleted()

    def each_request_made_one_change_which_ended_as_its_script_was_told(self):
        told = Counter((sent.key, sent.state) for sent in self.sent if sent.state != "rejected")
        assert Counter((change["reason"], change["state"]) for change in self.changes) == told
        assert {change["state"] for change in self.changes} <= ENDED

    def each_change_says_what_the_cluster_got_and_nothing_came_twice(self):
        assert [mark for mark, count in self.landed.items() if count > 1] == []
        done, unconfirmed = _steps(self.changes, "done"), _steps(self.changes, "sent")
        assert not self.landed - done - unconfirmed
        # An API server that is killed can have made a write that it never answered.
        assert (done - self.landed).total() <= self.unanswered, done - self.landed
        for change in self.changes:
            states = {step["state"] for step in change["steps"]}
            codes = {problem["code"] for problem in change["problems"]}
            if change["state"] == "applied":
                asked = {_mark(operation["name"], operation["after"]) for operation in change["operations"]}
                assert states == {"done"} and asked <= _steps([change], "done").keys() and not codes, change
            else:
                assert codes and "internal" not in codes, change
                assert ("done" in states) == (change["state"] == "partial"), change
                assert ("sent" in states) == ("unconfirmed" in codes), change

    def the_history_is_complete(self):
        own = Counter(
            (entry["change"], entry["outcome"], _mark(entry["object"], entry["after"]))
            for entry in self.entries
            if entry["source"] == "api"
        )
        assert own == Counter(
            (change["id"], change["state"], _mark(operation["name"], operation["after"]))
            for change in self.changes
            for operation in change["operations"]
        )
        adopted = [entry for entry in self.entries if entry["source"] == "outside"]
        edits = Counter(_mark(quota["metadata"]["name"], quota["spec"]) for quota in self.outside)
        assert Counter(_mark(entry["object"], entry["after"]) for entry in adopted) == edits
        assert {entry["actor"] for entry in adopted} <= {"kubectl"}

    def the_figures_are_of_the_cluster(self):
        shown = {_mark(quota["name"], quota) for quota in self.koordui.listed("quotas/")}
        names = {mark[0] for mark in shown if not mark[0].startswith("koordinator-")}
        assert names == self.quotas.keys()
        assert {_mark(name, quota["spec"]) for name, quota in self.quotas.items()} <= shown

    def nothing_else_was_deleted(self):
        asked = {name for sent in self.sent for name in sent.deletes}
        deleting = [write for write in self.koordui.site.gateway.writes if write.method == "DELETE"]
        assert {write.path.rpartition("/")[2] for write in deleting} <= asked
        done = _steps(self.changes, "done")
        deleted = {mark[0] for mark in done if mark[1] is None}
        assert self.quotas.keys() == (self.initial | {mark[0] for mark in done}) - deleted - {"colocation"}
