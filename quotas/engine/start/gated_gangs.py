"""Lets a gang group through koordui's gate, with one GPU model for each gang.

Once one member has no gate, Coscheduling tries the gated ones too. They count towards the minimum but cannot be bound,
so the gang starts with too few pods, or never. A group therefore goes as a whole: it needs room for its minimum, but
budget for all its pods.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, product

from koordui.core.pods import Pod, request_of
from koordui.core.wording import counted
from noderesources.engine.cards import cards_of
from quotas.engine.enforcement import NARROWED_LABEL
from quotas.engine.gpu_account import model_of
from quotas.engine.start.blockers import before_scheduling
from quotas.engine.start.budget_blockers import budget_blocker
from quotas.engine.start.coscheduling import Coscheduling
from quotas.engine.start.queue import GangMembers, QueuedPods
from quotas.engine.start.results import Blocker, BudgetShortfall

_MAX_MIXED_PLANS = 32

Plan = dict[str, str]
"""The model of each gang. A gang whose members have no model in common is left out, and each of them takes its own."""


class GatedGangs:
    def __init__(self, gangs: Coscheduling, group: Mapping[str, GangMembers]) -> None:
        self._gangs, self._cycle, self._group = gangs, gangs.cycle, group
        self._entries = [queued for members in group.values() for queued in members.queued]
        self._before = [(queued.choices, queued.nodes) for queued in self._entries]
        self._checkpoint = self._cycle.checkpoint()
        held = (queued for queued in self._entries if queued.choices and not before_scheduling(queued))
        self._inseparable = [] if gangs.is_satisfied(group) else list(held)

    def schedule(self, run: Callable[[], None]) -> None:
        """`run` schedules the group with its present choices. This tries each plan, and keeps the best."""
        ranked: list[tuple[tuple[int, ...], Plan]] = []
        short: list[BudgetShortfall] = []
        for plan in self._plans():
            self._try(plan, run)
            ranked.append((self._rank(), plan))
            short += (one for queued in self._entries for blocker in queued.blockers for one in blocker.budgets)
            if not any(queued.waiting or queued.victims for queued in self._entries):
                break
        if (best := min(ranked, key=lambda tried: tried[0])[1]) is not ranked[-1][1]:
            self._try(best, run)
        for queued in self._entries if short else ():
            if queued.choices and queued.waiting:
                self._tell_of_budgets(queued, short)
        if not any(queued.started for queued in self._entries):
            self._hold_back()

    def _plans(self) -> list[Plan]:
        """The best first. There is at least one. The gangs get different models only if one will not do for all."""
        options = {
            key: models
            for key, members in self._group.items()
            if (models := self._models(members, self._gangs.bound_members(key)))
        }
        first = next(iter(options.values()), [])
        same = [(model,) * len(options) for model in first if all(model in models for models in options.values())]
        combinations = dict.fromkeys(chain(same, islice(product(*options.values()), _MAX_MIXED_PLANS)))
        return [dict(zip(options, models, strict=True)) for models in combinations]

    def _models(self, members: GangMembers, running: list[Pod]) -> list[str]:
        ranked = (self._cycle.budgets.best_first(queued.choices or ()) for queued in members.queued)
        possible = [models for choices in ranked if (models := [one.model for one in choices if one.model is not None])]
        common = [model for model in dict.fromkeys(chain(*possible[:1])) if all(model in some for some in possible)]
        settled = set(self._in_use((*running, *(queued.pod for queued in members.queued if queued.choices is None))))
        return [model for model in common if model in settled] or common

    def _in_use(self, pods: Iterable[Pod]) -> Iterator[str]:
        """The models that these members run on, or are bound for."""
        inputs = self._cycle.inputs
        for pod in pods:
            if cards_of(request_of(pod, inputs.quotas.config)):
                info = inputs.nodes.infos.get(pod.node)
                if (model := model_of(pod, info.node.labels if info else {})) or info or NARROWED_LABEL in pod.labels:
                    yield model

    def _try(self, plan: Plan, run: Callable[[], None]) -> None:
        self._reset(plan)
        if not (short := self._cycle.budgets.shortfalls_together((one, one.count) for one in self._inseparable)):
            run()
            if not any(queued.started for queued in self._entries) or not (short := self._narrow_the_rest()):
                return
            self._reset(plan)
        pods = counted(sum(queued.count for queued in self._inseparable), "pod")
        gang = Blocker("gang", f"A gang passes koordui's gate as a whole, so it needs budget for {pods} at once.")
        for queued in self._entries:
            queued.blockers = before_scheduling(queued) or [budget_blocker(short), gang]
        self._gangs.mention_members(self._group)

    def _narrow_the_rest(self) -> list[BudgetShortfall]:
        """Gives budget to the members that do not start with the minimum. Returns what is short, if anything."""
        budgets = self._cycle.budgets
        for queued in self._inseparable:
            for choice in budgets.best_first(queued.choices or ()):
                count = budgets.room_for(choice, queued.count - len(queued.chosen))
                budgets.spend(choice, count)
                queued.chosen += [choice] * count
        return budgets.shortfalls_together((queued, queued.count - len(queued.chosen)) for queued in self._inseparable)

    def _reset(self, plan: Plan) -> None:
        self._cycle.rollback(self._checkpoint)
        self._cycle.preemption.forget()
        for queued, (choices, nodes) in zip(self._entries, self._before, strict=True):
            queued.undo(0)
            queued.nodes, queued.victims, queued.unchecked = nodes, [], []
            queued.diagnosis, queued.may_preempt = None, False
            if choices and queued.gang_key in plan:
                queued.choices = [choice for choice in choices if choice.model in (None, plan[queued.gang_key])]
                queued.one_model = len(queued.choices) < len(choices)

    def _rank(self) -> tuple[int, ...]:
        """The most pods, with the fewest victims. If none start, a model that there is budget for explains why."""
        causes = {queued.blockers[0].code for queued in self._entries if queued.blockers}
        started = sum(queued.started for queued in self._entries)
        victims = sum(len(queued.victims) for queued in self._entries) if started else 0
        return -started, victims, "borrowed" not in causes, "budget" in causes

    def _tell_of_budgets(self, queued: QueuedPods, short: list[BudgetShortfall]) -> None:
        """The blocker also names the budgets of the other models that were tried."""
        at = next((at for at, one in enumerate(queued.blockers) if one.code == "budget"), len(queued.blockers))
        own = [one for blocker in queued.blockers for one in blocker.budgets]
        others = [one for one in short if all(one.resource != known.resource for known in own)]
        queued.blockers = [*queued.blockers[:at], budget_blocker([*own, *others]), *queued.blockers[at + 1 :]]

    def _hold_back(self) -> None:
        """The scheduler never gets these pods, so they take no nodes and preempt nothing."""
        self._cycle.rollback(self._checkpoint)
        # If a crash came between lifting two gates, the pods that are out already wait for the other narrowed ones.
        begun = any(NARROWED_LABEL in queued.pod.labels and not queued.behind_gate for queued in self._entries)
        for queued in self._entries:
            queued.victims, queued.may_preempt, queued.stays_gated = [], False, not begun
