"""The one in-process cache. A result is kept together with its inputs, so it is never stale and needs no invalidation.

`functools.lru_cache` does not fit where the inputs are large or unhashable, or where only the latest result is of use.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")
Name = TypeVar("Name", bound=Hashable)


class Memo(Generic[Inputs, Result]):
    """Remembers the latest results for each `key`, such as a cluster's id.

    Threads share the inputs and results, so modify neither. Two threads may compute the same result, which is harmless.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, Mapping[Any, tuple[Inputs, Result]]] = {}

    def get(self, key: Hashable, inputs: Inputs, compute: Callable[[Inputs], Result]) -> Result:
        """Returns ``compute(inputs)``, and calls it only if the inputs differ from the last ones for this key."""
        return self.get_many(key, {None: inputs}, compute)[None]

    def get_many(
        self, key: Hashable, inputs_by_name: Mapping[Name, Inputs], compute: Callable[[Inputs], Result]
    ) -> dict[Name, Result]:
        """Like `get` for each name. Names that are no longer given are forgotten."""
        known, entries = self._entries.get(key, {}), {}
        for name, inputs in inputs_by_name.items():
            entry = known.get(name)
            entries[name] = entry if entry and entry[0] == inputs else (inputs, compute(inputs))
        self._entries[key] = entries
        return {name: result for name, (_, result) in entries.items()}

    def latest(self, key: Hashable) -> Result | None:
        """The last result of `get`, whatever its inputs, for a computation that can reuse parts of it."""
        entry = self._entries.get(key, {}).get(None)
        return entry[1] if entry else None
