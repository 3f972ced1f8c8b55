"""Warnings for the cases in which the result of the quota check alone would mislead."""

from collections.abc import Iterator

import msgspec
from msgspec import field
from msgspec.structs import replace

from koordui.cli.evaluate.objects import ObjectStore
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG
from koordui.core.grouping import grouped
from koordui.core.kinds import ApiStruct, Metadata
from koordui.core.manifests import Manifest
from koordui.core.nodes import NODE
from koordui.core.pods import QUOTA_LABEL
from koordui.core.problems import Problem
from koordui.core.scheduler_profiles import read_profiles
from koordui.core.selectors import Selector
from koordui.core.units import humanize
from koordui.core.wording import counted, listed
from quotas.engine.conditions import overuse
from quotas.engine.records import BUILT_IN, ROOT
from quotas.engine.status import SchedulerState

_MIN_AVAILABLE = "gang.scheduling.koordinator.sh/min-available"
_SCHEDULER_LABEL = "scheduling.koordinator.sh/scheduler-name"
_QUOTA_REFUSALS = ("Insufficient quotas", "Insufficient non-preemptible quotas")


class _ColocationProfileSpec(ApiStruct):
    selector: Selector = field(default_factory=Selector)
    namespace_selector: Selector = field(default_factory=Selector)


class _ColocationProfile(ApiStruct):
    metadata: Metadata
    spec: _ColocationProfileSpec = field(default_factory=_ColocationProfileSpec)


def unchecked_parents(state: SchedulerState) -> Iterator[Problem]:
    if state.config.enable_check_parent_quota:
        return
    for name in state.tree.children:
        if name != ROOT and (excess := overuse(state, state.statuses[name])):
            message = (
                f"{name} uses more {listed(excess)} than its limit. The scheduler allows that, because "
                "enableCheckParentQuota is off: it checks a pod only against the pod's own quota."
            )
            yield Problem("parent_unchecked", name, "", message)


