"""Links into the editors."""

from collections.abc import Mapping

import msgspec
from django.urls import reverse

from quotas.engine.records import Spec
from quotas.fields import present

SUGGESTED = ("min", "max", "shared_weight")
"""The fields that a link can fill in."""


def change_url(cluster_name: str, change: Mapping[str, Spec]) -> str:
    """An editor that opens with these existing quotas' new min, max and weights filled in, and saves nothing yet."""
    shown = {name: present(name, spec) for name, spec in change.items()}
    suggestion = {name: {field: fields[field] for field in SUGGESTED} for name, fields in shown.items()}
    return reverse("quota-adjust", args=[cluster_name], query={"suggest": msgspec.json.encode(suggestion).decode()})
