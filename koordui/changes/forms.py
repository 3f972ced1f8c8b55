"""The form that every editor builds on."""

from typing import Any

from django import forms
from django.http import QueryDict

from koordui.accounts.cluster_views import ClusterRequest
from koordui.changes.operations import Operation
from koordui.core.problems import Invalid, Problem


class EndTimeField(forms.DateTimeField):
    """When a loan ends, for ``changes/end_time.html``. That posts the browser's zone, and a time without one is UTC."""

    default_error_messages = {"invalid": "The end of the loan is not a date and time."}

    def __init__(self, **options: Any) -> None:
        widget = forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M")
        defaults: dict[str, Any] = {"label": "Undo automatically at…", "widget": widget}
        super().__init__(**defaults | options)


class ExtensionForm(forms.Form):
    expires_at = EndTimeField(label="New end of the loan")


class ChangeForm(forms.Form):
    """What was typed into an editor. It is always bound: a page that has just opened has its `opening_data`."""

    data: QueryDict

    reason = forms.CharField(required=False)
    expires_at = EndTimeField(required=False, help_text="Leave it empty to make the change permanent.")
    propose = forms.BooleanField(required=False)

    follows_cluster = False
    """Whether the same input gives other operations as the cluster changes. Saving then makes only those previewed."""

    def __init__(self, request: ClusterRequest) -> None:
        self.request = request
        self.warnings: list[Problem] = []
        """What `build_operations` has to say about the input."""
        super().__init__(request.POST if request.method == "POST" else self.opening_data(), auto_id="%s")

    def opening_data(self) -> QueryDict:
        """What the form would post, were nothing typed into it."""
        return QueryDict()

    def build_operations(self) -> list[Operation]:
        """From `cleaned_data`. Raises Invalid."""
        raise NotImplementedError

    def operations(self) -> list[Operation]:
        """Raises Invalid."""
        if errors := self.errors.items():
            raise Invalid(Problem("invalid", "", field, str(text)) for field, texts in errors for text in texts)
        return self.build_operations()

    @property
    def unacknowledged(self) -> bool:
        """Whether the operations replace someone else's edit, and their author has not yet agreed to that."""
        return False

    def change_fields(self) -> dict[str, Any]:
        """The arguments of `submit`."""
        return {name: self.cleaned_data[name] for name in ("reason", "propose")}
