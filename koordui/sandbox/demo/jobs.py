"""Plays the Job controller and the pod webhooks: it keeps as many pods as each Job runs at once. None ever finishes."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from koordui.core.pods import Pod
from koordui.core.problems import Invalid
from koordui.sandbox.client import Client
from koordui.sandbox.demo.cache import JOB, JOB_UID_LABEL
from koordui.sandbox.demo.nodes import timestamp
from koordui.sandbox.resources import RESOURCES, Manifest, Resource
from quotas.engine.admission_inputs import AdmissionInputs
from quotas.engine.workload_manifests import read_workload

_EVENTS = Resource("v1", "events", namespaced=True)
_MAX_CREATED = 500
"""How many pods of one Job are created before the scheduler gets a turn."""


class JobDecisions(NamedTuple):
    created: list[tuple[Manifest, list[Manifest]]]
    """Each Job that lacks pods, with their manifests."""
    deleted: list[Pod]
    refusals: list[tuple[Manifest, str]]
    """Each Job whose next pod is refused, with the reason."""


def sync_jobs(jobs: Iterable[Manifest], pods: Mapping[str, Mapping[str, Pod]], inputs: AdmissionInputs) -> JobDecisions:
    """`pods` has the existing pods by the uid of their Job. Those whose Job is gone are deleted."""
    decisions, orphans = JobDecisions([], [], []), dict(pods)
    for job in jobs:
        existing = sorted(orphans.pop(job["metadata"]["uid"], {}).values(), key=lambda pod: not pod.node)
        if job["spec"].get("suspend") or job["metadata"].get("deletionTimestamp"):
            decisions.deleted.extend(existing)
        else:
            _sync_job(job, existing, inputs, decisions)
    decisions.deleted.extend(pod for left in orphans.values() for pod in left.values())
    return decisions


def _sync_job(job: Manifest, existing: list[Pod], inputs: AdmissionInputs, decisions: JobDecisions) -> None:
    try:
        pod_sets = read_workload(job | {"apiVersion": RESOURCES[JOB].api_version, "kind": JOB}, inputs).pod_sets
    except Invalid as error:
        decisions.refusals.append((job, " ".join(problem.message for problem in error.problems)))
        return
    decisions.deleted.extend(existing[sum(pod_set.count for pod_set in pod_sets) :])
    wanted = itertools.chain.from_iterable(itertools.repeat(pod_set, pod_set.count) for pod_set in pod_sets)
    missing = []
    for pod_set in itertools.islice(wanted, len(existing), len(existing) + _MAX_CREATED):
        if pod_set.refusal:
            decisions.refusals.append((job, pod_set.refusal.message))
            break
        missing.append(_owned_by(job, pod_set.manifest))
    if missing:
        decisions.created.append((job, missing))


def _reference(job: Manifest) -> Manifest:
    metadata = job["metadata"]
    return {"apiVersion": RESOURCES[JOB].api_version, "kind": JOB, "name": metadata["name"], "uid": metadata["uid"]}


def _owned_by(job: Manifest, pod: Manifest) -> Manifest:
    metadata = {
        "generateName": f"{job['metadata']['name']}-",
        "namespace": job["metadata"]["namespace"],
        "labels": pod["metadata"].get("labels", {}) | {JOB_UID_LABEL: job["metadata"]["uid"]},
        "annotations": pod["metadata"].get("annotations", {}),
        "ownerReferences": [_reference(job) | {"controller": True}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]}


def record_refusal(client: Client, job: Manifest, reason: str, now: float) -> None:
    """Creates the Event that ``kubectl describe job`` shows."""
    namespace = job["metadata"]["namespace"]
    event = {
        "metadata": {"generateName": f"{job['metadata']['name']}."},
        "involvedObject": _reference(job) | {"namespace": namespace},
        "type": "Warning",
        "reason": "FailedCreate",
        "message": f"Error creating: {reason}",
        "source": {"component": "job-controller"},
        "firstTimestamp": timestamp(now),
        "lastTimestamp": timestamp(now),
        "count": 1,
    }
    client.request("POST", _EVENTS.path(namespace), event)
