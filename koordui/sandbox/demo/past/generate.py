"""Stores the demo's past: usage, demand, changes, evictions and a weekly schedule."""

import random
import uuid

from django.contrib.auth.models import User
from django.db import transaction
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Grant, Role
from koordui.audit.actors import KOORDUI
from koordui.changes import journal
from koordui.changes.models import Change
from koordui.changes.schedules.actions import create_schedule
from koordui.cluster.models import Cluster
from koordui.core.pods import Disruption, Pod
from koordui.core.problems import Invalid, Problem
from koordui.core.quantity import UNIT
from koordui.core.resources import format_resources
from koordui.db.fields import to_json
from koordui.sandbox.demo import teams
from koordui.sandbox.demo.past.edits import Edit
from koordui.sandbox.demo.past.usage import History
from koordui.usage import sampling
from koordui.usage.demand import history as demand_history
from koordui.usage.models import Sample
from koordui.usage.running_totals import DAY, to_datetime
from quotas.changes.operations import QuotaEdit, operations_for, quota_operation
from quotas.engine.evictions import BY_EVICTION_API, BY_SCHEDULER
from quotas.evictions.models import Eviction
from quotas.evictions.recording import rows_of
from quotas.scope import QuotaScope
from quotas.snapshot import Snapshot, pods_of

AUTHOR = "demo-generator"
_MARK = "Generated for the demo."
_PREEMPTED = Disruption(BY_SCHEDULER, "koord-scheduler: preempting to accommodate a higher priority pod")
_EVICTIONS = (
    (2, teams.BATCH_TEAM, _PREEMPTED),
    (3, teams.OVER_LIMIT, Disruption("TerminationByKubelet", "The node was low on resource: ephemeral-storage.")),
    (6, teams.BORROWER, _PREEMPTED),
    (9, teams.BATCH_TEAM, _PREEMPTED),
    (13, teams.MID_TEAM, Disruption("DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint")),
    (20, teams.GPU_BORROWER, Disruption(BY_EVICTION_API, "Eviction API: evicting")),
)
"""Each with its age in days, and the team whose pod it was."""


def lacks_past(cluster: Cluster, uid: str, created: int) -> bool:
    """Whether this is the demo's own cluster, with no past yet. The demo made `uid` at the minute `created`."""
    # Older samples are of another cluster, whose name was bound to the demo's afterwards.
    older = Sample.objects.filter(cluster=cluster, minute__lt=created)
    return cluster.uid == uid and not cluster.generated_until and not older.exists()


def generate(cluster: Cluster, seed: int, now: int) -> None:
    """It stores all or nothing, and replaces the samples that were taken while the demo started."""
    if missing := {team.name for team in teams.FIXED_TEAMS} - Snapshot(cluster).state.tree.quotas.keys():
        raise Invalid([Problem("not_found", "", "", f"It needs the quota {min(missing)}, which was deleted.")])
    history = History(cluster, seed, now)
    samples, demand = list(history.samples()), list(history.demand())
    evictions = _evictions(cluster, random.Random(seed), now)
    with transaction.atomic():
        cluster.update(generated_until=to_datetime(now))
        access = _author(cluster)
        sampling.backfill(cluster, samples)
        demand_history.backfill(cluster, demand)
        for edit in history.edits:
            _store_change(access, cluster, edit)
        Eviction.objects.bulk_create(evictions)
        _store_schedule(access, cluster)


def _author(cluster: Cluster) -> Access:
    """It has no password. It keeps its role, because a schedule stops when its author loses theirs."""
    user = User.objects.create_user(AUTHOR)
    Grant.objects.create(user=user, role=Role.EDITOR, cluster=cluster)
    KOORDUI.record("user.create", object=AUTHOR, reason="The demo's generated changes have this editor as author.")
    return Access(user)


def _store_change(access: Access, cluster: Cluster, edit: Edit) -> None:
    operations = [quota_operation(name, edit.before[name].spec, quota.spec) for name, quota in edit.after.items()]
    change = Change(
        cluster=cluster,
        created=to_datetime(edit.minute),
        progressed=to_datetime(edit.minute),
        author=access.user,
        source=Change.Source.API,
        reason=f"{_MARK} {edit.reason}",
        operations=operations,
        size=len(to_json(operations)),
        state=Change.State.APPLIED,
        observed=True,
    )
    journal.store(change, access.actor)


def _store_schedule(access: Access, cluster: Cluster) -> None:
    """The team asks for less than its max, so a higher one changes no runtime, whenever the window is open."""
    maximum = Snapshot(cluster).state.tree.quotas[teams.SCHEDULED].max["cpu"]
    edit = QuotaEdit("update", teams.SCHEDULED, fields={"max": format_resources({"cpu": maximum + 16 * UNIT})})
    operations = operations_for(QuotaScope(access, cluster), [edit])
    reason = f"{_MARK} Leave room for retraining at night and at weekends."
    create_schedule(access, cluster, operations, "daily 20:00-08:00, weekends", "Europe/Berlin", reason)


def _evictions(cluster: Cluster, chance: random.Random, now: int) -> list[Eviction]:
    """Each evicted pod is like one that its team runs now at its lowest priority."""
    snapshot, pods = Snapshot(cluster), list[Pod]()
    for number, (days, team, mark) in enumerate(_EVICTIONS, 1):
        keys = [sums.key for sums in snapshot.demand if snapshot.state.tree.place(sums.key).quota == team]
        if not (running := sorted(pods_of(cluster, keys, "assigned"), key=lambda pod: pod.key)):
            continue
        lowest = min(pod.priority or 0 for pod in running)
        like = chance.choice([pod for pod in running if (pod.priority or 0) == lowest])
        mark = replace(mark, time=(now - days * DAY - chance.randrange(DAY // 2)) * 60)
        uid = str(uuid.UUID(int=chance.getrandbits(128), version=4))
        pods.append(replace(like, name=f"{team}-generated-{number}", uid=uid, disruption=mark))
    rows = rows_of(cluster, pods)
    for row in rows:
        row.generated = True
    return rows
