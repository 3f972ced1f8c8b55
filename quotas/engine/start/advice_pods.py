"""Fixes to the workload itself: its gates, scheduler, quota label, gang, tolerations, selectors and requests."""

import re
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from koordui.core.constraints import NodeRequirement, NodeSelector, Toleration, untolerated
from koordui.core.nodes import Taint
from koordui.core.pods import QUOTA_LABEL, Pod, node_request_of
from koordui.core.problems import WHOLE_CLUSTER
from koordui.core.resources import GPU, Resources
from koordui.core.scheduler_profiles import SCHEDULER_LABEL, scheduler_name
from koordui.core.units import humanize, whole_unit
from koordui.core.yaml_documents import dump_yaml
from noderesources.engine.names import GPU_CORE, GPU_MEMORY, GPU_MEMORY_RATIO, GPU_SHARED, PLUGIN_GPU
from noderesources.engine.scheduling.eligibility import tolerations_of
from quotas.engine.enforcement import BUDGET_GATE
from quotas.engine.gangs import MIN_AVAILABLE, MIN_AVAILABLE_LABEL, POD_GROUP, PodGroup, gang_of
from quotas.engine.records import ROOT
from quotas.engine.start.advice import Advice
from quotas.engine.start.advice_trials import Fix, StartScenario, Wait
from quotas.engine.start.queue import running_members
from quotas.engine.tree import tree_id, with_descendants
from quotas.engine.workloads import PlannedWorkload

_MAX_CANDIDATES = 4
_SYSTEM_TAINTS = (
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/",
)
"""These mark a node that is unwell, leaving or part of the control plane. Nobody should be told to tolerate them."""
_KUBELET_CODES = ("selector", "taint", "ports", "resources")
_CARDS = (PLUGIN_GPU, GPU, GPU_MEMORY_RATIO, GPU_CORE)
_GPU_RESOURCES = (*_CARDS, GPU_MEMORY, GPU_SHARED)


def recreating(wait: Wait) -> str:
    return "" if wait.planned else " A pod that exists cannot be changed like this, so create it again."


def remove_gates(wait: Wait) -> Iterator[Fix]:
    if wait.blocker("gated"):
        kept = {BUDGET_GATE} if wait.scenario.inputs.enforcement else set()
        gates = sorted({gate for queued in wait.queued for gate in queued.pod.gates} - kept)

        def edit(pod: Pod) -> Pod:
            left = tuple(kept.intersection(pod.gates))
            return replace(pod, gated=bool(left), gates=left)

        which = f"the scheduling gate {gates[0]}" if len(gates) == 1 else "the scheduling gates"
        message = f"Remove {which} from {wait.subject}, or wait for the controller that is meant to do so."
        yield Fix(Advice("remove_gate", message), wait.scenario.with_pods(edit, in_place=True), required=True)


def use_koord_scheduler(wait: Wait) -> Iterator[Fix]:
    if wait.blocker("scheduler"):
        name = next(iter(wait.scenario.inputs.nodes.profiles))
        other = next(scheduler_name(queued.pod) for queued in wait.queued if queued.profile is None)

        def edit(pod: Pod) -> Pod:
            labels = {key: value for key, value in pod.labels.items() if key != SCHEDULER_LABEL}
            return replace(pod, scheduler=name, labels=labels) if scheduler_name(pod) == other else pod

        message = f"If no scheduler named {other} runs in this cluster, set schedulerName to {name}.{recreating(wait)}"
        yield Fix(Advice("set_scheduler", message), wait.scenario.with_pods(edit), required=True)


def remove_node_name(wait: Wait) -> Iterator[Fix]:
    if any(queued.pod.node for queued in wait.queued) and any(map(wait.blocker, _KUBELET_CODES)):
        after = wait.scenario.with_pods(partial(replace, node=""))
        yield Fix(Advice("remove_node_name", "Remove the nodeName, so that the scheduler chooses a node."), after)


