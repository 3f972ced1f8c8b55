from typing import Any, NoReturn

from django.db import models
from django.utils import timezone

from koordui.db.fields import StructField

OPEN_OUTCOMES = ("proposed", "scheduled", "queued")
FILTERED_COLUMNS = ("object", "actor", "action", "outcome", "cluster")
"""The columns that have an exact filter, ordered from the most distinct values to the fewest."""


class AppendOnlyQuerySet(models.QuerySet["AuditEntry"]):
    def update(self, **values: Any) -> NoReturn:
        raise TypeError("The audit history is append-only.")

    def delete(self) -> NoReturn:
        raise TypeError("The audit history is append-only.")

    def settle(self, outcome: str, detail: str = "") -> None:
        """Set the outcome of proposed, scheduled or queued entries. This is the only update that the history allows."""
        models.QuerySet.update(self.filter(outcome__in=OPEN_OUTCOMES), outcome=outcome, detail=detail)


class AuditEntry(models.Model):
    """One thing that someone did to one object. It has names and no foreign keys, so it outlives the object."""

    time = models.DateTimeField(default=timezone.now)
    actor = models.TextField()
    """A username or, for an edit made outside koordui, the Kubernetes field manager."""
    approver = models.TextField(db_default="", default="")
    """Who approved it, if it began as a proposal."""
    token = models.TextField(default="")
    address = models.TextField(default="")
    action = models.TextField()
    """``kind.verb``, such as ``quota.update``."""
    cluster = models.TextField(default="")
    object = models.TextField(default="")
    scope = models.TextField(default="")
    """For a quota, its path at the time, as keys (``/dept/team~2/``). A role on one of those may read the entry."""
    before: StructField[Any] = StructField(null=True)
    after: StructField[Any] = StructField(null=True)
    reason = models.TextField(default="")
    outcome = models.TextField(default="applied")
    detail = models.TextField(default="")
    """The explanation of the outcome. If the cluster refused the change, this is the cluster's message."""
    source = models.TextField(default="")
    change = models.BigIntegerField(null=True, db_index=True)

    objects = AppendOnlyQuerySet.as_manager()

    class Meta:
        db_table = "audit_entry"
        # Each index also has the columns with fewer values, so that a single index covers any mix of filters.
        indexes = [
            models.Index(fields=["time", "id"], name="audit_time"),
            models.Index(fields=["outcome", "action", "time", "id", "cluster"], name="audit_outcome_action"),
            *(
                models.Index(fields=[column, "time", "id", *FILTERED_COLUMNS[position + 1 :]], name=f"audit_{column}")
                for position, column in enumerate(FILTERED_COLUMNS)
            ),
        ]

    def __str__(self) -> str:
        return f"{self.actor} {self.action} {self.object}"

    def save(self, **options: Any) -> None:
        options["force_insert"] = True
        super().save(**options)

    def delete(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("The audit history is append-only.")
