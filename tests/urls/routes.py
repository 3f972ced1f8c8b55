"""Every URL, what can be asked of it, and who is let in. A new URL or method needs a line here."""

import json
from datetime import timedelta
from typing import NamedTuple

from django.urls import URLResolver, get_resolver, reverse
from django.utils import timezone

from tests.builders import pod, quota
from tests.changes.timing import later, window
from tests.quotas.changes.helpers import update
from tests.stack import CLUSTER
from tests.urls.world import ROLES


def _holders(role, *places):
    holders = {f"{place}-{held}" for place in places for held in ROLES[ROLES.index(role) :]}
    return frozenset({*holders, "read-only"})


DEPT, DEPT_EDITORS, DEPT_ADMINS = (_holders(role, "subtree", "cluster", "global") for role in ROLES)
VIEWERS, EDITORS, ADMINS = (_holders(role, "cluster", "global") for role in ROLES)
GLOBAL_ADMINS = _holders("admin", "global")
ANY_ADMIN = DEPT_ADMINS | {"elsewhere-admin"}
SIGNED_IN = DEPT | _holders("viewer", "elsewhere") | {"nobody"}
EVERYONE = SIGNED_IN | {"anonymous"}


class Case(NamedTuple):
    route: str
    method: str
    path: str
    body: object
    allowed: frozenset
    """The read-only token also stays out of pages, and of whatever `writes`."""
    writes: bool
    status: int | dict | None
    """For those who are let in, if it is not a success: for all of them, or for each."""


def known(patterns=None, prefix=""):
    """The whole pattern of each URL, by name."""
    found = {}
    for entry in get_resolver().url_patterns if patterns is None else patterns:
        whole = prefix + str(entry.pattern)
        found |= known(entry.url_patterns, whole) if isinstance(entry, URLResolver) else {entry.name or whole: whole}
    return found


class _Table(list):
    patterns = known()

    def ask(self, allowed, method, route, *args, query="", body=None, writes=False, status=None):
        path = reverse(route, args=[CLUSTER, *args] if "<str:cluster>" in self.patterns[route] else args)
        self.append(Case(route, method, path + (query and f"?{query}"), body, allowed, writes, status))

    def read(self, allowed, routes, *args, **options):
        for route in routes.split():
            self.ask(allowed, "GET", route, *args, **options)

    def write(self, allowed, method, route, *args, **options):
        self.ask(allowed, method, route, *args, writes=True, **options)


def cases(ids):
    table = _Table()
    for part in (_quotas, _quota_writes, _reclaim, _nodes, _changes, _schedules, _notifications, _accounts):
        part(table, ids)
    return table


