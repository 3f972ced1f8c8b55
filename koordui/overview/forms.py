"""The forms of the search box and of a cluster's settings."""

from typing import Any

import msgspec
from django import forms
from django.http import QueryDict

from koordui.changes.forms import ReasonField
from koordui.cluster.models import Cluster
from koordui.core.feature_gates import SHARED_GATES
from koordui.core.koordinator_config import KoordinatorConfig, usable_options
from koordui.core.problems import Invalid

_JSON_HINT = 'Write it as JSON, such as {"cpu": "100", "memory": "1Ti"}.'
OPTION_HELP = {
    "version": "Koordinator's release, such as v1.8, or main. Releases round and calculate differently.",
    "managerVersion": "The release of koord-manager, if it differs from the scheduler's. It computes node resources.",
    "enableRuntimeQuota": "A pod must fit within its quota's runtime. If this is false, the limit is the quota's max.",
    "enableMinQuotaScale": "When the children's mins add up to more than there is to share, each is scaled down.",
    "enableCheckParentQuota": "A pod must also fit every ancestor of its quota.",
    "disableDefaultQuotaPreemption": "Pods of the default quota are never preempted.",
    "monitorAllQuotas": "The scheduler evicts pods of a quota that uses more than its runtime.",
    "delayEvictTime": "How long a quota may exceed its runtime before its pods are evicted, such as 120s or 5m.",
    "revokePodInterval": "How often the scheduler looks for quotas that exceed their runtime, such as 1s.",
    "defaultQuotaGroupMax": f"The max that the scheduler gives the default quota. {_JSON_HINT}",
    "systemQuotaGroupMax": f"The max that the scheduler gives the system quota. {_JSON_HINT}",
    "quotaGroupNamespace": "The namespace in which the scheduler creates the root, system and default quotas.",
    "MultiQuotaTree": "Quota profiles divide the nodes among several quota trees.",
    "ElasticQuotaGuaranteeUsage": "No quota lends its min, and what a quota's running pods use is guaranteed to it.",
    "DisableDefaultQuota": "Only a pod's label chooses its quota. A pod without one is neither counted nor limited.",
    "ReplaceResourcesTransformer": "A pod's replace-resources annotation renames the resources that it requests.",
    "ElasticQuotaIgnorePodOverhead": "A pod's overhead does not count against its quota.",
    "ElasticQuotaIgnoreTerminatingPod": "A pod that is being deleted stops counting when its grace period is over.",
    "ElasticQuotaImmediateIgnoreTerminatingPod": "A pod that is being deleted stops counting at once.",
    "PriorityTransformer": "A pod without a priority gets the default of its Koordinator priority class.",
    "PreemptionPolicyTransformer": "A pod's label can override its preemption policy.",
    "ElasticQuotaEnableUpdateResourceKey": "A child's max may name just some of the resources in its parent's max.",
    "SupportParentQuotaSubmitPod": "A parent quota may have pods of its own.",
    "EnableQuotaAdmission": "The webhook refuses to create a pod that would take its quota past its limit.",
    "ElasticQuotaEvaluationTransformPod": "The webhook applies a pod's replace-resources annotation before that check. "
    "It needs ReplaceResourcesTransformer in koord-manager too.",
    "ColocationProfileSkipMutatingResources": "Profiles do not turn cpu and memory into batch or mid resources.",
    "ValidatePodDeviceResource": "The webhook refuses a pod whose request for a shared GPU is inconsistent.",
    "NodeMutatingWebhook": "The Node webhook multiplies a Node's allocatable by its amplification ratios.",
    "EnableSyncGPUSharedResource": "Nodes also offer koordinator.sh/gpu.shared, at 100 for each healthy card.",
    "ConfigMapValidatingWebhook": "The ConfigMap webhook refuses a colocation policy whose rules overlap.",
    "managerMultiQuotaTree": "koord-manager's own gate. The pod webhook keeps pods on their tree's nodes.",
    "managerElasticQuotaGuaranteeUsage": "koord-manager's own gate. The webhook checks that a min can be met.",
    "managerDisableDefaultQuota": "koord-manager's own gate. The pod webhook finds a quota only by a pod's label.",
}


NO_OVERRIDE = "No override"
SWITCHES = ("frozen", "require_approval", "restore_after_helm", "held", "enforce_budgets")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class SearchForm(forms.Form):
    q = forms.CharField(max_length=320)


