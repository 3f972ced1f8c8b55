"""Plug-ins that rewrite nodes, pods and quotas before quota accounting sees them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pkgutil import resolve_name
from types import MappingProxyType
from typing import TypeVar

import msgspec

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.nodes import Node
from koordui.core.pods import Pod
from koordui.core.problems import Problem
from quotas.engine.records import Quota
from quotas.engine.status import SchedulerState, compute_from

ENTRY_POINTS = "koordui.decorators"
_BUILT_IN_DECORATORS = {"gpu-model": "quotas.engine.gpu_model:GpuModel"}
"""These are always on. They modify no argument, so they get no copies."""

Record = TypeVar("Record", Node, Pod, Quota)


class Decorator:
    """Override the hooks you need. Each gets its own copy of a record, and returns the record to count.

    A result must depend on the arguments alone: koordui calls hooks in any order, and from several processes.
    """

    def init(self) -> None:
        """Runs once in each process, before any other hook. If it raises, the decorator is left out."""

    def decorate_node(self, node: Node) -> Node:
        return node

    def decorate_pod(self, pod: Pod, node_labels: Mapping[str, str]) -> Pod:
        """`node_labels` are those of the pod's node as stored, and empty if it has none."""
        return pod

    def decorate_quota(self, quota: Quota) -> Quota:
        return quota


class Decorators:
    """Runs decorators in order, giving each the result of the one before."""

    def __init__(self, factories: Mapping[str, Callable[[], Decorator]]) -> None:
        """The built-in decorators that `factories` lack run last."""
        self._active: dict[str, Decorator] = {}
        self._problems: dict[tuple[str, str], Problem] = {}
        implied: dict[str, Callable[[], Decorator]] = {
            name: partial(_create, name) for name in _BUILT_IN_DECORATORS if name not in factories
        }
        for name, factory in {**factories, **implied}.items():
            try:
                decorator = factory()
                decorator.init()
            except Exception as error:
                self._report(name, "init", "could not start, so koordui runs without it", error)
            else:
                self._active[name] = decorator
        self.has_plug_ins = bool(self._active.keys() - _BUILT_IN_DECORATORS.keys())
        """Whether any decorator is on besides the built-in ones."""
        self.requested = bool(self._active.keys() - implied.keys())
        """Whether someone named one of them. Pods are then checked with decorators even if no quota has a budget."""

    @property
    def problems(self) -> list[Problem]:
        """The first failure of each hook of each decorator."""
        return list(self._problems.values())

    def node(self, node: Node) -> Node:
        return self._decorate("decorate_node", node)

    def pod(self, pod: Pod, node_labels: Mapping[str, str] | None = None) -> Pod:
        return self._decorate("decorate_pod", pod, MappingProxyType(node_labels or {}))

    def quota(self, quota: Quota) -> Quota:
        return self._decorate("decorate_quota", quota)

    def compute(
        self, quotas: Iterable[Quota], pods: Iterable[Pod], nodes: Iterable[Node], config: KoordinatorConfig, now: float
    ) -> SchedulerState:
        """The state of the decorated objects. `within_budget` is ``admit(state, decorators.pod(pod)).admitted``."""
        stored = list(nodes)
        labels = {node.name: node.labels for node in stored}
        decorated = (self.pod(pod, labels.get(pod.node)) for pod in pods if not pod.finished)
        return compute_from(map(self.quota, quotas), decorated, map(self.node, stored), config, now)

    def _decorate(self, hook: str, record: Record, *context: object) -> Record:
        kind = type(record)
        for name, decorator in self._active.items():
            try:
                if name in _BUILT_IN_DECORATORS:
                    record = getattr(decorator, hook)(record, *context)
                    continue
                # The first copy keeps a failing hook from leaving half an edit. The second checks the result's types.
                result = getattr(decorator, hook)(_copy(record, kind), *context)
                record = record if result == record else _copy(result, kind)
            except Exception as error:
                failure = f"failed on {kind.__name__} {record.name} and leaves such objects unchanged"
                self._report(name, hook, failure, error)
        return record

    def _report(self, name: str, hook: str, failure: str, error: Exception) -> None:
        message = f"Decorator {name} {failure}. {type(error).__name__}: {error}"
        self._problems.setdefault((name, hook), Problem("decorator_failed", name, hook, message))


def _copy(record: object, kind: type[Record]) -> Record:
    return msgspec.json.decode(msgspec.json.encode(record), type=kind)


def load(names: Iterable[str]) -> Decorators:
    """Starts the named decorators and the built-in ones. One that is unknown or fails is reported in `problems`."""
    return Decorators({name: partial(_create, name) for name in filter(None, map(str.strip, names))})


def _create(name: str) -> Decorator:
    if name in _BUILT_IN_DECORATORS:
        factory = resolve_name(_BUILT_IN_DECORATORS[name])
    else:
        # Importing this, and scanning the installed packages, would slow every start.
        from importlib.metadata import entry_points

        installed = entry_points(group=ENTRY_POINTS)
        if name not in installed.names:
            names = ", ".join(sorted({*_BUILT_IN_DECORATORS, *installed.names}))
            raise LookupError(f"No such decorator. Choose from {names}.")
        factory = installed[name].load()
    decorator: Decorator = factory()
    return decorator
