from django import forms


class PageNumberForm(forms.Form):
    """The history is too long for Django's paginator, which counts every row."""

    page = forms.IntegerField(min_value=1)

    def number(self) -> int:
        return self.cleaned_data["page"] if self.is_valid() else 1
