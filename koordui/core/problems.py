"""The one shape of an error, a harm or a warning, from the engines to forms, REST and ``evaluate``."""

from collections.abc import Iterable

from msgspec import Struct, field


class Problem(Struct, frozen=True):
    code: str
    """Stable and snake_case, for scripts."""
    object: str
    """The name of the quota, node, policy or file it is about; empty if it is about the whole request."""
    field: str
    """A dotted path such as ``min.cpu``; empty if it is about the whole object."""
    message: str
    """One or two plain sentences: the cause and, where there is one, the remedy."""


def put_back(tool: str, name: str) -> Problem:
    """The harm of editing an object that a GitOps tool manages."""
    return Problem("gitops", name, "", f"{tool} manages {name} and will put it back. Change it in git instead.")


class Verdict(Struct):
    """What is wrong with a change. Errors refuse it, harms need confirming, and warnings are advice."""

    errors: list[Problem] = field(default_factory=list)
    harms: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    def extend(self, other: "Verdict") -> None:
        self.errors += other.errors
        self.harms += other.harms
        self.warnings += other.warnings


class Invalid(Exception):
    """Input that cannot be used, with everything that is wrong with it."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(" ".join(problem.message for problem in self.problems))
