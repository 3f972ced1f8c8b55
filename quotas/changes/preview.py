"""A change's preview as REST gives it and the editors show it, narrowed to what its reader may see."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from koordui.changes.merge import differences
from koordui.core.quantity import parse
from koordui.core.resources import Resources, spell_list
from quotas.engine.change import Plan
from quotas.engine.fields import present
from quotas.engine.figures import Figures
from quotas.engine.harms import Remap
from quotas.engine.plan import Step
from quotas.engine.preview import Flip, Preview

SHOWN_QUOTAS = 40
List = dict[str, str]
Sees = Callable[[str | None], bool]


class QuotaAmounts(Struct, gc=False):
    min: List
    max: List
    runtime: List
    used: List


class AffectedQuota(Struct, gc=False):
    name: str
    before: QuotaAmounts | None
    after: QuotaAmounts | None


class AffectedPod(Struct, gc=False):
    pod: str
    quota: str | None
    reason: str


class QuotaOverRuntime(Struct, gc=False):
    quota: str
    excess: List
    new: bool
    victims: list[str] | None

    @property
    def amounts(self) -> Resources:
        return {resource: parse(quantity) for resource, quantity in self.excess.items()}


class PlannedRequest(Struct, gc=False):
    action: str
    name: str
    fields: dict[str, str | None]
    """For a patch, the new value of each field that it changes."""


class RuntimeRow(NamedTuple):
    """The runtime of one resource of one quota."""

    resource: str
    before: int | None
    after: int | None
    used: int

    @property
    def shift(self) -> int:
        return (self.after or 0) - (self.before or 0)


class QuotaPreview(Struct):
    quotas: list[AffectedQuota]
    """Those whose parent, min, max, used or runtime moves."""
    admitted: list[AffectedPod]
    refused: list[AffectedPod]
    remaps: list[Remap]
    overuse: list[QuotaOverRuntime]
    revoking: bool
    steps: list[PlannedRequest]

    def runtimes(self) -> dict[str, Any]:
        """For the page: the rows of the first quotas whose runtime moves, and how many such quotas there are."""
        moving = [each for each in self.quotas if any(_rows(each))]
        return {"shown": [(each, list(_rows(each))) for each in moving[:SHOWN_QUOTAS]], "count": len(moving)}


def _rows(moved: AffectedQuota) -> Iterator[RuntimeRow]:
    old, new = (side.runtime if side else {} for side in (moved.before, moved.after))
    own = moved.after or moved.before
    for resource in own.max if own else ():
        if own and old.get(resource, "0") != new.get(resource, "0"):
            before, after = (parse(side[resource]) if resource in side else None for side in (old, new))
            yield RuntimeRow(resource, before, after, parse(own.used.get(resource, 0)))


def effect(plan: Plan, preview: Preview, sees: Sees) -> QuotaPreview:
    def verdicts(flips: list[Flip]) -> list[AffectedPod]:
        seen = (flip for flip in flips if sees(flip.admission.quota))
        return [AffectedPod(flip.pod, flip.admission.quota, _reason(flip, sees)) for flip in seen]

    return QuotaPreview(
        quotas=[
            AffectedQuota(m.quota, _standing(m.before), _standing(m.after)) for m in preview.moves if sees(m.quota)
        ],
        admitted=verdicts(preview.admitted),
        refused=verdicts(preview.refused),
        remaps=[each for each in preview.remaps if sees(each.before) and sees(each.after)],
        overuse=[
            QuotaOverRuntime(o.quota, spell_list(o.excess), o.new, o.victims) for o in preview.overuse if sees(o.quota)
        ],
        revoking=preview.revoking,
        steps=[_request(step) for step in plan.steps if sees(step.name)],
    )


def _standing(figures: Figures | None) -> QuotaAmounts | None:
    if figures is None:
        return None
    return QuotaAmounts(*map(spell_list, (figures.quota.min, figures.quota.max, figures.runtime, figures.used)))


def _reason(flip: Flip, sees: Sees) -> str:
    if all(sees(shortfall.quota) for shortfall in flip.admission.shortfalls):
        return flip.admission.reason
    return "A quota further up has no room for it."


def _request(step: Step) -> PlannedRequest:
    changed = (
        differences(present(step.name, step.before), present(step.name, step.after))
        if step.before and step.after
        else []
    )
    return PlannedRequest(step.action, step.name, {each.field: each.after for each in changed})
