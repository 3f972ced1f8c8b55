"""The display options of the tree page and of a quota's page."""

from collections.abc import Sequence
from typing import Any

from django import forms
from django.http import QueryDict

MEASURES = ("used", "runtime", "min")
_MAX_TOGGLED = 40


class ResourceForm(forms.Form):
    """Which resource a page shows."""

    resource = forms.CharField(required=False)

    def value(self, name: str) -> Any:
        """A value that is not valid counts as not given."""
        self.is_valid()
        return self.cleaned_data.get(name, "")

    def resource_among(self, resources: Sequence[str]) -> str:
        return self.value("resource") if self.value("resource") in resources else next(iter(resources), "cpu")


class TreeOptionsForm(ResourceForm):
    """How the tree is displayed. `QuotaFilter` decides which quotas match."""

    root = forms.CharField(required=False)
    measure = forms.ChoiceField(choices=[(measure, measure) for measure in MEASURES], required=False)
    expand = forms.ChoiceField(choices=[("all", "Expand all"), ("none", "Collapse all")], required=False)
    toggle = forms.CharField(required=False)

    def clean_toggle(self) -> list[str]:
        """The parents that the user expanded or collapsed. The oldest are dropped, to keep the URL short."""
        return [name for name in self.cleaned_data["toggle"].split(",") if name][-_MAX_TOGGLED:]

    def query_that_toggles(self, name: str) -> str:
        toggled, query = self.value("toggle"), QueryDict(mutable=True)
        query.update(self.data)
        query["toggle"] = ",".join(
            [other for other in toggled if other != name] if name in toggled else [*toggled, name]
        )
        return query.urlencode(safe=",")