def use_leaf_quota(wait: Wait) -> Iterator[Fix]:
    """Tries the leaves below the parent quota, those with the most unused min first."""
    state, workload = wait.scenario.inputs.quotas, wait.scenario.workload
    refused = (queued for queued in wait.queued if queued.refusal and queued.refusal.code == "pods_in_parent")
    parent = next((wait.quota_of(queued.pod) for queued in refused), None)
    if not isinstance(workload, PlannedWorkload) or parent in (None, ROOT) or not wait.sees(parent):
        return

    def unused(name: str) -> float:
        status = state.statuses[name]
        return sum(
            (low - status.used.get(key, 0)) / max(state.total.get(key, 0), 1) for key, low in status.quota.min.items()
        )

    below = with_descendants([parent], state.tree.children)
    leaves = [name for name in below if not state.tree.quotas[name].is_parent]
    if wait.visible is None:
        leaves.sort(key=unused, reverse=True)
    for leaf in leaves[:_MAX_CANDIDATES]:
        pod_sets = [
            replace(pods, pod=replace(pods.pod, labels=pods.pod.labels | {QUOTA_LABEL: leaf}), refusal=None)
            if pods.refusal and pods.refusal.code == "pods_in_parent" and wait.quota_of(pods.pod) == parent
            else pods
            for pods in workload.pod_sets
        ]
        message = f"Use a quota below {parent} that is not a parent itself, such as {leaf}."
        label = dump_yaml([{"labels": {QUOTA_LABEL: leaf}}])
        after = replace(wait.scenario, workload=replace(workload, pod_sets=pod_sets))
        yield Fix(Advice("use_leaf_quota", message, mentions=(parent,), yaml=label), after, required=True)


# Gangs


def _with_pod_group(scenario: StartScenario, group: PodGroup) -> StartScenario:
    inputs = scenario.inputs
    return replace(scenario, inputs=replace(inputs, pod_groups={**inputs.pod_groups, group.key: group}))


def _own_gang(wait: Wait) -> tuple[str, int | None]:
    """The key of the gang that holds the pods back, if any, and its minimum if something defines that."""
    blocker = wait.blocker("gang")
    members = (
        [queued for queued in wait.queued if queued.gang_key]
        if blocker and all(map(wait.sees, blocker.mentions))
        else []
    )
    if not members or "PodGroups" in wait.scenario.inputs.missing:
        return "", None
    key, groups = members[0].gang_key, wait.scenario.inputs.pod_groups
    gangs = (gang_of(key, queued.pod, groups, "") for queued in members if queued.gang_key == key)
    return key, next((gang.min_member for gang in gangs if gang), None)


def create_pod_group(wait: Wait) -> Iterator[Fix]:
    key, minimum = _own_gang(wait)
    if not key or minimum is not None:
        return
    namespace, _, name = key.partition("/")
    size = sum(queued.count for queued in wait.queued if queued.gang_key == key)
    size += len(running_members(wait.scenario.inputs, key))
    manifest = {
        "apiVersion": POD_GROUP.api_version,
        "kind": POD_GROUP.name,
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"minMember": size},
    }
    message = f"Create the PodGroup {name} in namespace {namespace}, with a minMember of {size:,}."
    after = _with_pod_group(wait.scenario, PodGroup(namespace, name, size))
    yield Fix(Advice("create_pod_group", message, yaml=dump_yaml([manifest])), after, required=True)


def lower_gang_minimum(wait: Wait) -> Iterator[Fix]:
    key, minimum = _own_gang(wait)
    if minimum is None or minimum <= 1:
        return
    group = wait.scenario.inputs.pod_groups.get(key)

    def with_minimum(count: int) -> StartScenario:
        if group:
            return _with_pod_group(wait.scenario, replace(group, min_member=count))

        def edit(pod: Pod) -> Pod:
            if MIN_AVAILABLE_LABEL in pod.labels:
                return replace(pod, labels=pod.labels | {MIN_AVAILABLE_LABEL: str(count)})
            return replace(pod, annotations=pod.annotations | {MIN_AVAILABLE: str(count)})

        return wait.scenario.with_pods(edit)

    if not wait.start.pods < (count := wait.trials.run(with_minimum(1)).pods) < minimum:
        return
    setting = f"the minMember of the PodGroup {group.name}" if group else "the gang's min-available"
    message = f"If the job can run with fewer pods, lower {setting} from {minimum:,} to {count:,}."
    yield Fix(Advice("lower_min_available", message + ("" if group else recreating(wait))), with_minimum(count))


# Which nodes the pods may use


def _opens_nodes(wait: Wait, edit: Callable[[Pod], Pod]) -> bool:
    """Whether some node that rejects one of the pods now would take it after the edit. This is quicker than a trial."""
    edited = ((edit(pod), pod, fitting) for pod, fitting in wait.shapes)
    return any(new != old and set(wait.simulation.feasible_nodes(new)) - fitting for new, old, fitting in edited)