class WorkloadReviewer:
    """Corrects the explanation of a workload where something other than the quota check decides."""

    def __init__(self, state: SchedulerState, objects: ObjectStore, manifests: list[Manifest]) -> None:
        """Raises Invalid."""
        self.state, self.has_nodes = state, bool(objects.all(NODE))
        config_map = objects.get(CONFIG_MAP, SCHEDULER_CONFIG)
        self.schedulers = list(read_profiles(config_map))
        """The scheduler names that koord-scheduler serves."""
        self.profiles = {
            manifest.name: _profile(manifest) for manifest in manifests if manifest.kind == "ClusterColocationProfile"
        }
        leaves = (name for name in state.statuses if name not in state.tree.children and state.has_runtime(name))
        over = (name for name in leaves if overuse(state, state.statuses[name]))
        self.overusing = grouped((ancestor, name) for name in over for ancestor in state.tree.lineage(name)[1:])
        """For each quota, the leaves below it that use more than their limit."""

    def review(self, workload: CheckedWorkload) -> Iterator[Problem]:
        """Replaces advice that would not help, and yields warnings that say why."""
        explanation, pod = workload.explanation, workload.pods[0]
        if explanation.admission.admitted and any(words in pod.unscheduled for words in _QUOTA_REFUSALS):
            summary = (
                f"{explanation.admission.reason} At its last attempt the scheduler refused it for lack of quota, "
                "but it will try again."
            )
            workload.explanation = replace(explanation, summary=summary)
        for check in (
            self._no_nodes,
            self._colocation_profiles,
            self._other_scheduler,
            self._pods_in_parent,
            self._gang,
            self._held_by_borrowers,
        ):
            yield from check(workload)
        yield from _label_on_owner(workload)

    def _no_nodes(self, workload: CheckedWorkload) -> Iterator[Problem]:
        causes = workload.explanation.causes
        if self.has_nodes or not any(cause.binding == "cluster" for cause in causes):
            return
        message = "The state has no nodes, so koordui cannot tell how much a quota can borrow."
        causes = [replace(cause, message=message) if cause.binding == "cluster" else cause for cause in causes]
        remedy = "Add the cluster's nodes to the state, and evaluate again."
        workload.explanation = replace(workload.explanation, causes=causes, remedy=remedy, suggestion=None)
        yield Problem("no_nodes", "", "", message)

    def _matching_profiles(self, workload: CheckedWorkload) -> list[_ColocationProfile]:
        """The profiles that would change an applied workload. They have already changed pods that exist."""
        labels, profiles = workload.pods[0].labels, self.profiles.values() if workload.manifest else ()
        return [profile for profile in profiles if profile.spec.selector.matches(labels)]

    def _colocation_profiles(self, workload: CheckedWorkload) -> Iterator[Problem]:
        for profile in self._matching_profiles(workload):
            condition = "" if profile.spec.namespace_selector == Selector() else ", if it selects their namespace"
            message = (
                f"The ClusterColocationProfile {profile.metadata.name} matches these pods{condition}, but the quota "
                "check ignores it. A profile can turn their cpu and memory into batch or mid resources, and set their "
                "quota and scheduler."
            )
            yield Problem("colocation_profile", workload.name, "", message)

    def _other_scheduler(self, workload: CheckedWorkload) -> Iterator[Problem]:
        pod = workload.pods[0]
        # The API server fills in the name, so only a hand-written state has a stored pod without one.
        scheduler = pod.labels.get(_SCHEDULER_LABEL) or pod.scheduler or (workload.manifest and "default-scheduler")
        if not scheduler or scheduler in self.schedulers or self._matching_profiles(workload):
            return
        admission = workload.explanation.admission
        if admission.admitted and (not workload.manifest or admission.quota in (None, *BUILT_IN)):
            return
        message = (
            f"These pods go to {scheduler}, which does not enforce quota. They can start even if they do not fit, "
            f"and then they count as used. To enforce their quota, set schedulerName: {self.schedulers[0]}."
        )
        if not admission.admitted:
            remedy = f"No quota change is needed, as {scheduler} does not enforce quota."
            workload.explanation = replace(workload.explanation, remedy=remedy)
        yield Problem("other_scheduler", workload.name, "schedulerName", message)

    def _pods_in_parent(self, workload: CheckedWorkload) -> Iterator[Problem]:
        name, state = workload.explanation.admission.quota, self.state
        if not workload.manifest or not name or state.config.support_parent_quota_submit_pod:
            return
        if state.tree.quotas[name].is_parent:
            message = (
                f"Koordinator's pod webhook denies these pods, because {name} is a parent quota. "
                "Put them in a leaf quota, or turn on the feature gate SupportParentQuotaSubmitPod."
            )
            yield Problem("pods_in_parent", workload.name, "", message)

    def _gang(self, workload: CheckedWorkload) -> Iterator[Problem]:
        text, explanation = workload.pods[0].annotations.get(_MIN_AVAILABLE, ""), workload.explanation
        # Some members of an existing gang may be running or belong to another workload, so only applied ones count.
        if not workload.manifest or not (text.isdecimal() and len(text) < 10):
            return
        min_available, fitting = int(text), explanation.fitting
        if min_available > explanation.pods:
            outcome = f"This workload has only {explanation.pods:,}, so no pod starts until the gang has more members."
        elif explanation.admission.admitted:
            return
        elif fitting >= min_available:
            outcome = f"The quota has room for {fitting:,}, so the gang can start with those while the rest wait."
        else:
            outcome = f"The quota has room for {fitting:,}, so no pod starts."
        message = f"The gang needs {counted(min_available, 'pod')} to start. {outcome}"
        yield Problem("gang_minimum", workload.name, "", message)

    def _held_by_borrowers(self, workload: CheckedWorkload) -> Iterator[Problem]:
        admission, state = workload.explanation.admission, self.state
        if state.config.revoking:
            return
        for shortfall in admission.shortfalls:
            resource = shortfall.resource
            excess = [
                f"{name} by {humanize(amount, resource)}"
                for name in self.overusing.get(shortfall.quota, ())
                if name != admission.quota and (amount := overuse(state, state.statuses[name]).get(resource))
            ]
            if excess:
                message = (
                    f"Other quotas under {shortfall.quota} use more {resource} than their runtime: {listed(excess)}. "
                    "The scheduler does not take that back, because monitorAllQuotas is off. Instead of raising a "
                    "limit, turn that setting on or delete some of their pods."
                )
                yield Problem("held_by_borrower", workload.name, "", message)


def _profile(manifest: Manifest) -> _ColocationProfile:
    try:
        return msgspec.convert(manifest.content(), _ColocationProfile, strict=False)
    except ValueError as error:
        raise manifest.invalid(error) from None


def _label_on_owner(workload: CheckedWorkload) -> Iterator[Problem]:
    if not workload.manifest:
        return
    labels = workload.manifest.content().get("metadata", {}).get("labels")
    named = labels.get(QUOTA_LABEL) if isinstance(labels, dict) else None
    if named and named not in (workload.pods[0].quota_label, workload.explanation.admission.quota):
        message = (
            f"The {workload.manifest.kind} names the quota {named}, but its pods do not. The scheduler reads only a "
            f"pod's own label, so put {QUOTA_LABEL} in the labels of the pod template."
        )
        yield Problem("label_not_on_pods", workload.name, "", message)
