"""The forms of a cluster's settings. Each says only what its author changed."""

from typing import Any

import msgspec
from django import forms
from django.http import QueryDict

from koordui.cluster.models import Cluster
from koordui.core.koordinator_config import KoordinatorConfig, usable_options
from koordui.core.problems import Invalid

_LIST = 'It is JSON, such as {"cpu": "100", "memory": "1Ti"}.'
HELP = {
    "version": "Koordinator's release, such as v1.8, or main. Releases round and calculate differently.",
    "enableRuntimeQuota": "A pod must fit its quota's runtime. When this is false, it must only fit the max.",
    "enableMinQuotaScale": "When the children's mins add up to more than there is to share, each is scaled down.",
    "enableCheckParentQuota": "A pod must also fit every ancestor of its quota.",
    "disableDefaultQuotaPreemption": "Pods of the default quota are never preempted.",
    "monitorAllQuotas": "The scheduler evicts pods of a quota that uses more than its runtime.",
    "delayEvictTime": "How long a quota may exceed its runtime before its pods are evicted, such as 120s or 5m.",
    "revokePodInterval": "How often the scheduler looks for quotas that exceed their runtime, such as 1s.",
    "defaultQuotaGroupMax": f"The max that the scheduler gives the default quota. {_LIST}",
    "systemQuotaGroupMax": f"The max that the scheduler gives the system quota. {_LIST}",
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
    "ElasticQuotaEvaluationTransformPod": "The webhook applies a pod's replace-resources annotation before that check.",
    "NodeMutatingWebhook": "The Node webhook multiplies a Node's allocatable by its amplification ratios.",
    "EnableSyncGPUSharedResource": "Nodes also offer koordinator.sh/gpu.shared, at 100 for each healthy card.",
}


def _spelt(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class SwitchesForm(forms.Form):
    """Each button sends one of these."""

    frozen = forms.NullBooleanField()
    require_approval = forms.NullBooleanField()
    held = forms.NullBooleanField()

    def wanted(self) -> dict[str, bool]:
        self.full_clean()
        return {name: value for name, value in self.cleaned_data.items() if value is not None}


class OptionsForm(forms.Form):
    """A field for each option of `KoordinatorConfig`. An empty one leaves the option as it was found."""

    def __init__(self, cluster: Cluster, data: QueryDict | None = None, disabled: bool = False) -> None:
        initial = {name: _spelt(value) for name, value in cluster.overrides.items()}
        super().__init__(None if data is None else data.copy(), auto_id="option-%s", initial=initial)
        self.cluster, self.defaults = cluster, KoordinatorConfig().options()
        choices = [("", "As found"), ("true", "true"), ("false", "false")]
        for name, default in self.defaults.items():
            text = forms.TextInput({"size": 12, "placeholder": "As found"})
            self.fields[name] = forms.CharField(
                required=False,
                disabled=disabled,
                show_hidden_initial=True,
                help_text=HELP[name],
                widget=forms.Select(choices=choices) if isinstance(default, bool) else text,
            )

    def clean(self) -> dict[str, Any]:
        """Only the options that the author changed, with None for one that they emptied."""
        options = {}
        for name in [name for name in self.changed_data if name in self.cleaned_data]:
            try:
                self._check_unmoved(name, self.cleaned_data[name])
                options[name] = self._value(name, self.cleaned_data[name])
            except forms.ValidationError as error:
                self.add_error(name, error)
        return options

    def _check_unmoved(self, name: str, text: str) -> None:
        stored, shown = self.initial.get(name, ""), self[name].html_initial_name
        if stored not in (text, self.data.get(shown, stored)):
            # The author has now seen the other value, so saving again replaces it.
            self.data[shown] = stored  # type: ignore[index]
            now = stored or "As found"
            raise forms.ValidationError(f"Someone else has since set {name} to “{now}”. Save again to replace that.")

    def _value(self, name: str, text: str) -> object:
        if not text:
            return None
        try:
            value = msgspec.json.decode(text) if isinstance(self.defaults[name], dict) else text
            return KoordinatorConfig().with_options({name: value}).options()[name]
        except (msgspec.DecodeError, RecursionError) as error:
            raise forms.ValidationError(f"{name} cannot be read. {_LIST}") from error
        except Invalid as invalid:
            raise forms.ValidationError(str(invalid)) from invalid

    def rows(self) -> list[dict[str, Any]]:
        detected, usable = usable_options(self.cluster.detected), usable_options(self.cluster.overrides)
        return [
            {
                "field": self[name],
                "found": "Unlimited"
                if name not in detected and isinstance(default, dict)
                else _spelt(detected.get(name, default)),
                "detected": name in detected,
                "ignored": name in self.cluster.overrides and name not in usable,
            }
            for name, default in self.defaults.items()
        ]
