"""Reads the flags that a container's program gets, as the kubelet, a shell and Go's pflag hand them on."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from posixpath import basename

from koordui.core.grouping import grouped

_SHELLS = ("sh", "bash", "ash", "dash")


def expand(text: str, environment: Mapping[str, str]) -> str:
    """Replaces ``$(NAME)`` as the kubelet does. ``$$`` is one dollar sign, and an unknown name stays as it is."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else environment.get(found[1], found[0]), text
    )


def arguments_of(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """A container's ``command`` and ``args`` as the program sees them, even if ``sh -c`` starts it."""
    words = [expand(word, environment) for word in command]
    if len(words) > 2 and basename(words[0]) in _SHELLS and re.fullmatch("-[a-z]*c[a-z]*", words[1]):
        script = re.sub(
            r"\$(\w+)|\$\{(\w+)\}", lambda found: environment.get(found[1] or found[2], found[0]), words[2]
        ).replace("\\\n", "")
        with suppress(ValueError):
            return [*shlex.split(script, comments=True), *words[3:]]
    return words


def flag_values(arguments: Sequence[str], program: str) -> dict[str, list[str]]:
    """The values of each flag, in order. Look up only flags that need a value: a boolean one gets the next word."""
    # A launcher such as `tini --` can come before the program.
    start = next((index for index, word in enumerate(arguments) if word.endswith(program) and word[0] != "-"), 0)
    own = list(arguments[start:] if arguments[:start][-1:] == ["--"] else arguments)
    own = own[: own.index("--")] if "--" in own else own
    values = []
    for word, following in zip(own, [*own[1:], ""], strict=False):
        if flag := re.fullmatch(r"--?([\w-]+)(?:=(.*))?", word, re.DOTALL):
            values.append((flag[1].replace("_", "-"), following if flag[2] is None else flag[2]))
    return grouped(values)
