"""The worker keeps the policy current and releases pods. After a switch off, it removes the policy and every gate."""

from contextlib import suppress
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import F
from django.utils import timezone

from koordui.audit.actors import KOORDUI
from koordui.cluster import workqueue
from koordui.cluster.client import api_for
from koordui.cluster.connection import ApiError
from koordui.cluster.leases import HeldLease, lease
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from quotas.enforcement import gates, policy
from quotas.enforcement.manifests import policy_spec
from quotas.enforcement.models import EnforcementStatus, PodNarrowing
from quotas.enforcement.releasing import Behind, awaits_gang, release_pods
from quotas.engine.enforcement import POLICY_NAME
from quotas.watches import QUOTAS

_PACE = min(settings.TICK_SECONDS, 1)
CHECK_WHILE_ON = timedelta(seconds=5 * _PACE)
CHECK_WHILE_OFF = timedelta(seconds=30 * _PACE)
LIFT_FOR = timedelta(seconds=max(30 * _PACE, 5))
"""Each API server goes on gating pods for a moment after the policy is deleted."""

_looked: dict[int, datetime] = {}
"""When this process last asked each cluster for the API and the permissions."""
_decided: dict[int, int] = {}
"""The generation of each cluster at which this process last decided on its gated pods."""


def _has_passed(interval: timedelta, since: datetime | None) -> bool:
    return since is None or abs(timezone.now() - since) >= interval


def has_work(status: EnforcementStatus) -> bool:
    """A cluster that lacks the API or the permissions is asked once by each process, and when an admin wants it."""
    cluster = status.cluster
    if status.switched_off or status.check_wanted or cluster.enforce_budgets:
        return True
    if cluster.pk in _looked and status.supported is False and not status.policy_found:
        return False
    return cluster.mirror_fresh and _has_passed(CHECK_WHILE_OFF, status.policy_checked)


def work(cluster_id: int) -> None:
    # Check again after releasing the lease: another task may have found it taken, and left its work undone.
    while True:
        with lease(f"budgets/{cluster_id}") as held:
            if not held:
                return
            _Pass(Cluster.objects.get(pk=cluster_id), held).run()
        if not EnforcementStatus.objects.filter(cluster=cluster_id, due=True).exists():
            return


