"""The answer to "will it start?", which pages, REST and ``evaluate`` all show."""

from typing import Literal, get_args

from msgspec import Struct

from koordui.core.problems import Problem
from noderesources.engine.scheduling.diagnosis import FilterCode, NodeDiagnosis
from quotas.engine.start.claims import Claim

BlockerCode = Literal["webhook", "scheduler", "gated", "gang", "quota", "budget", "borrowed"] | FilterCode
BLOCKER_CODES: tuple[BlockerCode, ...] = tuple(code for codes in get_args(BlockerCode) for code in get_args(codes))


class BudgetShortfall(Struct, frozen=True, gc=False):
    """An enforced budget that has no room for some pods."""

    quota: str
    resource: str
    limit: int
    held: int
    """What the pods on nodes hold of it."""
    promised: int
    """What the pending pods that are ahead take of it."""
    asked: int


class Blocker(Struct, frozen=True, gc=False, omit_defaults=True):
    """One thing that stops the next pod."""

    code: BlockerCode
    message: str
    nodes: int = 0
    """How many nodes it rules out. It is 0 for a cause that has nothing to do with nodes."""
    resources: tuple[str, ...] = ()
    """The resources that are short, if any."""
    mentions: tuple[str, ...] = ()
    """As in `Problem`: the quotas whose names or numbers the message uses, or ``WHOLE_CLUSTER``."""
    certain: bool = True
    """False if the pod may yet start by means that koordui cannot see, such as another scheduler."""
    claims: tuple[Claim, ...] = ()
    """For ``borrowed``, what each set of the workload's equal pods is owed."""
    budgets: tuple[BudgetShortfall, ...] = ()
    """For the code ``budget``, every budget that is short, including those that the message leaves out."""


class Start(Struct, frozen=True, omit_defaults=True):
    count: int
    """How many of the workload's pods have no node yet."""
    pods: int
    """How many of those get a node if nothing else changes, after any preemption."""
    blockers: list[Blocker] = []
    """What stops the next pod, with the main cause first. Empty if all the pods start."""
    refused: bool = False
    """Whether an admission webhook denies the pods."""
    victims: list[str] = []
    """The ``namespace/name`` of the pods that would be preempted. The scheduler may choose others like them."""
    unchecked: list[str] = []
    """What the workload depends on and koordui does not model, such as ``volumes``."""
    notes: list[Problem] = []
    """What else a reader should know, such as how a webhook rewrites the pods."""
    diagnosis: NodeDiagnosis | None = None
    """The funnel for the next pod, if the nodes are among the reasons why it waits."""
    victims_withheld: bool = False
    """Whether `victims` leaves out pods that the reader may not see."""
    oversized: int = 0
    """How many of the pods that wait are too large for every node that they select, even an empty one."""
    held: int = 0
    """How many of the pods are behind koordui's gate for budgets."""
    releasing: int = 0
    """How many of those koordui should be letting go now. The others wait for a reason that `blockers` gives."""

    @property
    def preempts(self) -> bool:
        return bool(self.victims) or self.victims_withheld

    @property
    def waiting(self) -> int:
        return self.count - self.pods

    @property
    def never_fits(self) -> bool:
        return bool(self.diagnosis and self.diagnosis.never_fits)

    @property
    def cause(self) -> str:
        """The code of the main blocker. Empty if all the pods start."""
        return self.blockers[0].code if self.blockers else ""

    @property
    def outcome(self) -> str:
        """How many pods start, in a sentence that claims no more than koordui has checked."""
        if self.refused and not self.pods:
            return "The API server refuses the pod." if self.count == 1 else "The API server refuses the pods."
        if not self.pods and self.blockers and not self.blockers[0].certain:
            return f"koordui cannot tell whether the {'pod starts' if self.count == 1 else 'pods start'}."
        if not self.pods:
            return {0: "It has no pods to start.", 1: "The pod does not start."}.get(self.count, "No pod starts.")
        subject = f"{self.pods:,} of {self.count:,} pods"
        if not self.waiting:
            subject = "The pod" if self.count == 1 else f"All {self.count:,} pods"
        verb = "may start" if self.unchecked else "starts" if self.pods == 1 else "start"
        preempting = ", after preempting pods of lower priority" if self.preempts else ""
        caveat = f" koordui does not check {', '.join(self.unchecked)}." if self.unchecked else ""
        return f"{subject} {verb}{preempting}.{caveat}"

    @property
    def summary(self) -> str:
        """The outcome and the main cause. If that holds back a whole gang, the gang's minimum comes in between."""
        gang = [blocker for blocker in self.blockers[1:] if blocker.code == "gang"]
        return " ".join((self.outcome, *(blocker.message for blocker in (*gang, *self.blockers[:1]))))