def add_toleration(wait: Wait) -> Iterator[Fix]:
    if not wait.blocker("taint"):
        return
    pod = wait.shapes[0][0]
    nodes = (info.node for info in wait.scenario.inputs.nodes.infos.values())
    selected = Counter(
        node.taints for node in nodes if node.taints and pod.node_selector.items() <= node.labels.items()
    )
    candidates, spared = Counter[tuple[Taint, ...]](), _unused_hardware(wait, pod)
    for taints, count in selected.items():
        lacking = tuple(untolerated(taints, tolerations_of(pod)))
        if lacking and not any(
            taint.key.startswith(_SYSTEM_TAINTS) or taint.key in spared or _is_secret(wait, taint) for taint in lacking
        ):
            candidates[lacking] += count
    for taints in sorted(candidates, key=lambda taints: (len(taints), -candidates[taints]))[: 2 * _MAX_CANDIDATES]:
        added = tuple(Toleration(one.key, "Equal" if one.value else "Exists", one.value, one.effect) for one in taints)
        if _opens_nodes(wait, edit := partial(tolerating, added)):
            fields = [{name: value for name in one.__struct_fields__ if (value := getattr(one, name))} for one in added]
            message = (
                f"If {wait.subject} may run on nodes with the taint {' and the taint '.join(map(str, taints))}, "
                f"add {'this toleration' if len(added) == 1 else 'these tolerations'}."
            )
            advice = Advice("add_toleration", message, yaml=dump_yaml([{"tolerations": fields}]))
            yield Fix(advice, wait.scenario.with_pods(edit, in_place=True))


def _unused_hardware(wait: Wait, pod: Pod) -> set[str]:
    """A taint that is named after a resource keeps the node for pods that request it. Others should not spill over."""
    if wait.start.cause == "taint" or not wait.simulation.eligible_nodes(pod):
        return set()
    requested = node_request_of(pod, wait.state.config).keys()
    offered = {name for info in wait.scenario.inputs.nodes.infos.values() for name in info.allocatable if "/" in name}
    return offered - requested - (set() if requested.isdisjoint(_GPU_RESOURCES) else set(_GPU_RESOURCES))


def _is_secret(wait: Wait, taint: Taint) -> bool:
    """A taint's value often names the team that a node is for. A subtree user may read only their own team's."""
    if wait.visible is None:
        return False
    hidden = (name for name in wait.scenario.inputs.quotas.tree.quotas if name not in wait.visible)
    plain = taint.value.lower() in ("", "true", "present") or taint.value in wait.visible
    return not plain or not set(re.split("[/.]", taint.key)).isdisjoint(hidden)


def tolerating(tolerations: tuple[Toleration, ...], pod: Pod) -> Pod:
    return replace(pod, tolerations=(*pod.tolerations, *tolerations))


def drop_selector(wait: Wait) -> Iterator[Fix]:
    if not wait.blocker("selector"):
        return
    pod, state = wait.shapes[0][0], wait.scenario.inputs.quotas
    edits: dict[str, Callable[[Pod], Pod]] = {
        f"{key}={value} from the node selector": partial(without_selector, key)
        for key, value in pod.node_selector.items()
    }
    # The webhook gives a pod in a quota tree of its own that tree's node affinity, which its owner cannot remove.
    quota = wait.quota_of(pod)
    if pod.node_affinity and not (quota and tree_id(state.tree.quotas[quota], state.config)):
        for term in pod.node_affinity.node_selector_terms:
            for requirement in (*term.match_expressions, *term.match_fields):
                edits[f"{requirement} from the node affinity"] = partial(_without_requirement, requirement)
    for what, edit in list(edits.items())[: 2 * _MAX_CANDIDATES]:
        if _opens_nodes(wait, edit):
            message = f"If {wait.subject} can run on other nodes, remove {what}.{recreating(wait)}"
            yield Fix(Advice("drop_selector", message), wait.scenario.with_pods(edit))


def without_selector(key: str, pod: Pod) -> Pod:
    return replace(pod, node_selector={name: value for name, value in pod.node_selector.items() if name != key})


def _without_requirement(requirement: NodeRequirement, pod: Pod) -> Pod:
    terms = []
    for term in pod.node_affinity.node_selector_terms if pod.node_affinity else ():
        expressions = tuple(other for other in term.match_expressions if other != requirement)
        fields = tuple(other for other in term.match_fields if other != requirement)
        if requirement in (*term.match_expressions, *term.match_fields) and not (expressions or fields):
            return replace(pod, node_affinity=None)
        terms.append(replace(term, match_expressions=expressions, match_fields=fields))
    return replace(pod, node_affinity=NodeSelector(tuple(terms))) if pod.node_affinity else pod


