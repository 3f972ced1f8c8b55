"""What the capacity page charts. Which nodes it shows is up to `filters`."""

from typing import NamedTuple

from django import forms

from noderesources.engine.totals import RESOURCES


class HeatMeasure(NamedTuple):
    """The heat map shades a node by its `column` as a percentage of its `whole`, which is a column too."""

    label: str
    column: str
    whole: str


HEAT_MEASURES = {
    measure.column: measure
    for measure in (
        HeatMeasure("CPU used, % of physical", "cpu_used", "cpu_physical"),
        HeatMeasure("CPU requested, % of allocatable", "cpu_requested", "cpu"),
        HeatMeasure("Memory used, % of physical", "memory_used", "memory_physical"),
        HeatMeasure("Memory requested, % of allocatable", "memory_requested", "memory"),
        HeatMeasure("Mid CPU offered, % of physical", "mid_cpu", "cpu_physical"),
        HeatMeasure("Mid memory offered, % of physical", "mid_memory", "memory_physical"),
        HeatMeasure("Batch CPU offered, % of physical", "batch_cpu", "cpu_physical"),
        HeatMeasure("Batch memory offered, % of physical", "batch_memory", "memory_physical"),
        HeatMeasure("Batch CPU requested, % of offered", "batch_cpu_requested", "batch_cpu"),
        HeatMeasure("GPUs requested, % of healthy", "gpu_requested", "gpu"),
    )
}


class CapacityDisplayForm(forms.Form):
    """A choice that is missing or unknown falls back to cpu."""

    resource = forms.ChoiceField(choices=RESOURCES, required=False)
    measure = forms.ChoiceField(choices={key: measure.label for key, measure in HEAT_MEASURES.items()}, required=False)

    def choices(self) -> tuple[str, HeatMeasure]:
        """The resource that grouped totals show, and the measure of the heat map."""
        self.full_clean()
        resource, measure = self.cleaned_data.get("resource"), self.cleaned_data.get("measure")
        return RESOURCES[resource or "cpu"], HEAT_MEASURES[measure or "cpu_used"]
