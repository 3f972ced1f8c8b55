"""One thing that someone can do about pods that wait."""

from msgspec import Struct

from koordui.core.resources import Resources
from quotas.engine.suggestions import Suggestion


class Advice(Struct, frozen=True, omit_defaults=True):
    code: str
    """Stable and snake_case, for scripts. If several steps are needed, it is that of the first."""
    message: str
    starts: int | None = None
    """How many of the workload's pods start after it, which is more than without it. None for a plain hint."""
    outcome: str = ""
    """`starts` in a sentence, such as ``Then 4 of 6 pods start.``"""
    steps: int = 1
    """How many separate fixes the message holds. All of them are needed."""
    suggestion: Suggestion | None = None
    """Set only if this quota change is all that it takes."""
    takes_guarantee: bool = False
    mentions: tuple[str, ...] = ()
    """As in `Problem`: the quotas whose names or numbers the message uses, or ``WHOLE_CLUSTER``."""
    yaml: str = ""
    """Something to copy, such as a PodGroup or a toleration."""
    pods: tuple[str, ...] = ()
    """The ``namespace/name`` of the pods to delete."""
    nodes: tuple[str, ...] = ()
    """The nodes to uncordon."""
    requests: Resources = {}
    """The most that each pod should request."""
