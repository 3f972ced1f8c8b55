"""What to tell the author of a valid change, beyond what its preview shows."""

from collections.abc import Iterator

from koordui.core.problems import WHOLE_CLUSTER, Problem, ValidationResult
from koordui.core.quantity import format_quantity
from koordui.core.resources import parse_resources
from koordui.core.wording import counted
from quotas.engine import records
from quotas.engine.change import Plan
from quotas.engine.figures import State
from quotas.engine.preview import Preview
from quotas.engine.records import BUILT_IN, DEFAULT, ROOT, Quota
from quotas.engine.rules import is_forced
from quotas.engine.spelling import spelling
from quotas.engine.wording import amounts

Problems = Iterator[Problem]


def advise(plan: Plan, preview: Preview) -> ValidationResult:
    """The harms of the preview, and the warnings. `preview` is that of `plan.quotas`."""
    state = preview.after
    written = {edit.name: edit.after for edit in plan.edits if edit.after and edit.name in state.tree.quotas}
    verdict = ValidationResult(harms=list(preview.harms))
    for quota in written.values():
        verdict.warnings += _max_above_parent(state, quota)
        for check in (_no_weight, spelling, _forced, _profile_owned):
            verdict.warnings += check(quota)
    verdict.warnings += _top_mins(state, written)
    verdict.warnings += _captures(preview)
    verdict.warnings += uncapped_gpus(state, written)
    verdict.warnings += _dips(plan)
    verdict.warnings += _namesakes(plan, state)
    verdict.warnings = list(dict.fromkeys(verdict.warnings))
    return verdict


def _max_above_parent(state: State, quota: Quota) -> Problems:
    tree = state.tree
    for name in (quota.name, *tree.children.get(quota.name, ())):
        child, parent = tree.quotas[name], tree.quotas[tree.parents.get(name, ROOT)]
        for key, amount in child.max.items():
            if amount > parent.max.get(key, amount):
                own, above = amounts(key, amount, parent.max[key])
                message = (
                    f"The {key} max of {name} ({own}) is above that of {parent.name} ({above}), which binds first."
                )
                yield Problem("max_above_parent", name, f"max.{key}", message, (parent.name,))


def _no_weight(quota: Quota) -> Problems:
    if any(quota.shared_weight.values()):
        for key, amount in quota.max.items():
            if not quota.shared_weight.get(key) and amount > quota.min.get(key, 0):
                message = f"{quota.name} has no shared weight for {key}, so it can never borrow any. Give it one."
                yield Problem("no_shared_weight", quota.name, f"shared_weight.{key}", message)


def _forced(quota: Quota) -> Problems:
    if is_forced(quota) and not quota.is_root:
        message = (
            f"{quota.name} has the label {records.ALLOW_FORCE_UPDATE}, so its min is not checked against its parent "
            "or its children. If it overfills a parent, the webhook refuses edits of its siblings."
        )
        yield Problem("forced", quota.name, "min", message)


def _profile_owned(quota: Quota) -> Problems:
    if profile := quota.spec.labels.get(records.PROFILE):
        message = f"The min and max of {quota.name} follow the profile {profile}, and an edit of them is soon undone."
        yield Problem("profile_managed", quota.name, "", message)


def _top_mins(state: State, written: dict[str, Quota]) -> Problems:
    """Says nothing without nodes: then the size of the cluster is unknown."""
    if not state.total:
        return
    pool = state.tops[""]
    mins = {name: state.tree.quotas[name].min for name in pool.members if name not in BUILT_IN}
    for key in pool.resources:
        promised, size = sum(least.get(key, 0) for least in mins.values()), state.total.get(key, 0)
        culprit = next((name for name in mins if name in written and mins[name].get(key)), None)
        if culprit and promised > size:
            total, have = amounts(key, promised, size)
            message = f"The top-level mins add up to {total} of {key}, and the cluster has {have}. Not all can be met."
            yield Problem("min_above_cluster", culprit, f"min.{key}", message, (WHOLE_CLUSTER,))


def _captures(preview: Preview) -> Problems:
    for remap in preview.remaps:
        if remap.after and remap.after != DEFAULT and not remap.label:
            source = f", which are in {remap.before} now" if remap.before else ""
            message = f"{remap.after} would capture namespace {remap.namespace} and its {counted(remap.pods, 'pod')}"
            owner = remap.before or WHOLE_CLUSTER
            yield Problem("captures_namespace", remap.after, "namespaces", f"{message}{source}.", (owner,))


def uncapped_gpus(state: State, written: dict[str, Quota]) -> Problems:
    for demand in state.demand if written else ():
        if quota := written.get(state.tree.place(demand.group).quota or ""):
            for key, amount in demand.request.items():
                if amount and "gpu" in key and key not in quota.max:
                    message = f"Pods of {quota.name} request {key}, which it neither counts nor limits. Give it a max."
                    yield Problem("uncapped_gpu", quota.name, f"max.{key}", message)


def _dips(plan: Plan) -> Problems:
    """A quota whose min is, between two steps, below both the one it has and the one it gets."""
    first = {step.name: step.before for step in reversed(plan.steps)}
    last = {step.name: step.after for step in plan.steps}
    for step in plan.steps:
        start, end = first[step.name], last[step.name]
        if start and end and step.after and step.after is not end:
            was, interim, final = parse_resources(start.min), parse_resources(step.after.min), parse_resources(end.min)
            for key in sorted(was.keys() & final.keys()):
                if (low := interim.get(key, 0)) < min(was[key], final[key]):
                    message = (
                        f"For a moment the {key} min of {step.name} is {format_quantity(low, key)}, because a new parent can "
                        "grow only after the old one has shrunk. A later step restores it."
                    )
                    yield Problem("min_dips", step.name, f"min.{key}", message)


def _namesakes(plan: Plan, state: State) -> Problems:
    for edit in plan.edits:
        if edit.after is None and edit.name in state.tree.quotas:
            message = (
                f"Koordinator forgets the name {edit.name} when either of its quotas is deleted. "
                "Restart koord-manager and koord-scheduler afterwards."
            )
            yield Problem("restart_needed", edit.name, "", message)
