"""Which of Koordinator's programs reads each feature gate, and what ``--feature-gates`` makes of the gates."""

from collections.abc import Iterable, Mapping

_ALL_ALPHA, _ALL_BETA = "AllAlpha", "AllBeta"
_FRAMEWORK, _POD_MUTATING, _POD_VALIDATING = "WebhookFramework", "PodMutatingWebhook", "PodValidatingWebhook"
_REPLACE_RESOURCES = "ReplaceResourcesTransformer"
CONFIG_MAP_WEBHOOK_GATE, NODE_WEBHOOK_GATE = "ConfigMapValidatingWebhook", "NodeMutatingWebhook"

SHARED_GATES = ("MultiQuotaTree", "ElasticQuotaGuaranteeUsage", "DisableDefaultQuota")
"""Both programs read these, each from its own flags. `KoordinatorConfig` has koord-manager's as ``managerNAME``."""
_SCHEDULER_GATES = (
    *SHARED_GATES,
    _REPLACE_RESOURCES,
    "ElasticQuotaIgnorePodOverhead",
    "ElasticQuotaIgnoreTerminatingPod",
    "ElasticQuotaImmediateIgnoreTerminatingPod",
    "PriorityTransformer",
    "PreemptionPolicyTransformer",
)
_MANAGER_GATES = {
    "MultiQuotaTree": (_FRAMEWORK, _POD_MUTATING),
    "ElasticQuotaGuaranteeUsage": (_FRAMEWORK,),
    "DisableDefaultQuota": (),
    "ElasticQuotaEnableUpdateResourceKey": (),
    "SupportParentQuotaSubmitPod": (),
    "EnableQuotaAdmission": (_FRAMEWORK, _POD_VALIDATING),
    "ElasticQuotaEvaluationTransformPod": (_REPLACE_RESOURCES,),
    "ColocationProfileSkipMutatingResources": (),
    "ValidatePodDeviceResource": (_FRAMEWORK, _POD_VALIDATING),
    NODE_WEBHOOK_GATE: (_FRAMEWORK,),
    CONFIG_MAP_WEBHOOK_GATE: (_FRAMEWORK,),
    "EnableSyncGPUSharedResource": (),
}
"""Each with the other gates of koord-manager without which it does nothing."""
_BETA = (_FRAMEWORK, _POD_MUTATING, _POD_VALIDATING)
"""They are on by default. All the other gates here are alpha, in every release that has them."""

_KNOWN = {*_SCHEDULER_GATES, *_MANAGER_GATES, *_BETA, _ALL_ALPHA, _ALL_BETA}
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


def parse_gates(flags: Iterable[str]) -> dict[str, bool]:
    """The gates that matter to koordui, from the values of all ``--feature-gates`` flags. The last setting wins."""
    gates = {}
    for setting in ",".join(flags).split(","):
        name, _, value = (part.strip() for part in setting.partition("="))
        # Newer schedulers take the name of Kubernetes' component in front.
        if (name := name.removeprefix("kube:")) in _KNOWN and value.lower() in _BOOLEANS:
            gates[name] = _BOOLEANS[value.lower()]
    return gates


def _value(gate: str, written: Mapping[str, bool]) -> bool | None:
    """None leaves an alpha gate at its default. A gate's own setting beats ``AllAlpha``, wherever that stands."""
    return written.get(gate, written.get(_ALL_BETA, True) if gate in _BETA else written.get(_ALL_ALPHA))


def gate_options(manager: Mapping[str, bool] | None, scheduler: Mapping[str, bool] | None) -> dict[str, object]:
    """`KoordinatorConfig` options, from each program's `parse_gates`. None stands for a program that was not found."""
    options: dict[str, object] = {
        gate: on for gate in _SCHEDULER_GATES if (on := _value(gate, scheduler or {})) is not None
    }
    if manager is None:
        return options
    for gate, needed in _MANAGER_GATES.items():
        on = _value(gate, manager) and all(_value(other, manager) for other in needed)
        if gate not in SHARED_GATES and on is not None:
            options[gate] = on
        elif gate in SHARED_GATES and bool(on) != options.get(gate, False):
            options[f"manager{gate}"] = bool(on)
    return options
