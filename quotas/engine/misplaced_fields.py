"""Finds the scheduling fields that a manifest misspells or puts at the wrong level.

Without such a field a pod usually fits more easily, so the answer would otherwise be a confident yes.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from koordui.core.gojson import join_path
from koordui.core.problems import Problem
from noderesources.engine.checks import closest_name
from quotas.engine.pod_webhook import NewPod

_FIELDS = {
    "the pod's spec": (
        *("affinity", "initContainers", "nodeName", "nodeSelector", "priorityClassName", "schedulerName"),
        *("schedulingGates", "tolerations", "topologySpreadConstraints"),
    ),
    "a container": ("resources",),
    "a container's resources": ("limits", "requests"),
}
_LEVELS = {name: level for level, names in _FIELDS.items() for name in names}
_POD_SPEC, _CONTAINER, _RESOURCES = _FIELDS
_MIN_SIMILARITY = 0.85
_MAX_KEYS = 64
"""How many keys of one object are compared. No valid object has more."""


def misplaced_fields(pod: NewPod, path: str) -> Iterator[Problem]:
    """`path` is that of the pod's spec in the manifest."""
    # A pod's spec may have resources of its own.
    yield from _check({key: value for key, value in pod.spec.items() if key != "resources"}, _POD_SPEC, path)
    for place, container in pod.containers():
        yield from _check(container, _CONTAINER, join_path(path, place))
        yield from _check(container.get("resources", {}), _RESOURCES, join_path(path, f"{place}.resources"))


def fields_outside_pod(manifest: Mapping[str, Any], path: str, valid: Collection[str]) -> Iterator[Problem]:
    """Looks in each object from the top of the manifest down to the pod template at `path`, and in their metadata.

    `valid` has the names that this kind of workload has there as fields of its own.
    """
    levels: dict[str, Any] = {"": manifest}
    value: Any = manifest
    for step in re.finditer(r"\[([0-9]+)\]|[^.\[]+", path):
        try:
            value = levels[path[: step.end()]] = value[int(step[1]) if step[1] else step[0]]
        except (LookupError, TypeError):
            break  # The operator supplies this template.
    for place, level in levels.items():
        metadata = level.get("metadata") if isinstance(level, dict) else None
        for where, fields in ((place, level), (join_path(place, "metadata"), metadata)):
            if isinstance(fields, dict):
                others = {key: item for key, item in fields.items() if isinstance(key, str) and key not in valid}
                yield from _check(others, "", where)


def _check(fields: Mapping[str, Any], level: str, path: str) -> Iterator[Problem]:
    for key in list(fields)[:_MAX_KEYS]:
        if key in _FIELDS.get(level, ()) or not (meant := closest_name(key, _LEVELS, _MIN_SIMILARITY)):
            continue
        remedy = f"Write {meant}." if _LEVELS[meant] == level else f"Put {meant} in {_LEVELS[meant]}."
        message = (
            f"There is no field {join_path(path, key)}. {remedy} kubectl refuses such a manifest. Other clients may "
            "drop the field, and this answer does too."
        )
        yield Problem("misplaced_field", "", join_path(path, key), message)
