"""What is left of each budget while a simulation lets pods through koordui's gate.

A budget is a cap that a decorator sets. It is spent by the pods on nodes, and by every pending pod that the scheduler
may yet bind without koordui's consent: those without the gate, and those that koordui has already narrowed.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec.structs import replace

from koordui.core.grouping import grouped
from koordui.core.pods import Pod, request_of
from koordui.core.resources import GPU_MODEL_PREFIX, Resources, total
from noderesources.engine.cards import cards_of
from noderesources.engine.records import GPU_MODEL
from noderesources.engine.scheduling.simulation import NodeSimulation
from quotas.engine.demand import Demand, demand_key, is_pending
from quotas.engine.enforcement import BUDGET_GATE, NARROWED_LABEL, Enforcement, enforced_caps, gets_gate, without_gate
from quotas.engine.start.inputs import StartInputs
from quotas.engine.start.node_choices import Charge, NodeChoice, NodeChoices, on_any_of
from quotas.engine.start.queue import QueuedPods, shape_of
from quotas.engine.start.results import BudgetShortfall
from quotas.engine.tree import with_descendants

Spending = Counter[tuple[str, str]]
"""By quota and resource."""


class Budgets:
    """Unless budgets are enforced, it finds none and leaves the queue as it is."""

    def __init__(self, inputs: StartInputs, simulation: NodeSimulation) -> None:
        self._inputs, self._tree = inputs, inputs.quotas.tree
        # A reference cycle would keep the simulation, and its snapshot of every node, until the next full collection.
        budgets = weakref.proxy(self)
        self._node_choices = NodeChoices(simulation, lambda pod, node_labels: budgets._charge(pod, node_labels))
        self._caps: dict[str | None, Charge] = {None: {}}
        self._choices: dict[bytes, list[NodeChoice]] = {}
        self._held: dict[str, Resources] = {}
        self._promised: Spending = Counter()
        self._counted_tops: set[str] = set()
        self._overdrawn: dict[str, list[BudgetShortfall]] = {}
        self._spent: Spending = Counter()
        self._gone: set[str] = set()
        self._refunded: Spending = Counter()

    @property
    def _enforcement(self) -> Enforcement:
        assert self._inputs.enforcement
        return self._inputs.enforcement

    # The queue

    def behind_gate(self, entries: list[QueuedPods]) -> list[QueuedPods]:
        """The entries without koordui's gate. Those that still need its consent get their `choices` instead."""
        if not self._inputs.enforcement:
            return entries
        return [part for queued in entries for part in self._behind_gate(queued)]

    def _behind_gate(self, queued: QueuedPods) -> list[QueuedPods]:
        pod = without_gate(queued.pod)
        if pod is queued.pod and (queued.existing or queued.refusal):
            return [queued]
        capped = {resource for _, resource in self._caps_above(self._tree.quota_of(pod))}
        if pod is queued.pod and not gets_gate(pod, capped):
            return [queued]
        queued.pod, queued.behind_gate = pod, True
        if not capped:
            return [queued]
        if queued.existing and NARROWED_LABEL in pod.labels:
            self._count_pending(self._tree.quota_of(pod))
            parts = grouped((member.key in self._overdrawn, member) for member in queued.existing).values()
            return [queued.part(pods, overdrawn=self._overdrawn.get(pods[0].key, [])) for pods in parts]
        choices = self._choices_of(pod)
        if self._needs_no_budget(pod, choices):
            return [queued]
        queued.choices = [choice for choice in choices if choice.group.usable] or choices
        if not queued.existing or queued.gang_key:
            return [queued]
        by_age = grouped((member.created or 0, member) for member in queued.existing)
        return [queued.part(by_age[created]) for created in sorted(by_age)]

    def escapes(self, pod: Pod) -> bool:
        """Whether a pending pod without the gate never had it, although budgets apply to it."""
        if not self._inputs.enforcement or NARROWED_LABEL in pod.labels:
            return False
        capped = {resource for _, resource in self._caps_above(self._tree.quota_of(pod))}
        return gets_gate(pod, capped) and bool(self._most_charged(pod))

    def _needs_no_budget(self, pod: Pod, choices: list[NodeChoice]) -> bool:
        """Whether no cap applies to it on any node that it selects, even on one that is added later."""
        if not choices:
            selector = pod.node_selector
            settled = GPU_MODEL in selector or not cards_of(request_of(pod, self._inputs.quotas.config))
            return settled and not self._charge(pod, selector) and self._only_model_caps(pod)
        return all(choice.pod == pod and not choice.charge for choice in choices)

    def _only_model_caps(self, pod: Pod) -> bool:
        return all(name.startswith(GPU_MODEL_PREFIX) for _, name in self._caps_above(self._tree.quota_of(pod)))

    def _choices_of(self, pod: Pod) -> list[NodeChoice]:
        if (shape := shape_of(pod)) not in self._choices:
            caps = self._caps_above(self._tree.quota_of(pod))
            has_budgets = any(resource.startswith(GPU_MODEL_PREFIX) for _, resource in caps)
            by_model = has_budgets and bool(cards_of(request_of(pod, self._inputs.quotas.config)))
            self._choices[shape] = self._node_choices.of(pod, by_model)
        return self._choices[shape]

    # Spending

    def best_first(self, choices: Iterable[NodeChoice]) -> list[NodeChoice]:
        """What the pod prefers, then a known model, and then the most budget, so that scarce budgets last."""

        def rank(choice: NodeChoice) -> tuple[int, bool, float, str]:
            return -choice.group.preference, choice.model == "", -self._room(choice.charge), str(choice.group.labels)

        return sorted(choices, key=rank)

    def room_for(self, choice: NodeChoice, count: int) -> int:
        """How many pods the budgets have room for in this group, up to `count`."""
        return int(max(min(count, self._room(choice.charge)), 0))

    def _room(self, charge: Charge) -> float:
        return min((self._left(cap) // amount for cap, amount in charge.items()), default=math.inf)

    def spend(self, choice: NodeChoice, count: int) -> None:
        self._spent.update({cap: amount * count for cap, amount in choice.charge.items()})

    def spend_on(self, pod: Pod, node: str) -> None:
        """For a caller that chooses the node itself. A pod that needs no narrowing has been counted already."""
        if self._inputs.enforcement and BUDGET_GATE in pod.gates and NARROWED_LABEL not in pod.labels:
            self._spent.update(self._charge(replace(pod, node=node), self._inputs.nodes.infos[node].node.labels))

    def selections(self, pods: list[Pod]) -> list[list[Pod]]:
        """The ways to keep these pods to nodes that they have budget for. Several pods get one GPU model."""
        sets = {id(pod): QueuedPods(pod, 1, None, [pod]) for pod in pods}
        choices = {key: self.behind_gate([queued])[0].choices for key, queued in sets.items()}
        if not any(choices.values()):
            return [pods]
        models = dict.fromkeys(one.model for some in choices.values() for one in self.best_first(some or ()))
        found = []
        for allowed in [{model, None} for model in models] if len(pods) > 1 else [set(models)]:
            narrowed = {}
            for key, some in choices.items():
                count = sum(id(pod) == key for pod in pods)
                if left := [one for one in some or () if one.model in allowed and self.room_for(one, count) == count]:
                    narrowed[key] = on_any_of(sets[key].pod, left)
                elif some is None:
                    narrowed[key] = sets[key].existing[0]
            if len(narrowed) == len(sets):
                found.append([narrowed[id(pod)] for pod in pods])
        return found

    def refund(self, pod: Pod) -> None:
        """An existing pod is deleted."""
        if not self._inputs.enforcement or pod.key in self._gone or not self._caps_above(self._tree.quota_of(pod)):
            return
        self._gone.add(pod.key)
        if info := self._inputs.nodes.infos.get(pod.node):
            self._refunded.update(self._charge(pod, info.node.labels))
        elif not pod.node and _is_promised(pod):
            self._spent.subtract(self._most_charged(pod))

    def checkpoint(self) -> Spending:
        return self._spent.copy()

    def rollback(self, checkpoint: Spending) -> None:
        self._spent = checkpoint.copy()

    def shortfalls(self, charge: Charge) -> list[BudgetShortfall]:
        """The budgets that have no room for this charge, nearest first."""
        found = []
        for cap, amount in charge.items():
            if amount > (left := self._left(cap)):
                limit, held = self._caps[cap[0]][cap], self._held_of(cap)
                found.append(BudgetShortfall(*cap, limit, held, limit - held - left, amount))
        return found

    def shortfalls_together(self, sets: Iterable[tuple[QueuedPods, int]]) -> list[BudgetShortfall]:
        """The same for this many pods of each set, each where it has the most budget."""
        charge: Spending = Counter()
        for queued, count in sets:
            if queued.choices:
                best = max(queued.choices, key=lambda choice: self._room(choice.charge))
                charge.update({cap: amount * count for cap, amount in best.charge.items()})
        return self.shortfalls(+charge)

    def use_above(self, pods: Iterable[Pod]) -> Spending:
        """How much is spent by now of each budget that applies to these pods."""
        caps = {cap: limit for pod in pods for cap, limit in self._caps_above(self._tree.quota_of(pod)).items()}
        return Counter({cap: limit - self._left(cap) for cap, limit in caps.items()})

    def _left(self, cap: tuple[str, str]) -> int:
        self._count_pending(cap[0])
        return self._caps[cap[0]][cap] - self._held_of(cap) - self._promised[cap] - self._spent[cap]

    # What is spent before the simulation

    def _caps_above(self, quota: str | None) -> Charge:
        """The caps of the quota and its ancestors, nearest first."""
        if quota is not None and quota not in self._caps:
            above: Charge = {}
            for name in reversed(self._tree.lineage(quota)):
                if name not in self._caps:
                    caps = enforced_caps(self._enforcement.decorators.quota(self._tree.quotas[name]))
                    self._caps[name] = {(name, resource): limit for resource, limit in caps.items()} | above
                above = self._caps[name]
        return self._caps[quota]

    def _charge(self, pod: Pod, node_labels: Mapping[str, str]) -> Charge:
        decorated = self._enforcement.decorators.pod(pod, node_labels)
        request, caps = (
            request_of(decorated, self._inputs.quotas.config),
            self._caps_above(self._tree.quota_of(decorated)),
        )
        return {cap: amount for cap in caps if (amount := request.get(cap[1], 0)) > 0}

    def _held_of(self, cap: tuple[str, str]) -> int:
        quota, resource = cap
        if quota not in self._held:
            below = with_descendants([quota], self._tree.children)
            self._held[quota] = total(sums.used for name in below for sums in self._demand.get(name, ()))
        return self._held[quota].get(resource, 0) - self._refunded[cap]

    @cached_property
    def _demand(self) -> dict[str | None, list[Demand]]:
        return grouped((self._tree.place(sums.key).quota, sums) for sums in self._enforcement.demand)

    def _count_pending(self, quota: str | None) -> None:
        """Counts the pending pods below the quota's highest ancestor that has a cap, unless that is done already."""
        top, _ = next(reversed(self._caps_above(quota)))
        if top in self._counted_tops:
            return
        self._counted_tops.add(top)
        # Pods keep their budget in the order in which they got it. So one that may have been let go always keeps it.
        for pod in sorted(filter(_is_promised, self._pending_below(top)), key=_promised_since):
            charge = self._most_charged(pod)
            if BUDGET_GATE in pod.gates and (found := self.shortfalls(charge)):
                self._overdrawn[pod.key] = found
            self._promised.update(charge)

    def _pending_below(self, top: str) -> list[Pod]:
        below = with_descendants([top], self._tree.children)
        if self._enforcement.pending is not None:
            return [pod for name in below for pod in self._given_pending.get(name, ())]
        keys = [sums.key for name in below for sums in self._plain_pending.get(name, ())]
        pods, wanted = self._inputs.fetch(keys, "pending") if keys else (), set(keys)
        return [pod for pod in pods if is_pending(pod) and demand_key(pod) in wanted]

    @cached_property
    def _given_pending(self) -> dict[str | None, list[Pod]]:
        return grouped((self._tree.quota_of(pod), pod) for pod in self._enforcement.pending or ())

    @cached_property
    def _plain_pending(self) -> dict[str | None, list[Demand]]:
        return grouped((self._tree.place(sums.key).quota, sums) for sums in self._inputs.quotas.demand if sums.pending)

    def _most_charged(self, pod: Pod) -> Charge:
        """The most that a pending pod can take of each cap, whichever node the scheduler gives it."""
        charges = [choice.charge for choice in self._choices_of(without_gate(pod))]
        if not charges and NARROWED_LABEL in pod.labels:
            # Its nodes are gone, but others like them may come.
            return self._charge(pod, {})
        return {cap: max(one.get(cap, 0) for one in charges) for charge in charges for cap in charge}


def _is_promised(pod: Pod) -> bool:
    """Whether this pending pod may get a node without another decision. The API server binds no pod that is deleted."""
    return pod.deleted is None and (BUDGET_GATE not in pod.gates or NARROWED_LABEL in pod.labels)


def _promised_since(pod: Pod) -> tuple[bool, int, str, str]:
    stamp = pod.labels.get(NARROWED_LABEL, "")
    return BUDGET_GATE in pod.gates, len(stamp), stamp, pod.key