def _quotas(table, ids):
    table.read(DEPT, "overview cluster-status usage quota-tree pods pending quota-new quota-import quota-export")
    table.read(DEPT, "api-cluster api-findings api-usage api-usage-csv api-quotas api-quota-tree api-quota-defects")
    table.read(DEPT, "api-pods api-pending api-export")
    table.read(DEPT, "gpu-account api-gpu-account api-gpu-totals")
    table.read(DEPT, "gpu-account api-gpu-account", query="search=hush")
    table.read(DEPT, "api-owed")
    for query in ("", "drain=shared&then=delete", "like=shared&number=2", "fewest_like=shared", "selector=a=b"):
        table.read(DEPT, "what-if", query=query)
    table.ask(DEPT, "POST", "what-if", body={"drain": "shared"})
    table.ask(VIEWERS, "POST", "api-what-if", body={"drain": ["shared"], "add": {"shared": 1}, "fewest_like": "shared"})
    for name, namespace, allowed in (("ads", "ads-prod", DEPT), ("hush-sibling", "hush-namespace", VIEWERS)):
        table.read(DEPT, "what-if", query=f"quota={name}&resource=cpu&max=200")
        table.ask(allowed, "POST", "api-what-if", body={"operations": [update(name, max={"cpu": "200"})]})
        table.ask(allowed, "POST", "api-what-if", body={"workloads": [pod("new", requests=58, namespace=namespace)]})
    for query in ("", "search=hush", "resource=gpu&days=7"):
        table.read(DEPT, "right-sizing", query=query)
    table.read(DEPT, "api-right-sizing")
    for name, allowed in {"dept": DEPT, "holding": VIEWERS, "koordinator-root-quota": VIEWERS}.items():
        table.read(allowed, "right-sizing-proposal api-quota-right-sizing", name)
        table.read(allowed, "right-sizing-rebalance", name, status=302)
    for query in ("", "label=cost-centre", "label=cost-centre&value=(none)", "quota=holding"):
        table.read(DEPT, "statement api-statement api-statement-lines api-statement-csv", query=query)
    table.read(DEPT, "usage statement", query="csv=1")
    table.read(VIEWERS, "prices api-prices")
    price = {"resource": "cpu", "since": "2027-01-01", "price": "0.05"}
    table.write(ADMINS, "PATCH", "api-prices", body={"currency": "EUR", "prices": [price]})
    rows = {"form-TOTAL_FORMS": "1", "form-INITIAL_FORMS": "0"} | {f"form-0-{name}": price[name] for name in price}
    table.write(ADMINS, "POST", "prices", body={"currency": "EUR", "time_zone": "UTC", "revision": "none", **rows})
    for word in ("hush", "a"):
        table.read(DEPT, "search", query=f"q={word}")
        table.read(DEPT, "usage quota-tree pods pending api-quotas api-pods api-pending", query=f"search={word}")
    for query in ("quota=hush-sibling", "node=shared", "namespace=ads-prod", "parent=holding", "parent=hush-top"):
        table.read(DEPT, "pods pending quota-new quota-tree api-pods api-pending api-quotas", query=query)
    for name, allowed in {"dept": DEPT, "ads": DEPT, "holding": VIEWERS, "hush-sibling": VIEWERS}.items():
        table.read(allowed, "quota quota-runtime quota-pods quota-history quota-usage", name)
        table.read(allowed, "quota-edit quota-delete quota-rebalance", name)
        table.read(allowed, "api-quota api-quota-derivation api-quota-usage", name)
        table.read(allowed, "api-quota-owed", name)
        table.read(DEPT, "quota-adjust", query="suggest=" + json.dumps({name: {"max": {"cpu": "200"}}}))
    for query in ("", "search=hush", "pod=hush-evicted", "quota=hush-sibling", "subtree=holding", "cause=preemption"):
        table.read(DEPT, "evictions api-evictions", query=query)
    for name, allowed in {"dept": DEPT, "hush-sibling": VIEWERS}.items():
        table.read(allowed, "quota-evictions", name)
    table.read(VIEWERS, "quota quota-runtime api-quota", "koordinator-root-quota", status=404)
    table.read(DEPT, "quota-rebalance", "koordinator-root-quota")
    for workload in (ids["waiting"], *ids["stopped"]):
        table.read(DEPT, "pending-group api-pending-group", workload)
    table.read(VIEWERS, "pending-group api-pending-group", ids["their_waiting"])
    for namespace, allowed in {"ads-prod": DEPT, "hush-namespace": VIEWERS}.items():
        followed = f"namespace={namespace}&name=Job/hush-job&quota_label=&pods=hush-pod,gone&waiting=2&change=1"
        table.read(DEPT, "pending-workload", query=followed)
        asked = pod("new", requests=58, namespace=namespace)
        table.ask(allowed, "POST", "api-admission", body={"pod": asked, "replicas": 1})
        table.ask(DEPT, "POST", "pending-check", body={"manifest": json.dumps(asked), "namespace": "default"})