class SettingsForm(forms.Form):
    """What the settings page and its preview send. It has a field for each option of `KoordinatorConfig`.

    It is always bound. An option that was not sent keeps its stored override, and an empty one has no override.
    """

    data: dict[str, str]

    frozen = forms.NullBooleanField()
    require_approval = forms.NullBooleanField()
    restore_after_helm = forms.NullBooleanField()
    held = forms.NullBooleanField()
    enforce_budgets = forms.NullBooleanField()
    reason = ReasonField()
    reviewed = forms.BooleanField(required=False)
    confirm = forms.CharField(required=False)
    """The digest of the harms that the admin has confirmed."""

    def __init__(self, cluster: Cluster, data: QueryDict | None = None, disabled: bool = False) -> None:
        stored = {name: _as_text(value) for name, value in cluster.overrides.items()}
        super().__init__(stored | (data.dict() if data else {}), auto_id="option-%s", initial=stored)
        self.cluster, self.defaults = cluster, KoordinatorConfig().options()
        self.options: dict[str, object] = {}
        """After validation, the overrides that the admin changed. None removes one."""
        choices = [("", NO_OVERRIDE), ("true", "true"), ("false", "false")]
        for name, default in self.defaults.items():
            text = forms.TextInput({"size": 12, "placeholder": NO_OVERRIDE})
            self.fields[name] = forms.CharField(
                required=False,
                disabled=disabled,
                show_hidden_initial=True,
                help_text=OPTION_HELP[name],
                widget=forms.Select(choices=choices) if isinstance(default, bool) else text,
            )
            self.data.setdefault(self[name].html_initial_name, stored.get(name, ""))

    def clean(self) -> None:
        for name in self.changed_data:
            if name in self.defaults and name in self.cleaned_data:
                try:
                    self._check_conflict(name, self.cleaned_data[name])
                    self.options[name] = self._parse(name, self.cleaned_data[name])
                except forms.ValidationError as error:
                    self.add_error(name, error)

    def _check_conflict(self, name: str, text: str) -> None:
        stored, hidden_name = self.initial.get(name, ""), self[name].html_initial_name
        if stored not in (text, self.data[hidden_name]):
            # The admin has now seen the other value, so saving again replaces it.
            self.data[hidden_name] = stored
            now = stored or NO_OVERRIDE
            raise forms.ValidationError(f"Someone else has since set {name} to “{now}”. Save again to replace that.")

    def _parse(self, name: str, text: str) -> object:
        if not text:
            return None
        try:
            value = msgspec.json.decode(text) if isinstance(self.defaults[name], dict) else text
            return KoordinatorConfig().with_options({name: value}).options()[name]
        except (msgspec.DecodeError, RecursionError) as error:
            raise forms.ValidationError(f"{name} cannot be read. {_JSON_HINT}") from error
        except Invalid as invalid:
            raise forms.ValidationError(str(invalid)) from invalid

    def changes(self) -> dict[str, Any]:
        """The argument for `plan_update`. The form must be valid."""
        switches = {name: self.cleaned_data[name] for name in SWITCHES if self.cleaned_data[name] is not None}
        return switches | ({"overrides": self.options} if self.options else {})

    def changes_as_sent(self) -> dict[str, str]:
        """The part of the data that asks for `changes`, which a preview sends again."""
        names = [*SWITCHES, *self.options, *(self[name].html_initial_name for name in self.options)]
        return {name: self.data[name] for name in names if name in self.data}

    def option_rows(self) -> list[dict[str, Any]]:
        detected, usable = usable_options(self.cluster.detected), usable_options(self.cluster.overrides)
        # The default of a feature gate can depend on the release.
        of_release = KoordinatorConfig(version=self.cluster.config.manager.version).options()
        defaults = of_release | {"version": self.defaults["version"]}
        defaults |= {f"manager{gate}": detected.get(gate, False) for gate in SHARED_GATES}
        return [
            {
                "field": self[name],
                "value": "Unlimited"
                if name not in detected and isinstance(default, dict)
                else _as_text(detected.get(name, default)),
                "detected": name in detected,
                "ignored": name in self.cluster.overrides and name not in usable,
            }
            for name, default in defaults.items()
        ]
