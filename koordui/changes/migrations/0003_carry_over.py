"""Gives the changes that 0.1.0 stored what the new columns and the table of lent objects need."""

from typing import Any

from django.conf import settings
from django.db import migrations


def carry_over(apps: Any, editor: object) -> None:
    changes, lent = apps.get_model("changes", "Change").objects, apps.get_model("changes", "LentObject").objects
    users = apps.get_model(settings.AUTH_USER_MODEL).objects

    # Nobody noted which quotas these sentences name, so only readers of the whole cluster get them.
    for field in ("harms", "problems", "loan_problems"):
        for pk, problems in list(changes.exclude(**{field: []}).values_list("pk", field)):
            changes.filter(pk=pk).update(**{field: [problem | {"mentions": ["*"]} for problem in problems]})

    for pk, name in list(changes.filter(state__in=("queued", "applying")).values_list("pk", "decided_by")):
        changes.filter(pk=pk).update(approver=users.filter(username=name).first())

    for loan in list(changes.filter(loan__in=("running", "stuck")).order_by("progressed")):
        done = loan.steps.filter(state="done").order_by("pk").values_list("operation", flat=True)
        undos: dict[tuple[str, str], dict[str, Any]] = {}
        for operation in loan.operations if loan.state == "applied" else done:
            key = {"kind": operation["kind"], "name": operation["name"]}
            undo = undos.setdefault((key["kind"], key["name"]), key | {"after": operation["before"]})
            undo["before"] = operation["after"]
        for (kind, name), undo in undos.items():
            lent.create(change=loan, kind=kind, name=name, undo=undo)


class Migration(migrations.Migration):
    dependencies = [("changes", "0002_loans_and_locks")]

    operations = [migrations.RunPython(carry_over, migrations.RunPython.noop)]
