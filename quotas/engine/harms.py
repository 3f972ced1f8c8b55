"""The effects of a valid quota change that someone must confirm."""

from collections.abc import Iterator

from msgspec import Struct

from koordui.core.problems import Problem
from koordui.core.quantity import MILLI, UNIT, is_bytes
from koordui.core.resources import BATCH_CPU, MID_CPU, Resources
from koordui.core.units import humanize
from koordui.core.wording import counted
from quotas.engine.figures import Figures, State
from quotas.engine.records import DEFAULT, ROOT
from quotas.engine.wording import amounts

_CPU_TOLERANCES = {"cpu": 100 * MILLI, BATCH_CPU: 100 * UNIT, MID_CPU: 100 * UNIT}


class Remap(Struct, frozen=True, gc=False):
    """A group of pods that lands in another quota. None stands for no quota at all."""

    namespace: str
    label: str
    pods: int
    before: str | None
    after: str | None


def beyond(amounts: Resources, limits: Resources) -> Resources:
    """By how much each amount exceeds its limit. Under 100m of cpu or 1Mi of memory is rounding, and is left out."""
    return {
        resource: excess
        for resource, amount in amounts.items()
        if (excess := amount - limits.get(resource, amount)) > 0
        and excess >= (2**20 * UNIT if is_bytes(resource) else _CPU_TOLERANCES.get(resource, 0))
    }


def overuse(state: State, figures: Figures) -> Resources:
    """What a quota uses beyond its runtime, or beyond its max with ``enableRuntimeQuota`` off."""
    return beyond(figures.used, state.limit(figures))


def find_harms(before: State, after: State, newly_over: list[str], remaps: list[Remap]) -> list[Problem]:
    under_use = [problem for name in newly_over for problem in _under_use(before, after, name)]
    return [*under_use, *_escapes(remaps), *_miscounts(before, after)]


def _under_use(before: State, after: State, name: str) -> Iterator[Problem]:
    own, limit = after.figures[name], "runtime" if after.setup.enable_runtime_quota else "max"
    already = overuse(before, before.figures[name]) if name in before.figures else {}
    if name in after.tree.children:
        outcome = "Its children share less than they use."
    elif after.setup.revoking:
        outcome = "Revoking is on, so the scheduler would evict its preemptible pods."
    else:
        outcome = "Its pods keep running, as revoking is off, but new ones wait."
    for resource in sorted(overuse(after, own).keys() - already.keys()):
        used, left = amounts(resource, own.used[resource], after.limit(own)[resource])
        message = f"{name} uses {used} of {resource} and would be left with a {limit} of {left}. {outcome}"
        yield Problem("under_use", name, f"{limit}.{resource}", message)


def _escapes(remaps: list[Remap]) -> Iterator[Problem]:
    escaping: dict[str, list[Remap]] = {}
    for remap in remaps:
        if remap.before and remap.before != DEFAULT and remap.after in (DEFAULT, None):
            escaping.setdefault(remap.before, []).append(remap)
    for name, groups in sorted(escaping.items()):
        pods = counted(sum(group.pods for group in groups), "pod")
        namespaces = ", ".join(sorted({group.namespace for group in groups}))
        place = f"for {DEFAULT}" if groups[0].after else "and have no quota"
        message = f"{pods} in {namespaces} would leave {name} {place}, where its limits no longer apply."
        yield Problem("pods_escape", name, "", message)


def _miscounts(before: State, after: State) -> Iterator[Problem]:
    """The scheduler takes a departing child's whole request off its parent, though it added only what max allows."""
    for name, parent in before.tree.parents.items():
        if parent == ROOT or after.tree.parents.get(name) == parent or parent not in after.figures:
            continue
        own = before.figures[name]
        for resource, excess in sorted(beyond(own.request, own.limited).items()):
            # The parent's count stops at zero, so it is wrong only if others ask for the resource too.
            if others := before.figures[parent].child_request[resource] - own.limited[resource]:
                message = (
                    f"{name} asks for more {resource} than its max. When it leaves {parent}, a Koordinator bug takes "
                    f"{humanize(min(excess, others), resource)} too much off that quota's request, which starves the "
                    f"remaining children until the scheduler restarts. First bring its request within its max."
                )
                yield Problem("parent_request_miscounted", name, "parent", message, (parent,))
