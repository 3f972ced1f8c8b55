"""Warnings for the cases in which the quota check alone would mislead."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec import field
from msgspec.structs import replace

from koordui.cli.evaluate.objects import ObjectStore
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG
from koordui.core.installation import SCHEDULER, scheduler_names
from koordui.core.kinds import ApiStruct, Metadata
from koordui.core.manifests import Manifest
from koordui.core.nodes import NODE
from koordui.core.pods import QUOTA_LABEL
from koordui.core.problems import Problem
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
    if state.setup.enable_check_parent_quota:
        return
    for name in state.tree.children:
        if name != ROOT and (excess := overuse(state, state.statuses[name])):
            message = (
                f"{name} uses more {listed(excess)} than its limit. The scheduler allows that, because "
                "enableCheckParentQuota is off: it checks a pod only against the pod's own quota."
            )
            yield Problem("parent_unchecked", name, "", message)


@dataclass
class Caveats:
    """Corrects the explanations of groups of pods. Create it with `of`."""

    state: SchedulerState
    has_nodes: bool
    schedulers: list[str]
    """The scheduler names that koord-scheduler answers to."""
    profiles: list[_ColocationProfile]
    overusing: dict[str, list[str]]
    """For each quota, the leaves below it that use more than their limit."""

    @classmethod
    def of(cls, state: SchedulerState, objects: ObjectStore, manifests: list[Manifest]) -> "Caveats":
        """Raises Invalid."""
        config = objects.get(CONFIG_MAP, SCHEDULER_CONFIG)
        profiles = {
            manifest.name: _profile(manifest) for manifest in manifests if manifest.kind == "ClusterColocationProfile"
        }
        overusing: dict[str, list[str]] = {}
        for name, figures in state.statuses.items():
            if name not in state.tree.children and state.has_runtime(name) and overuse(state, figures):
                for ancestor in state.tree.lineage(name)[1:]:
                    overusing.setdefault(ancestor, []).append(name)
        schedulers = (scheduler_names(config) if config else []) or [SCHEDULER]
        return cls(state, bool(objects.all(NODE)), schedulers, list(profiles.values()), overusing)

    def amend(self, group: CheckedWorkload) -> Iterator[Problem]:
        """Withdraws advice that would not help, and says why."""
        explanation, pod = group.explanation, group.pods[0]
        if explanation.admission.admitted and any(words in pod.unscheduled for words in _QUOTA_REFUSALS):
            summary = (
                f"{explanation.admission.reason} Quota refused it at the scheduler's last attempt, "
                "and the scheduler will try again."
            )
            group.explanation = replace(explanation, summary=summary)
        for check in (self._no_nodes, self._profiles, self._other_scheduler, self._parent, self._gang, self._borrowers):
            yield from check(group)
        yield from _label_on_owner(group)

    def _no_nodes(self, group: CheckedWorkload) -> Iterator[Problem]:
        causes = group.explanation.causes
        if self.has_nodes or not any(cause.binding == "cluster" for cause in causes):
            return
        message = "The state has no nodes, so the size of the cluster is unknown and borrowing cannot be judged."
        causes = [replace(cause, message=message) if cause.binding == "cluster" else cause for cause in causes]
        remedy = "Add the cluster's nodes to the state, and evaluate again."
        group.explanation = replace(group.explanation, causes=causes, remedy=remedy, suggestion=None)
        yield Problem("no_nodes", "", "", message)

    def _matching(self, group: CheckedWorkload) -> list[_ColocationProfile]:
        """A stored pod already has what the profiles gave it."""
        labels = group.pods[0].labels
        return [profile for profile in self.profiles if group.manifest and profile.spec.selector.matches(labels)]

    def _profiles(self, group: CheckedWorkload) -> Iterator[Problem]:
        for profile in self._matching(group):
            condition = "" if profile.spec.namespace_selector == Selector() else ", if it selects their namespace"
            message = (
                f"The ClusterColocationProfile {profile.metadata.name} matches these pods{condition}, and the verdict "
                "ignores it. A profile can turn their cpu and memory into batch or mid, and set their quota and "
                "scheduler."
            )
            yield Problem("colocation_profile", group.name, "", message)

    def _other_scheduler(self, group: CheckedWorkload) -> Iterator[Problem]:
        pod = group.pods[0]
        # The API server fills in the name, so only a hand-written state has a stored pod without one.
        scheduler = pod.labels.get(_SCHEDULER_LABEL) or pod.scheduler or (group.manifest and "default-scheduler")
        if not scheduler or scheduler in self.schedulers or self._matching(group):
            return
        admission = group.explanation.admission
        if admission.admitted and (not group.manifest or admission.quota in (None, *BUILT_IN)):
            return
        message = (
            f"These pods go to {scheduler}, which does not enforce quota: they can start whatever the verdict, and "
            f"then count as used. To hold them to their quota, set schedulerName: {self.schedulers[0]}."
        )
        if not admission.admitted:
            remedy = f"No quota change is needed, as {scheduler} does not enforce quota."
            group.explanation = replace(group.explanation, remedy=remedy)
        yield Problem("other_scheduler", group.name, "schedulerName", message)

    def _parent(self, group: CheckedWorkload) -> Iterator[Problem]:
        name, state = group.explanation.admission.quota, self.state
        if not group.manifest or not name or state.setup.support_parent_quota_submit_pod:
            return
        if state.tree.quotas[name].is_parent:
            message = (
                f"Koordinator's pod webhook denies these pods, because {name} is a parent quota. "
                "Put them in a leaf quota, or turn on the feature gate SupportParentQuotaSubmitPod."
            )
            yield Problem("pods_in_parent", group.name, "", message)

    def _gang(self, group: CheckedWorkload) -> Iterator[Problem]:
        text, explanation = group.pods[0].annotations.get(_MIN_AVAILABLE, ""), group.explanation
        # Of a stored gang, some members may be running or may belong to another group.
        if not group.manifest or not (text.isdecimal() and len(text) < 10):
            return
        least, fitting = int(text), explanation.fitting
        if least > explanation.pods:
            outcome = f"This workload has only {explanation.pods:,}, so none starts until the gang has more members."
        elif explanation.admission.admitted:
            return
        elif fitting >= least:
            outcome = f"Quota has room for {fitting:,}, so it can start with those while the rest wait."
        else:
            outcome = f"Quota has room for {fitting:,}, so none starts."
        yield Problem("gang_minimum", group.name, "", f"The gang needs {counted(least, 'pod')} to start. {outcome}")

    def _borrowers(self, group: CheckedWorkload) -> Iterator[Problem]:
        admission, state = group.explanation.admission, self.state
        if state.setup.revoking:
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
                    f"Under {shortfall.quota}, others are over their runtime for {resource}: {listed(excess)}. Nothing "
                    "takes that back, because monitorAllQuotas is off. Turn it on or end some of their pods, instead "
                    "of raising a limit."
                )
                yield Problem("held_by_borrower", group.name, "", message)


def _profile(manifest: Manifest) -> _ColocationProfile:
    try:
        return msgspec.convert(manifest.content(), _ColocationProfile, strict=False)
    except ValueError as error:
        raise manifest.invalid(error) from None


def _label_on_owner(group: CheckedWorkload) -> Iterator[Problem]:
    if not group.manifest:
        return
    labels = group.manifest.content().get("metadata", {}).get("labels")
    named = labels.get(QUOTA_LABEL) if isinstance(labels, dict) else None
    if named and named not in (group.pods[0].quota_label, group.explanation.admission.quota):
        message = (
            f"The {group.manifest.kind} names the quota {named}, and its pods do not. The scheduler reads only a "
            f"pod's own label, so put {QUOTA_LABEL} in the labels of the pod template."
        )
        yield Problem("label_not_on_pods", group.name, "", message)
