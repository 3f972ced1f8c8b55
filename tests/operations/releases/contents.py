"""Prints what today's code finds in a stored database. It runs as a process of its own, on that database."""

import json
from datetime import UTC, date
from decimal import Decimal

import django

PASSWORD, TOKEN = "a long pass phrase", "kui_example"


def contents():
    from django.contrib.auth.models import User

    from koordui.accounts import tokens
    from koordui.accounts.access import Access
    from koordui.accounts.models import Grant, QuotaIdentity, Role
    from koordui.audit.history import History, entries_of_quota
    from koordui.audit.models import AuditEntry
    from koordui.changes.models import Change, Pin
    from koordui.changes.permissions import visible_changes
    from koordui.usage import reports, statements
    from koordui.usage.models import Price, PriceList, Sample

    change = Change.objects.get(author__username="admin")
    entry = AuditEntry.objects.get(change=change.pk)
    cluster, lead = change.cluster, Access(User.objects.get(username="team-lead"))
    team = QuotaIdentity.objects.get(name="team", current=True)
    report = reports.report(lead, cluster, date(1970, 1, 1), date(1970, 1, 1))
    prices = PriceList(currency="EUR", prices=[Price("cpu", "", date(1970, 1, 1), Decimal(30), Decimal(3))])
    statement = statements.Statement(lead, cluster, prices, statements.StatementQuery(date(1970, 1, 1), UTC))
    return {
        "identity": [team.key, team.parent_key, team.namespaces, bool(team.uid)],
        "the lead's subtrees": sorted(lead.subtrees(Role.EDITOR, cluster)),
        "the lead's history": [entry.action for entry in History(lead, {}, entries_of_quota(team))],
        "the lead's changes": visible_changes(lead, cluster).count(),
        "the lead's usage": [[line.quota, line.used, line.deleted] for line in report.rows],
        "the lead's statement": [[group.name, str(group.amount)] for group in statement.groups()],
        "users": {user.username: user.check_password(PASSWORD) for user in User.objects.all()},
        "token": tokens.authenticate(TOKEN).user.username,
        "grants": {grant.user.username: [grant.get_role_display(), grant.quota] for grant in Grant.objects.all()},
        "change": [
            change.state,
            change.reason,
            [(operation.name, operation.after["min"]) for operation in change.operations],
        ],
        "steps": [[str(step), step.state] for step in change.steps.all()],
        "pins": [[str(pin), pin.document["min"]] for pin in Pin.objects.all()],
        "entry": [entry.actor, entry.action, entry.before["min"], entry.after["min"], entry.outcome],
        "history": list(AuditEntry.objects.order_by("pk").values_list("action", flat=True)),
        "usage": {sample.minute: sample.series()["team"].totals["cpu"] for sample in Sample.objects.all()},
    }


if __name__ == "__main__":
    django.setup()
    print(json.dumps(contents()))
