"""Turns the GPUs field, which the forms and REST both take, into the keys of a quota's min, max and weights."""

from collections.abc import Mapping

from koordui.core.problems import Invalid, Problem
from quotas.engine import gpu_field
from quotas.engine.gpu_field import FIELD, FIXED_KEYS, CardsBySide
from quotas.engine.records import ROOT, Quota, Spec, quota_from
from quotas.engine.tree import depths
from quotas.scope import QuotaScope

SpecEdits = Mapping[str, tuple[Spec | None, Spec]]
"""By name, the spec before and after a change."""


def with_gpu_cards(scope: QuotaScope, edits: SpecEdits, typed: Mapping[str, CardsBySide]) -> dict[str, Spec]:
    """The new specs of the `typed` quotas. Parents go first, since a child gets its parent's keys. Raises Invalid."""
    quotas = {name: quota_from(name, after) for name, (_, after) in edits.items()}
    parents = {name: quota.parent for name, quota in quotas.items()}
    quotas = {name: found[0] for name, found in scope.named(parents.values()).items()} | quotas
    with_children, depth, problems = scope.with_children(typed), depths(typed, parents), []
    for name in sorted(typed, key=lambda name: depth.get(name, 0)):
        quota = quotas[name]
        parent = None if quota.parent == ROOT else quotas.get(quota.parent)
        names = gpu_field.writable_names(quota, parent, name in with_children, scope.gpu_offer, scope.cluster.config)
        try:
            if not names and any(cards is not None for cards in typed[name].values()):
                raise Invalid([Problem("no_gpu_keys", name, f"{FIELD}.max", why_not_added(scope, quota))])
            spec = gpu_field.with_cards(edits[name][0], quota, typed[name], names, parent, scope.gpu_offer)
            quotas[name] = quota_from(name, spec)
        except Invalid as invalid:
            problems += invalid.problems
    if problems:
        raise Invalid(problems)
    return {name: quotas[name].spec for name in typed}


def why_not_added(scope: QuotaScope, quota: Quota) -> str:
    """Why the field cannot give the quota a key that it lacks. This reveals nothing about its parent."""
    if not scope.gpu_offer.names:
        return "No Node offers GPUs, so koordui cannot tell which resources to limit. Add the resource by its name."
    if not scope.cluster.config.in_effect.enable_update_resource_key:
        return FIXED_KEYS
    if quota.parent == ROOT:
        return "Enter a max in cards to limit every name."
    return f"A child can limit only the resources that its parent limits, so limit the GPUs of {quota.parent} first."
