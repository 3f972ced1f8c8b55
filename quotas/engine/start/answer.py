"""The whole answer for one workload, which pages, REST and ``evaluate`` all show."""

from msgspec import Struct

from quotas.engine.explanations import Explanation
from quotas.engine.start.advice import Advice
from quotas.engine.start.results import Start


class WorkloadAnswer(Struct, frozen=True):
    start: Start
    explanation: Explanation
    """The quota check alone. Its `remedy` and `suggestion` are those of the best advice."""
    advice: list[Advice]
    """The best first. Advice that takes another quota's guarantee comes last."""