def _quota_writes(table, ids):
    saved = {"reason": "A reason", "expires_at": ""}
    for parent, name, sees, edits in (
        ("dept", "search", DEPT, DEPT_EDITORS),
        ("holding", "hush-origin", VIEWERS, EDITORS),
    ):
        new = {"name": "fresh", "parent": parent, "namespace": "default", "max": {"cpu": "1"}}
        patch = {"max": {"cpu": "12"}}
        imported = quota("fresh", parent=parent, max=1)
        for method, route, args, body in (
            ("POST", "api-quotas", (), new),
            ("PATCH", "api-quota", (name,), patch),
            ("DELETE", "api-quota", (name,), None),
            ("POST", "api-import", (), imported),
            ("POST", "api-changes", (), {"operations": [update(name, **patch)]}),
        ):
            table.write(edits, method, route, *args, body=body, query="confirm=true&reason=why")
            table.write(sees, method, route, *args, body=body, query="confirm=true&propose=true")
            table.ask(sees, method, route, *args, body=body, query="dry_run=true")
        form = {"namespace": "default", "resource": "cpu", "max": "12", "allow_lent": "on", **saved}
        cell = {f"{name} max.cpu": "12", **saved}
        for allowed, extra in ((edits, {}), (sees, {"propose": "1"})):
            table.write(allowed, "POST", "quota-new", body=new | form | extra)
            table.write(allowed, "POST", "quota-edit", name, body=form | extra)
            table.write(allowed, "POST", "quota-delete", name, body=saved | extra)
            table.write(allowed, "POST", "quota-rebalance", name, body=cell | extra)
            table.write(allowed, "POST", "right-sizing-rebalance", name, body=cell | extra)
            table.write(allowed, "POST", "quota-adjust", query=f'suggest={{"{name}":{{}}}}', body=cell | extra)
            table.write(allowed, "POST", "quota-import", body={"text": json.dumps(imported), **saved, **extra})
    # Previews, errors and harms that come of what lies outside the subtree.
    table.write(EDITORS, "PATCH", "api-quota", "dept", body={"min": {"cpu": 41}}, query="confirm=true")
    for name, patch, status in (
        ("dept", {"max": {"cpu": 9000}, "shared_weight": {"cpu": 1}}, None),
        ("dept", {"parent": None, "min": {"cpu": 9000}, "max": {"cpu": 9000}}, None),
        ("ads", {"namespaces": []}, None),
    ):
        table.ask(DEPT, "PATCH", "api-quota", name, body=patch, query="dry_run=true", status=status)
    # A subtree's user hears nothing of these errors, which only the approver of their proposal will see.
    for name, patch in (("dept", {"min": {"cpu": 89}}), ("search", {"namespaces": ["hush-namespace"]})):
        statuses = {who: 400 if who in VIEWERS else 200 for who in DEPT}
        table.ask(DEPT, "PATCH", "api-quota", name, body=patch, query="dry_run=true", status=statuses)
    table.ask(VIEWERS, "PATCH", "api-quota", "dept", body={"parent": "hush-vault"}, query="dry_run=true", status=400)
    base = json.dumps({"hush-sibling": {"namespace": "default", "max": {"cpu": "1"}}})
    table.write(frozenset(), "POST", "quota-adjust", query="suggest={}", body={"base": base})


def _reclaim(table, ids):
    for name in ("hush-owed", "ads"):
        table.read(VIEWERS, "quota-reclaim", name)
    table.read(VIEWERS, "quota-reclaim", "hush-owed", query="workload=default/Pod/hush-claim&spare=default/Job/none")
    table.read(VIEWERS, "change api-change", ids["reclaim"])
    body = {"pods": {"default/hush-borrowed": ids["borrowed"]}}
    table.ask(VIEWERS, "POST", "api-quota-reclaim", "hush-owed", body={"spare": ["none"]}, query="dry_run=true")
    table.write(EDITORS, "POST", "api-quota-reclaim", "hush-owed", body=body, query="confirm=true")
    table.write(VIEWERS, "POST", "api-quota-reclaim", "hush-owed", body=body, query="confirm=true&propose=true")
    table.write(EDITORS, "POST", "api-change-approve", ids["reclaim"], query="confirm=true")
    unconfirmed = {"pods": f"default/hush-borrowed={ids['borrowed']}"}
    table.ask(VIEWERS, "POST", "quota-reclaim", "hush-owed", body=unconfirmed)


def _nodes(table, ids):
    table.read(VIEWERS, "nodes gpus policies cluster-upgrade api-upgrade cluster-settings")
    table.read(VIEWERS, "api-nodes api-nodes-csv api-capacity api-capacity-usage api-gpus api-gpu-models api-policies")
    table.read(VIEWERS, "node api-node", "shared")
    table.read(VIEWERS, "policy policy-history api-policy", "colocation")
    table.ask(VIEWERS, "POST", "api-node-selector", body={"matchLabels": {}})
    document = {"enable": True, "cpuReclaimThresholdPercent": 50}
    form = {"base": '{"cpu-normalization": null}', "text": '{"enable": true}', "reason": "A reason"}
    table.write(EDITORS, "PUT", "api-policy", "colocation", body=document, query="confirm=true")
    table.write(VIEWERS, "PUT", "api-policy", "colocation", body=document, query="confirm=true&propose=true")
    table.ask(VIEWERS, "PUT", "api-policy", "colocation", body=document, query="dry_run=true")
    table.write(EDITORS, "POST", "policy", "cpu-normalization", body=form)
    table.write(VIEWERS, "POST", "policy", "cpu-normalization", body=form | {"propose": "1"})
    table.write(ADMINS, "PATCH", "api-cluster", body={"frozen": True})
    table.ask(ADMINS, "PATCH", "api-cluster", body={"mode": "control", "overrides": {}}, query="dry_run=true")
    table.write(ADMINS, "POST", "cluster-settings", body={"require_approval": "true", "reason": "A reason"})
    table.read(ADMINS, "cluster-observe cluster-control")
    table.write(ADMINS, "POST", "cluster-control", body={"confirm": "1", "reason": "A reason"})
    table.ask(ADMINS, "POST", "cluster-observe", body={"confirm": "1"})


