"""The loop that gives the simulated Job controller and scheduler a turn whenever the cluster changes."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NoReturn

from koordui.cluster.connection import ApiError
from koordui.core.pods import POD, Pod
from koordui.sandbox.client import Client, concurrently
from koordui.sandbox.demo.cache import ClusterCache
from koordui.sandbox.demo.evictions import Revoker, evict, preempt
from koordui.sandbox.demo.informer import ignoring_stale_objects, key_of
from koordui.sandbox.demo.jobs import record_refusal, sync_jobs
from koordui.sandbox.demo.scheduler import bind, decide, mark_unschedulable
from koordui.sandbox.resources import Manifest

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5
_RETRY_SECONDS = 30
"""How often pods are tried again when only the nodes' usage has changed. It is longer if a turn is slow."""
_WATCH_DELAY_SECONDS = 30
"""The longest wait for the cache to show a write."""


class ControlLoop:
    def __init__(self, client: Client, cache: ClusterCache) -> None:
        self.client, self.cache = client, cache
        self._refusals: dict[str, str] = {}
        """The last reason that was recorded for each Job, by its uid."""
        self._revoker = Revoker()

    def run(self, is_current: Callable[[], bool]) -> NoReturn:
        """Acts only while `is_current` says that the cache has the whole cluster."""
        while True:
            while not is_current():
                time.sleep(_PAUSE_SECONDS)
            self.cache.changed.clear()
            started = time.thread_time()
            try:
                self._sync_jobs()
                self._schedule()
                self._revoke()
            except ApiError as error:
                log.warning("The simulator will try again: %s", error)
                if error.transient:
                    self.cache.changed.set()
            spent = time.thread_time() - started
            time.sleep(max(_PAUSE_SECONDS, spent))
            self.cache.changed.wait(_RETRY_SECONDS * max(1, spent))

    def _sync_jobs(self) -> None:
        with self.cache.lock:
            if not (self.cache.jobs or any(self.cache.job_pods.values())):
                return
            decisions = sync_jobs(self.cache.jobs, self.cache.job_pods, self.cache.admission_inputs(time.time()))
        self._delete(decisions.deleted)
        for job, pods in decisions.created:
            self._create(job, pods)
        for job, reason in decisions.refusals:
            self._refuse(job, reason)

    def _create(self, job: Manifest, pods: list[Manifest]) -> None:
        keys: list[str] = []
        try:
            concurrently(lambda pod: keys.append(key_of(self.client.create(pod))), pods)
        except ApiError as error:
            if error.transient:
                raise
            self._refuse(job, str(error))
        finally:
            self._await(keys, lambda pod: pod is not None)

    def _refuse(self, job: Manifest, reason: str) -> None:
        if self._refusals.get(job["metadata"]["uid"]) != reason:
            self._refusals[job["metadata"]["uid"]] = reason
            log.warning("The Job %s cannot create its pods: %s", key_of(job), reason)
            record_refusal(self.client, job, reason, time.time())

    def _schedule(self) -> None:
        with self.cache.lock:
            if not self.cache.pending:
                return
            decisions = decide(self.cache.start_inputs(now := time.time()), self.cache.pending.values())
        self._write(partial(preempt, self.client, pod, message, now) for pod, message in decisions.victims)
        self._await_deletion(pod for pod, _ in decisions.victims)
        self._write(partial(bind, self.client, pod, assignment) for pod, assignment in decisions.bindings)
        self._await(
            [pod.key for pod, _ in decisions.bindings], lambda pod: pod is None or bool(pod.node or pod.deleted)
        )
        self._write(partial(mark_unschedulable, self.client, pod, message, now) for pod, message in decisions.messages)

    def _revoke(self) -> None:
        with self.cache.lock:
            if not self.cache.config.revoking:
                self._revoker = Revoker()
                return
            victims = self._revoker.victims(self.cache.start_inputs(time.time()))
        self._write(partial(evict, self.client, pod) for pod in victims)
        self._await_deletion(victims)

    def _delete(self, pods: list[Pod]) -> None:
        self._write(partial(self.client.delete, POD.name, pod.name, pod.namespace) for pod in pods)
        self._await_deletion(pods)

    def _await_deletion(self, pods: Iterable[Pod]) -> None:
        self._await([pod.key for pod in pods], lambda pod: pod is None or pod.deleted is not None)

    def _write(self, requests: Iterable[Callable[[], None]]) -> None:
        def send(request: Callable[[], None]) -> None:
            with ignoring_stale_objects():
                request()

        concurrently(send, requests)

    def _await(self, keys: list[str], is_written: Callable[[Pod | None], bool]) -> None:
        """Waits until the cache shows the writes to these pods, so that no turn gives the same room away twice."""
        deadline = time.monotonic() + _WATCH_DELAY_SECONDS
        while keys and time.monotonic() < deadline:
            time.sleep(0.02)
            with self.cache.lock:
                keys = [key for key in keys if not is_written(self.cache.records(POD).get(key))]
