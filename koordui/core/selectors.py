"""Kubernetes label selectors, and the syntax of names and labels."""

import re
from collections.abc import Mapping

from msgspec import Struct

_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def is_dns_label(text: str) -> bool:
    """Whether the text can name a namespace."""
    return len(text) <= 63 and re.fullmatch(_DNS_LABEL, text) is not None


def is_dns_subdomain(text: str) -> bool:
    """Whether the text can name an object."""
    return len(text) <= 253 and re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", text) is not None


def is_qualified_name(text: str) -> bool:
    """Whether the text can be a label key or a resource name."""
    prefix, slash, name = text.rpartition("/")
    return _NAME.fullmatch(name) is not None and (not slash or is_dns_subdomain(prefix))


def is_label_value(text: str) -> bool:
    return not text or _NAME.fullmatch(text) is not None


class LabelRequirement(Struct, frozen=True, omit_defaults=True):
    key: str = ""
    operator: str = ""
    values: list[str] = []

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))

    def error(self) -> str:
        if self.operator not in ("In", "NotIn", "Exists", "DoesNotExist"):
            return f"{self.operator!r} is not an operator. Use In, NotIn, Exists or DoesNotExist."
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            return f"{self.operator} on {self.key!r} " + ("takes no values." if self.values else "needs a value.")
        if not is_qualified_name(self.key):
            return f"{self.key!r} is not a valid label key."
        invalid = (value for value in self.values if not is_label_value(value))
        return next((f"{value!r} is not a valid label value." for value in invalid), "")


class Selector(Struct, frozen=True, rename="camel", omit_defaults=True):
    """An empty selector matches everything."""

    match_labels: dict[str, str] = {}
    match_expressions: list[LabelRequirement] = []

    @property
    def label_keys(self) -> set[str]:
        return {*self.match_labels, *(requirement.key for requirement in self.match_expressions)}

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Check `error` first: the result means nothing for an invalid selector."""
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )

    def error(self) -> str:
        """Why Kubernetes would refuse this selector. Empty if it is valid."""
        requirements = [LabelRequirement(key, "In", [value]) for key, value in self.match_labels.items()]
        return next(filter(None, map(LabelRequirement.error, requirements + self.match_expressions)), "")


_TERM = re.compile(r"(!?) *([^\s!=(),]+)(?: *(!=|==?) *([^\s!=(),]*)| +(in|notin) *\(([^()]*)\))?")
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn"}


def parse_selector(text: str) -> list[LabelRequirement]:
    """Parses a selector as ``kubectl -l`` takes it. Raises ValueError with the reason."""
    requirements = []
    for term in filter(None, map(str.strip, re.split(r",(?![^()]*\))", text))):
        match = _TERM.fullmatch(term)
        if not match or (match[1] and (match[3] or match[5])):
            examples = "pool=gpu, pool!=gpu, zone in (a, b), zone notin (a), gpu or !gpu"
            raise ValueError(f"{term!r} is not a label selector. Write one such as {examples}.")
        absent, key, sign, value, word, listed = match.groups()
        if sign or word:
            values = [value] if sign else [item.strip() for item in listed.split(",")]
            requirement = LabelRequirement(key, _OPERATORS[sign or word], values)
        else:
            requirement = LabelRequirement(key, "DoesNotExist" if absent else "Exists")
        if error := requirement.error():
            raise ValueError(error)
        requirements.append(requirement)
    return requirements