_RELAXATIONS = (
    ("pod_affinity", "relax_pod_affinity", "Make the pod affinity preferred instead of required."),
    ("pod_affinity", "relax_pod_anti_affinity", "Make the pod anti-affinity preferred instead of required."),
    (
        "spread",
        "relax_spread",
        "Set whenUnsatisfiable to ScheduleAnyway in the topology spread constraints, and remove any minDomains.",
    ),
    ("ports", "relax_host_ports", "Remove the hostPort, which each node can give to only one pod."),
)
"""A blocker's code, the advice's code, which ends in the field of `Pod` to empty, and how to empty that field."""


def relax_constraint(wait: Wait) -> Iterator[Fix]:
    for code, advice_code, message in _RELAXATIONS:
        field = advice_code.removeprefix("relax_")
        if wait.blocker(code) and any(getattr(queued.pod, field) for queued in wait.queued):
            after = wait.scenario.with_pods(partial(replace, **{field: ()}))
            yield Fix(Advice(advice_code, message + recreating(wait)), after)


# How much the pods request


def request_less(wait: Wait) -> Iterator[Fix]:
    """For a pod that fits no node: the most, in whole units, that a node has room for now."""
    too_heavy = bool(wait.start.diagnosis and wait.start.diagnosis.never_passes_load)
    resources = (wait.blocker("load") if too_heavy else None) or wait.blocker("resources")
    devices = wait.blocker("devices")
    if not (resources or devices) or wait.shapes[0][1]:
        return
    pod, never = wait.shapes[0][0], wait.start.never_fits
    request = pod.request.containers
    short = [name for name in (resources.resources if resources else ()) if name in request]
    cards = [name for name in _CARDS if name in request][:1]
    names = [name for name in short if name not in _GPU_RESOURCES]
    names = (cards if devices or len(names) < len(short) else []) + names

    def largest(name: str, others: Resources) -> int:
        def too_large(units: int) -> bool:
            return not wait.simulation.feasible_nodes(_capped(others | {name: units * whole_unit(name)}, pod))

        # A range can be searched only if its length fits a machine word.
        sizes = range(1, min(-(-request[name] // whole_unit(name)) + 1, sys.maxsize))
        return min(bisect_left(sizes, True, key=too_large) * whole_unit(name), request[name])

    # Usually one resource is to blame. If not, each is found in turn while the later ones are at their smallest.
    caps = next(({name: most} for name in names[:_MAX_CANDIDATES] if (most := largest(name, {}))), {})
    if not caps and 1 < len(names) <= _MAX_CANDIDATES:
        caps = {name: whole_unit(name) for name in names}
        for name in names:
            caps[name] = largest(name, caps) or caps[name]
        caps = {name: most for name, most in caps.items() if most < request[name]}
    # A pod that fits an empty node should wait for one rather than shrink to less than half.
    if caps and (never or all(2 * most >= request[name] for name, most in caps.items())):
        limits = ", and lower its limits in proportion" if too_heavy and caps.keys() & pod.limits.keys() else ""
        message = (
            f"Request at most {in_words(caps)} for each pod{limits}. No node would take a larger one now."
            f"{recreating(wait)}"
        )
        smaller = {name: most for name, most in _capped(caps, pod).request.containers.items() if most < request[name]}
        advice = Advice("request_less", message, mentions=(WHOLE_CLUSTER,), requests=smaller)
        yield Fix(advice, wait.scenario.with_pods(partial(_capped, caps)))


def in_words(amounts: Resources) -> str:
    """Such as ``8 cores of cpu and 2 GPU cards``. The webhook turns one GPU resource into several, so none is named."""
    words = (
        humanize(amount, name).replace("card", "GPU card") if name in _CARDS else f"{humanize(amount, name)} of {name}"
        for name, amount in amounts.items()
    )
    return " and ".join(dict.fromkeys(words))


def _capped(caps: Resources, pod: Pod) -> Pod:
    """All of a pod's GPU resources describe the same cards, so they shrink together."""
    asked, shares = pod.request.containers, dict[str, tuple[int, int]]()
    for name, most in caps.items():
        if asked.get(name, 0) > most:
            shares |= dict.fromkeys(_GPU_RESOURCES if name in _CARDS else [name], (most, asked[name]))

    def shrunk(amounts: Resources) -> Resources:
        return amounts | {name: amounts[name] * new // old for name, (new, old) in shares.items() if name in amounts}

    replaced = pod.replaced and pod.replaced.rewritten(shrunk)
    return replace(pod, request=pod.request.rewritten(shrunk), replaced=replaced, limits=shrunk(pod.limits))
