"""Warnings about what ``evaluate`` skips in its input, and about what the input lacks."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from koordui.cli.evaluate.objects import KINDS, ObjectStore, is_budget_policy, is_used, is_workload, kind_of
from koordui.cli.evaluate.pending_pods import CheckedWorkload
from koordui.core.configmaps import CONFIG_MAP, SCHEDULER_CONFIG, SLO_CONFIG, ObjectName
from koordui.core.grouping import grouped
from koordui.core.manifests import Manifest
from koordui.core.nodes import NODE
from koordui.core.pods import POD
from koordui.core.problems import Problem, ValidationResult
from koordui.core.wording import listed
from noderesources.engine.fields import COLOCATION, CONFIG_KEYS
from quotas.engine.amounts import excess_over, format_amounts
from quotas.engine.conditions import overuse
from quotas.engine.plan import ChangePlan
from quotas.engine.records import ELASTIC_QUOTA, ROOT
from quotas.engine.status import SchedulerState


def skipped(present: list[Manifest], applied: list[Manifest], config_maps: Collection[str]) -> Iterator[Problem]:
    for manifest in (*present, *applied):
        if manifest.kind == ELASTIC_QUOTA.name and not kind_of(manifest):
            message = f"This object is skipped, because Koordinator reads only {ELASTIC_QUOTA.api_version}."
            yield manifest.problem("skipped", "apiVersion", message)
    unused = (one for one in applied if one.kind != ELASTIC_QUOTA.name and not is_used(one, config_maps))
    names = grouped((_title(manifest), manifest.name[:253] or "without a name") for manifest in unused)
    if names:
        objects = "; ".join(f"{title} {listed(names[title])}" for title in sorted(names))
        yield Problem("skipped", "", "", f"These applied objects are skipped: {objects}.")
    # A dump has many unrelated ConfigMaps, and a workload is counted through its pods, so neither is reported.
    others = (
        manifest
        for manifest in present
        if manifest.kind not in KINDS and not (is_workload(manifest) or is_budget_policy(manifest))
    )
    if counts := Counter(title for title in map(_title, others) if title not in names):
        kinds = "; ".join(f"{count:,} {title}" for title, count in sorted(counts.items()))
        yield Problem("skipped", "", "", f"These objects of the present state are skipped: {kinds}.")
    if not any(kind_of(manifest, config_maps) for manifest in present):
        yield Problem("empty_state", "", "", "The present state has no quotas, pods or nodes. Did its export fail?")


def about_installation(objects: ObjectStore) -> Iterator[Problem]:
    """Says so if Koordinator reads another ConfigMap than the one in the input, or an unusual one that it lacks."""
    locations = objects.locations
    yield from objects.components.notes(locations)
    for component, usual in zip(objects.components, (SLO_CONFIG, SCHEDULER_CONFIG), strict=True):
        if not (component and (where := component.config_map)):
            continue
        read, reads = objects.config_map_at(where), f"The Deployment {component.key} reads the ConfigMap {where}"
        for other in objects.all(CONFIG_MAP):
            is_elsewhere = other.name == where.name and where.namespace and other.namespace not in ("", where.namespace)
            if is_elsewhere or other.name == usual != where.name:
                message = f"{reads}, so {ObjectName(other.namespace, other.name)} has no effect."
                yield Problem("skipped", other.name, "", message)
        if not read and where.name != usual:
            message = f"{reads}, which is not in the input. koordui uses the defaults. Add it if it exists."
            yield Problem("config_map_missing", where.name, "", message)


def _title(manifest: Manifest) -> str:
    group = manifest.api_version.rpartition("/")[0]
    return (f"{manifest.kind} ({group})" if "." in group else manifest.kind)[:320]


def missing_pods(objects: ObjectStore, plan: ChangePlan | None) -> Iterator[Problem]:
    """In a dump without pods, the quotas' ``status.used`` still shows what the scheduler counts as used."""
    in_use = [quota.name for quota in objects.all(ELASTIC_QUOTA) if any(quota.observed.used.values())]
    if not in_use or objects.all(POD):
        return
    message = (
        f"The state has no pods, although status.used is not zero for {listed(in_use)}. "
        "koordui counts usage as zero, so it cannot find harmful effects on pods. Add the pods to the state."
    )
    yield Problem("no_pods", "", "", message)
    for edit in plan.edits if plan else ():
        if edit.before and edit.after:
            for resource in sorted(excess_over(edit.before.observed.used, edit.after.max)):
                used, maximum = format_amounts(resource, edit.before.observed.used[resource], edit.after.max[resource])
                message = (
                    f"The status of {edit.name} says that it uses {used} of {resource}, but its max would be {maximum}."
                )
                yield Problem("below_reported_use", edit.name, f"max.{resource}", message)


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


def missing_nodes(objects: ObjectStore, workloads: list[CheckedWorkload]) -> Iterator[Problem]:
    causes = (cause for workload in workloads for cause in workload.answer.explanation.causes)
    if not objects.all(NODE) and any(cause.binding == "cluster" for cause in causes):
        yield Problem("no_nodes", "", "", "The state has no nodes, so koordui cannot tell how much a quota can borrow.")


def explain_dropped_keys(
    validation: ValidationResult, name: str, old: Mapping[str, str], new: Mapping[str, str]
) -> None:
    """Koordinator's manual shows ConfigMaps with one key. They are meant for ``kubectl patch``, not to replace all."""
    if not (dropped := sorted(old.keys() - new.keys())):
        return
    message = (
        f"The applied {CONFIG_MAP.name} lacks {listed(dropped)}, and evaluate replaces the whole object. kubectl patch "
        "keeps such keys, and kubectl apply keeps those that it did not write. To keep them here, add them to the file."
    )
    validation.warnings.append(Problem("keys_dropped", name, "data", message))
    if CONFIG_KEYS[COLOCATION] in dropped:
        cause = f"The file lacks {CONFIG_KEYS[COLOCATION]}. If it replaces the whole {CONFIG_MAP.name}, c"
        validation.harms = [
            replace(harm, message=cause + harm.message[1:]) if harm.code == "colocation_off" else harm
            for harm in validation.harms
        ]
