"""The CPU normalization ratio, the amplification ratios, and how the Node webhook applies them to allocatable."""

import json
import math
from functools import lru_cache

from koordui.core import gojson
from koordui.core.capabilities import Capability, Release
from koordui.core.quantity import MILLI, milli
from noderesources.engine.fields import FIELDS, NORMALIZATION
from noderesources.engine.go_arithmetic import to_int64
from noderesources.engine.inputs import NodeInputs
from noderesources.engine.names import AMPLIFICATION_RATIO, NORMALIZATION_ENABLED, NORMALIZATION_RATIO
from noderesources.engine.policies import Policy

Ratios = dict[str, float]

_GO_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)
_MODEL_FIELDS = {
    (False, False): "baseRatio",
    (True, False): "hyperThreadEnabledRatio",
    (False, True): "turboEnabledRatio",
    (True, True): "hyperThreadTurboEnabledRatio",
}


class RatioError(Exception):
    """Why koord-manager cannot calculate a ratio for a node."""


def normalize(inputs: NodeInputs, policy: Policy) -> tuple[str, str]:
    """The text of the normalization annotation, and the path of the setting that gave it. Raises RatioError."""
    if not policy.usable:
        raise RatioError(f"The CPU normalization policy is malformed. {policy.error}")
    settings = policy.strategy(inputs.node).values
    label = inputs.node.labels.get(NORMALIZATION_ENABLED)
    enabled = settings["enable"] if label is None else _GO_BOOLEANS.get(label)
    if enabled is None:
        raise RatioError(f"The label {NORMALIZATION_ENABLED} is {label!r}, which is neither true nor false.")
    if not enabled:
        return "1.00", "enable"
    if (info := inputs.cpu_info) is None:
        raise RatioError(
            "The CPU model is unknown: the node has no NodeResourceTopology with readable CPU information."
        )
    variant = _MODEL_FIELDS[info.hyper_thread_enabled, info.turbo_enabled]
    source = f"ratioModel.{info.cpu_model}"
    if (ratio := (settings["ratioModel"] or {}).get(info.cpu_model, {}).get(variant)) is None:
        ratio, source = settings["defaultRatio"], "defaultRatio"
    if ratio is None:
        fallback = ", and no defaultRatio" if policy.release.has(Capability.DEFAULT_NORMALIZATION_RATIO) else ""
        raise RatioError(f"The policy has no {variant} for {info.cpu_model!r}{fallback}.")
    if not (limits := FIELDS[NORMALIZATION]["defaultRatio"]).accepts(ratio):
        raise RatioError(f"The normalization ratio must be {limits.range}, not {ratio:g}.")
    return f"{ratio:.2f}", source


def configured_ratios(inputs: NodeInputs, policy: Policy) -> Ratios:
    settings = policy.strategy(inputs.node).values
    return (settings["enable"] and settings["resourceAmplificationRatio"]) or {}


def amplify(inputs: NodeInputs, policy: Policy, normalization: str | None) -> str | None:
    """The text of the amplification annotation, given the text of the normalization annotation. Raises RatioError."""
    if not policy.usable:
        raise RatioError(f"The amplification policy is malformed. {policy.error}")
    return _annotation(tuple(configured_ratios(inputs, policy).items()), normalization)


def cpu_factors(configured: Ratios, normalization: str | None) -> tuple[float, float]:
    """The normalization ratio and the amplification ratio whose product is the cpu ratio. Raises RatioError."""
    factor = 1.0 if normalization is None else gojson.parse_float(normalization)
    if factor is None or factor <= 0:
        raise RatioError(f"The annotation {NORMALIZATION_RATIO} is {normalization!r}, which is not a positive number.")
    return 1.0 if math.isnan(factor) else factor, configured["cpu"] if configured.get("cpu", 0) > 0 else 1.0


@lru_cache(maxsize=1024)
def _annotation(configured: tuple[tuple[str, float], ...], normalization: str | None) -> str | None:
    ratios = dict(configured)
    cpu = math.prod(cpu_factors(ratios, normalization))
    if cpu > 1:
        ratios["cpu"] = cpu
    for name, ratio in ratios.items():
        if not 1 <= ratio < math.inf:
            raise RatioError(f"The ratio for {name} is {ratio:g}. If any ratio is below 1 or infinite, none applies.")
    return "{" + ",".join(f"{json.dumps(name)}:{ratios[name]:.2f}" for name in sorted(ratios)) + "}" if ratios else None


@lru_cache(maxsize=1024)
def read_ratios(annotation: str | None) -> Ratios:
    """Empty if the annotation is absent or malformed. The result is shared, so do not change it."""
    return gojson.decode_or(annotation, Ratios, Ratios())


def raw_allocatable(inputs: NodeInputs) -> dict[str, int]:
    """Cpu and memory as the kubelet reports them."""
    stored = inputs.node.allocatable
    pairs = ("cpu", inputs.cpu.raw), ("memory", inputs.memory.raw)
    return {name: stored[name] if raw is None else raw for name, raw in pairs if name in stored}


def webhook_skips(inputs: NodeInputs, release: Release) -> bool:
    """Whether the Node webhook leaves this Node unamplified, whatever its ratios.

    An early webhook amplifies only while it saves the raw allocatable, which it does when the kubelet changes
    allocatable. The kubelet changes nothing while the Node has the raw values that were saved before.
    """
    stored = inputs.node.allocatable
    return (
        not release.has(Capability.AMPLIFIES_SAVED_ALLOCATABLE)
        and bool(inputs.node.annotations.get(AMPLIFICATION_RATIO))
        and (inputs.cpu.raw, inputs.memory.raw) == (stored.get("cpu"), stored.get("memory"))
    )


def amplified(inputs: NodeInputs, ratios: Ratios) -> dict[str, int]:
    """Cpu and memory once the kubelet has reported and the Node webhook has acted."""
    allocatable = raw_allocatable(inputs)
    for name, ratio in ratios.items():
        if ratio > 1 and name in allocatable:
            allocatable[name] = to_int64(milli(allocatable[name]) * ratio) * MILLI
    return allocatable