def _changes(table, ids):
    table.read(DEPT, "changes api-changes")
    for name in ("harmful", "own_failed"):
        table.read(DEPT, "change change-revert change-resume api-change", ids[name])
    for name in ("move", "mixed"):
        table.read(VIEWERS, "change change-revert api-change", ids[name])
    for whose, sees, edits in (("", DEPT, DEPT_EDITORS), ("their_", VIEWERS, EDITORS)):
        loan, proposal, failed = (ids[whose + name] for name in ("loan", "proposal", "failed"))
        for number in (loan, proposal, failed):
            table.read(sees, "change change-revert change-resume api-change", number)
        for verb, number in {"approve": proposal, "decline": proposal, "keep": loan}.items():
            table.write(edits, "POST", f"api-change-{verb}", number, body={"reason": "A reason", "confirm": True})
            table.write(edits, "POST", "change-decide", number, body={"decision": verb, "reason": "A reason"})
        new_end = {"expires_at": f"{timezone.now() + timedelta(days=2):%Y-%m-%dT%H:%M}"}
        table.write(edits, "POST", "api-change-extend", loan, body=new_end)
        table.write(edits, "POST", "change-decide", loan, body={"decision": "extend", **new_end})
        table.ask(sees, "POST", "api-change-approve", proposal, query="dry_run=true")
        for verb, number in {"revert": loan, "resume": failed}.items():
            table.write(edits, "POST", f"api-change-{verb}", number, query="confirm=true")
            table.ask(sees, "POST", f"api-change-{verb}", number, query="dry_run=true")
            table.write(edits, "POST", f"change-{verb}", number, body={"reason": "A reason"})
    table.read(DEPT, "change api-change", ids["queued"])
    table.write(DEPT_EDITORS, "POST", "api-change-cancel", ids["queued"])
    table.write(DEPT_EDITORS, "POST", "change-decide", ids["queued"], body={"decision": "cancel"})
    table.read(VIEWERS, "pins api-pins")
    table.write(EDITORS, "POST", "api-pins", body={"kind": "quota", "name": "ads"})
    table.write(EDITORS, "POST", "pins", body={"kind": "quota", "name": "ads"})
    table.write(EDITORS, "DELETE", "api-pin", "quota", "hush-origin")
    table.write(EDITORS, "POST", "pins", body={"kind": "quota", "name": "hush-origin", "unpin": "1"})
    for query in ("", "search=hush", "object=hush-sibling", "object=incomer", "actor=operator", "outcome=failed"):
        table.read(SIGNED_IN, "audit api-audit api-audit-csv api-audit-jsonl", query=query)


def _schedules(table, ids):
    table.read(DEPT, "schedules api-schedules api-calendar")
    table.read(DEPT, "schedules api-calendar", query="days=3&time_zone=Europe/Berlin")
    times = {"weekly": window(7, 9), "time_zone": "UTC"}
    for whose, name, sees, edits in (("", "search", DEPT, DEPT_EDITORS), ("their_", "hush-sibling", VIEWERS, EDITORS)):
        active, proposed, paused = (ids[f"{whose}{state}schedule"] for state in ("", "proposed_", "paused_"))
        for number in (active, proposed):
            table.read(sees, "schedule schedule-edit api-schedule", number)
        table.read(sees, "change api-change", ids[f"{whose}scheduled"])
        table.write(edits, "POST", "api-change-cancel", ids[f"{whose}scheduled"])
        body = {"operations": [update(name, max={"cpu": 103})], **times}
        table.write(edits, "POST", "api-schedules", body=body, query="confirm=true")
        table.ask(sees, "POST", "api-schedules", body=body, query="dry_run=true")
        table.write(edits, "PATCH", "api-quota", name, body={"max": {"cpu": 103}}, query=f"starts_at={later(7)}")
        table.write(edits, "PATCH", "api-schedule", active, body=times, query="confirm=true")
        table.write(edits, "POST", "schedule-edit", active, body=times)
        table.write(edits, "DELETE", "api-schedule", active)
        for verb, number in {"approve": proposed, "decline": proposed, "pause": active, "resume": paused}.items():
            revision = {"revision": 1} if verb == "approve" else None
            table.write(edits, "POST", f"api-schedule-{verb}", number, body=revision, query="confirm=true")
            table.write(edits, "POST", "schedule-act", number, body={"action": verb, "revision": "1"})


