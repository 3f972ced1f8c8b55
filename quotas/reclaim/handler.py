"""How the write path authorises, checks and sends evictions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from django.urls import reverse
from msgspec.structs import replace

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.changes.handlers import Handler
from koordui.changes.operations import Document, Locks, Operation
from koordui.cluster import workqueue
from koordui.cluster.client import ApiClient, LiveObject
from koordui.cluster.connection import ApiError
from koordui.cluster.models import Cluster
from koordui.cluster.watches import PODS
from koordui.core.pods import POD, Pod
from koordui.core.problems import Invalid, Problem
from quotas.changes.operations import KIND as QUOTA
from quotas.engine.reclaim.review import require_justified
from quotas.evictions.models import Eviction
from quotas.evictions.recording import record_reclaim
from quotas.reclaim import client
from quotas.reclaim.operations import IDENTITY, KIND, goal_of, gone_problem, is_running, to_document, trials_for
from quotas.reclaim.preview import victims_of

_CATCH_UP_SECONDS = 5


class EvictionHandler(Handler[Pod]):
    kind = KIND
    source = PODS
    editable = False
    preview_template = "quotas/reclaim/preview.html"
    operations_template = "quotas/reclaim/victims.html"

    @property
    def topic(self) -> str:
        return workqueue.POD_REQUEST_SUMS

    def documents(self, record: Pod) -> Mapping[str, Document]:
        return {record.key: to_document(record)} if is_running(record) else {}

    def records(self, cluster: Cluster, names: Collection[str]) -> Mapping[str, Pod]:
        return PODS.records(cluster, names)

    def normalize(self, document: dict[str, Any]) -> object:
        return [document[field] for field in IDENTITY]

    def rebase_or_conflict(self, operation: Operation, now: Document) -> tuple[Operation, Problem | None]:
        """Until the worker has planned its steps, an operation is `exact`. After that, a pod that has gone is done."""
        if self.same(now, operation.before):
            return operation, None
        if now is None and not operation.exact:
            return replace(operation, before=None), None
        return operation, gone_problem(operation.name)

    def present(self, name: str, document: dict[str, Any]) -> Any:
        return document

    def url(self, cluster: str, name: str) -> str:
        return f"{reverse('pods', args=[cluster])}?{urlencode({'search': name})}"

    def retry_url(self, cluster: str, operation: Operation) -> str:
        goal = goal_of(operation)
        query = f"?{urlencode({'workload': goal.workload})}" if goal.workload else ""
        return reverse("quota-reclaim", args=[cluster, goal.quota]) + query

    def check_write(
        self, access: Access, cluster: Cluster, operations: list[Operation], role: Role, after: Sequence[Operation] = ()
    ) -> list[Problem]:
        message = f"Reclaiming needs the {role.label.lower()} role on the whole cluster."
        return [] if access.has(role, cluster) else [Problem("permission_denied", "", "", message)]

    def locks(self, operation: Operation) -> Locks:
        """Each reclaim must see what the one before it evicted. It also relies on the mins of both quotas."""
        document = operation.before or {}
        return {"reclaim": True} | {f"{QUOTA}/{document[field]}": False for field in ("quota", "for_quota")}

    def fetch(self, api: ApiClient, cluster: Cluster, operation: Operation) -> LiveObject[Pod] | None:
        live = api.get(POD, *operation.name.split("/"))
        return live if live and live.metadata.uid == (operation.before or {})["uid"] else None

    def plan(
        self, api: ApiClient, cluster: Cluster, operations: list[Operation], mirror_current: bool
    ) -> list[Operation]:
        topics = (workqueue.POD_NODES, workqueue.POD_REQUEST_SUMS)
        if not (mirror_current and all(workqueue.catch_up(cluster, topic, _CATCH_UP_SECONDS) for topic in topics)):
            raise ApiError(0, "koordui's copy of the cluster is out of date, so it cannot check the reclaim again.")
        victims = victims_of(cluster, operations)
        require_justified(trials_for(cluster, goal_of(operations[0])), victims)
        if refusals := client.refusals(api, victims):
            raise Invalid(refusals)
        return operations

    def check_remaining(self, api: ApiClient, cluster: Cluster, steps: list[Operation]) -> None:
        """Minutes can have passed, in which the owed pods were deleted, or others took the room that was freed."""
        running = [step for step in steps if (live := self.fetch(api, cluster, step)) and is_running(live.record)]
        gone = [step for step in steps if step not in running]
        mirror_current = cluster.mirror_fresh and len(self.mirrored_steps(cluster, gone)) == len(gone)
        if running:
            self.plan(api, cluster, running, mirror_current)

    def send(
        self, api: ApiClient, cluster: Cluster, step: Operation, live: LiveObject[Pod] | None
    ) -> LiveObject[Pod] | None:
        assert live
        client.evict(api, live.record)
        return None

    def record_step(self, cluster: Cluster, change_id: int, step: Operation, live: LiveObject[Pod] | None) -> None:
        uid = (step.before or {})["uid"]
        pod = live.record if live else PODS.records(cluster, [step.name]).get(step.name)
        if not (pod and pod.uid == uid):
            # It went while the worker was down. If that was by an eviction, the watcher has recorded one.
            if not Eviction.objects.filter(cluster=cluster, uid=uid).exists():
                return
            namespace, name = step.name.split("/")
            pod = Pod(namespace, name, uid=uid)
        record_reclaim(cluster, pod, change_id, goal_of(step).quota)

    def mirrored_steps(self, cluster: Cluster, steps: Iterable[Operation]) -> Collection[str]:
        uids = {step.name: (step.before or {})["uid"] for step in steps}
        pods = PODS.records(cluster, uids)
        return uids.keys() - {key for key, pod in pods.items() if pod.uid == uids[key] and is_running(pod)}