class _Pass:
    def __init__(self, cluster: Cluster, held: HeldLease) -> None:
        self.cluster, self.held, self.api = cluster, held, api_for(cluster)
        self.status = EnforcementStatus.of(cluster)
        self.due = self.status.due
        if self.due:
            self.status.update(due=False)
            # Whoever asked for this pass may have changed these since they were read.
            self.cluster = Cluster.objects.get(pk=cluster.pk)
            self.status = EnforcementStatus.of(self.cluster)

    def run(self) -> None:
        cluster, status = self.cluster, self.status
        if not has_work(status):
            return
        shown = self._shown()
        try:
            self._look_after_policy()
        except ApiError as error:
            # A check that gets no answer says nothing about a policy that was right.
            message = "" if error.transient and status.state == status.State.ON else error.explained
            status.update(policy_error=message, policy_checked=timezone.now(), check_wanted=False)
        if cluster.enforce_budgets:
            self._release()
        elif status.switched_off:
            self._lift_all()
        if self._shown() != shown:
            Cluster.objects.filter(pk=cluster.pk).update(generation=F("generation") + 1)

    def _shown(self) -> object:
        """What open pages show, so that they must refresh if it changes."""
        status = self.status
        return status.state, status.working, status.policy_problem, status.pod_error, status.unsupported_reason

    # The policy

    def _look_after_policy(self) -> None:
        cluster, status = self.cluster, self.status
        unknown = status.check_wanted or status.supported is None or cluster.pk not in _looked
        needed = cluster.enforce_budgets and not status.supported
        if unknown or (needed and _has_passed(CHECK_WHILE_OFF, _looked[cluster.pk])):
            self._check_support()
        if cluster.enforce_budgets:
            self._keep_policy()
        elif status.switched_off:
            if not status.policy_removed and _has_passed(CHECK_WHILE_ON, status.policy_checked):
                self._remove_policy()
        else:
            self._look_for_policy()
        if status.check_wanted:
            status.update(check_wanted=False)

    def _check_support(self) -> None:
        try:
            reason = policy.api_problem(self.api.read) or policy.missing_permissions(self.api)
        except ApiError as error:
            if error.transient:
                raise
            reason = f"koordui cannot tell whether it may enforce budgets: {error}"
        self.status.update(supported=not reason, unsupported_reason=reason, policy_checked=None)
        _looked[self.cluster.pk] = timezone.now()

    def _read_policy(self) -> policy.PolicyClient | None:
        """None if the cluster lacks the API. The version is looked up each time, because an upgrade can change it."""
        version = policy.served_version(self.api.read)
        return policy.PolicyClient(self.api, version) if version else None

    def _found(self, found: bool, digest: str = "", error: str = "") -> None:
        self.status.update(policy_found=found, policy_digest=digest, policy_error=error, policy_checked=timezone.now())

    def _look_for_policy(self) -> None:
        try:
            client = self._read_policy()
        except ApiError as error:
            if error.transient:
                raise
            client = None
        if client is None and self.status.supported:
            self._check_support()
        self._found(bool(client and client.complete))

    def _keep_policy(self) -> None:
        cluster, status = self.cluster, self.status
        if not status.keys_digest and cluster.synced:
            workqueue.enqueue(cluster, QUOTAS.name)
            workqueue.reconcile(cluster.pk, "quotas")
            status.refresh_from_db(fields=["keys_digest"])
        outdated = status.policy_digest != status.keys_digest and not (status.policy_error or cluster.held)
        if not (outdated or _has_passed(CHECK_WHILE_ON, status.policy_checked)):
            return
        status.refresh_from_db(fields=["keys", "keys_digest"])
        if status.keys is None:
            return
        if not (client := self._read_policy()):
            self._found(False, error=policy.NO_API)
            return
        differing = client.differing(policy_spec(status.keys))
        # The database of a held cluster may be from a backup, and enforcement may have been switched off since.
        if differing and (cluster.held or not cluster.synced):
            self._found(client.complete)
            return
        was_current = status.policy_is_current
        if differing:
            self._found(client.complete)
            self.held.renew()
        changed = [kind.name for kind, spec in differing.items() if client.write(kind, spec)]
        if changed and was_current:
            reason = f"Someone had edited or deleted the {' and the '.join(changed)} {POLICY_NAME}."
            KOORDUI.record("cluster.restore_policy", cluster=cluster.name, object=cluster.name, reason=reason)
        self._found(True, status.keys_digest)

    def _remove_policy(self) -> None:
        if client := self._read_policy():
            if self._is_newer_than_switch(client):
                self._end_stopping()
                self._found(client.complete)
                return
            self.held.renew()
            client.delete()
        self._found(False)
        self._while_stopping(policy_removed=timezone.now())

    def _is_newer_than_switch(self, client: policy.PolicyClient) -> bool:
        """A backup from the middle of a switch off must not remove the policy of a later switch on."""
        assert self.status.switched_off
        switched = self.status.switched_off - timedelta(seconds=self.cluster.clock_skew)
        created = (found.metadata.creation_timestamp for found in client.stored.values())
        return self.cluster.held and any(time and time > switched for time in created)

    def _while_stopping(self, **fields: object) -> None:
        """Save nothing if an admin has switched again meanwhile."""
        EnforcementStatus.objects.filter(pk=self.status.pk, switched_off=self.status.switched_off).update(**fields)
        vars(self.status).update(fields)

    def _end_stopping(self) -> None:
        self._while_stopping(switched_off=None, policy_removed=None)

    # The pods

    def _release(self) -> None:
        cluster, status = self.cluster, self.status
        if not (cluster.synced and cluster.mirror_fresh):
            return
        if not (self.due or status.failed_pods or _decided.get(cluster.pk) != cluster.generation):
            status.update(worked=timezone.now())
            return
        _decided.pop(cluster.pk, None)
        with suppress(Behind):
            failures = release_pods(cluster, self.held)
            self._worked({key: failure.message for key, failure in failures.items()})
            if not awaits_gang(cluster):
                _decided[cluster.pk] = cluster.generation

    def _lift_all(self) -> None:
        """The first and the last time, it asks the API server for the pods, since the mirror may lag."""
        cluster, status = self.cluster, self.status
        last = status.policy_removed is not None and _has_passed(LIFT_FOR, status.policy_removed)
        try:
            live = last or self.due or not (cluster.synced and cluster.mirror_fresh)
            pods = gates.live_gated_pods(self.api) if live else gates.gated_pods(PODS.rows(cluster))
        except ApiError as error:
            status.update(pod_error=error.explained)
            return
        if Cluster.objects.filter(pk=cluster.pk, enforce_budgets=True).exists():
            return
        errors = gates.lift(self.api, pods)
        self._worked({key: error.explained for key, error in errors.items()})
        if last and not errors:
            PodNarrowing.objects.filter(cluster=cluster).delete()
            self._end_stopping()

    def _worked(self, errors: dict[str, str]) -> None:
        first = min(errors, default="")
        message = first and f"Pod {first}: {errors[first]}"
        self.status.update(worked=timezone.now(), failed_pods=len(errors), pod_error=message)