def _notifications(table, ids):
    own, shared = {"address": "new@example.com", "events": ["loan.stuck"]}, ids["destination"]
    table.read(SIGNED_IN, "notifications api-notifications")
    table.write(SIGNED_IN, "POST", "notifications", body=own)
    table.write(SIGNED_IN, "POST", "notifications", body={"do": "test"})
    table.write(SIGNED_IN, "PATCH", "api-notifications", body=own)
    table.write(SIGNED_IN, "POST", "api-notifications-test")
    table.read(GLOBAL_ADMINS, "destinations api-destination-list")
    table.read(GLOBAL_ADMINS, "destination-new", "webhook")
    table.read(GLOBAL_ADMINS, "destination api-destination-detail", shared)
    hook = {"name": "new", "url": "http://localhost/", "secret": "A" * 32, "cluster": CLUSTER, "quota": "ads"}
    for method, route, args, body in (
        ("POST", "destination-new", ("webhook",), hook),
        ("POST", "api-destination-list", (), hook | {"kind": "webhook", "domains": []}),
        ("POST", "destination", (shared,), own | {"name": "new"}),
        ("POST", "destination", (shared,), {"do": "test"}),
        ("POST", "destination", (shared,), {"do": "delete"}),
        ("PATCH", "api-destination-detail", (shared,), own | {"enabled": False}),
        ("POST", "api-destination-test", (shared,), None),
        ("DELETE", "api-destination-detail", (shared,), None),
    ):
        table.write(GLOBAL_ADMINS, method, route, *args, body=body)


def _accounts(table, ids):
    table.read(EVERYONE, "healthz account_login")
    table.ask(EVERYONE, "POST", "account_login", body={"login": "", "password": "wrong", "next": "/"})
    # No provider is set up here.
    table.ask(EVERYONE, "POST", "openid_connect_login", status=404)
    table.read(EVERYONE, "openid_connect_callback", status=404)
    table.read(SIGNED_IN, "home account account_logout tokens api-clusters api-token-list metrics schema api-docs")
    table.write(SIGNED_IN, "POST", "account_logout")
    table.ask(SIGNED_IN, "POST", "account", body={"current": "", "password": "a", "again": "b"})
    table.write(SIGNED_IN, "POST", "tokens", body={"name": "new", "days": 1})
    table.write(SIGNED_IN, "POST", "api-token-list", body={"name": "new"})

    table.read(GLOBAL_ADMINS, "users groups all-tokens api-user-list api-group-list")
    table.read(GLOBAL_ADMINS, "user api-user-detail", "colleague")
    table.read(GLOBAL_ADMINS, "api-group-detail", ids["group"])
    table.read(GLOBAL_ADMINS, "api-token-detail", ids["their_token"])
    for method, route, args, body in (
        ("POST", "users", (), {"username": "new"}),
        ("POST", "api-user-list", (), {"username": "new", "groups": []}),
        ("POST", "user", ("colleague",), {"do": "groups", "groups": "hush-group"}),
        ("POST", "user", ("colleague",), {"do": "delete"}),
        ("PATCH", "api-user-detail", ("colleague",), {"groups": ["hush-group"]}),
        ("DELETE", "api-user-detail", ("colleague",), None),
        ("POST", "api-user-password", ("colleague",), {}),
        ("POST", "groups", (), {"name": "new"}),
        ("POST", "api-group-list", (), {"name": "new"}),
        ("POST", "group-delete", (ids["group"],), None),
        ("DELETE", "api-group-detail", (ids["group"],), None),
        ("POST", "token-revoke", (ids["their_token"],), None),
        ("DELETE", "api-token-detail", (ids["their_token"],), None),
    ):
        table.write(GLOBAL_ADMINS, method, route, *args, body=body)

    table.read(ANY_ADMIN, "grants api-grant-list")
    for grant, allowed in {"grant": DEPT_ADMINS, "their_grant": ADMINS}.items():
        table.read(allowed, "api-grant-detail", ids[grant])
        table.write(allowed, "DELETE", "api-grant-detail", ids[grant])
        table.write(allowed, "POST", "grant-revoke", ids[grant])
    for allowed, place in (
        (DEPT_ADMINS, {"cluster": CLUSTER, "quota": "ads"}),
        (ADMINS, {"cluster": CLUSTER, "quota": "hush-sibling"}),
        (ADMINS, {"cluster": CLUSTER}),
        (GLOBAL_ADMINS, {}),
    ):
        table.write(allowed, "POST", "api-grant-list", body={"user": "nobody", "role": "editor", **place})
        table.write(allowed, "POST", "grants", body={"kind": "user", "name": "nobody", "role": "editor", **place})
