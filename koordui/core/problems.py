"""Errors, harmful effects and warnings. The engines, forms, REST and ``evaluate`` all use this one shape."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from koordui.core.digests import digest

WHOLE_CLUSTER = "*"
"""In `Problem.mentions`, this marks a message with a cluster-wide number, or with text from outside koordui."""
MAX_PROBLEMS = 100
"""The most problems that koordui reports for one input."""
_WITHHELD = "The reason is outside your subtree. Someone with a role on the whole cluster can read it."


class Problem(Struct, frozen=True, omit_defaults=True):
    code: str
    """Stable and snake_case, for scripts."""
    object: str
    """The name of the quota, node, policy or file it is about; empty if it is about the whole request."""
    field: str
    """A dotted path such as ``min.cpu``; empty if it is about the whole object."""
    message: str
    """One or two plain sentences: the cause and, where there is one, the remedy."""
    mentions: tuple[str, ...] = ()
    """The other quotas whose names or numbers the message uses.

    Descendants of a quota that is listed can be left out, because whoever sees a quota sees everything below it.
    """

    @property
    def subject(self) -> tuple[str, str, str]:
        """What makes two harmful effects the same one, although the usage that their messages quote has changed."""
        return self.code, self.object, self.field

    def is_within(self, sees: Callable[[str], bool]) -> bool:
        return all(map(sees, filter(None, (self.object, *self.mentions))))


def redact(problems: Iterable[Problem], sees: Callable[[str], bool], sentences: Mapping[str, str]) -> list[Problem]:
    """Rewrites problems for a reader who sees only some quotas.

    A problem that mentions any other quota keeps its code, and gets the message that `sentences` has for that code.
    """

    def redacted(problem: Problem) -> Problem:
        name = problem.object if sees(problem.object) else ""
        return Problem(problem.code, name, "", sentences.get(problem.code, _WITHHELD).format(name or "Another quota"))

    return list(dict.fromkeys(problem if problem.is_within(sees) else redacted(problem) for problem in problems))


def gitops_harm(tool: str, name: str) -> Problem:
    """The harmful effect of editing an object that a GitOps tool manages."""
    return Problem("gitops", name, "", f"{tool} manages {name} and will undo this change. Make it in git instead.")


class ValidationResult(Struct):
    """What is wrong with a change. Errors refuse it, harmful effects must be confirmed, and warnings are advice."""

    errors: list[Problem] = []
    harms: list[Problem] = []
    warnings: list[Problem] = []
    edit: str = ""
    """A digest of the edit that was validated."""

    @property
    def digest(self) -> str:
        """The value that a confirmation must send, so that it accepts only these harmful effects of this edit.

        The messages are left out, because the usage that they quote changes with every pod.
        """
        return digest([sorted({harm.subject for harm in self.harms}), self.edit])

    def extend(self, other: "ValidationResult") -> None:
        self.errors += other.errors
        self.harms += other.harms
        self.warnings += other.warnings


class Invalid(Exception):
    """Input that cannot be used, with everything that is wrong with it."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(" ".join(problem.message for problem in self.problems))
