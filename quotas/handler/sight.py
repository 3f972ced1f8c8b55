"""Keeping the names and figures of quotas that a reader may not see out of what a change says."""

import re
from collections.abc import Collection, Iterable

from koordui.accounts.access import Access
from koordui.accounts.models import Role
from koordui.cluster.models import Cluster
from koordui.core.problems import Problem
from quotas.engine.records import BUILT_IN, ROOT, Quota

_WORD = re.compile(r"[a-z0-9](?:[-.a-z0-9]*[a-z0-9])?", re.IGNORECASE)
_ELSEWHERE = "Another quota"
_WITHOUT_NAMES = {
    "cycle": "The ancestors of {} would form a cycle. Choose another parent.",
    "duplicate_name": "The name {} is taken. Names are unique across the cluster.",
    "max_above_parent": "{} has a max above that of its parent, which binds first.",
    "max_keys_differ": "{} must cap the same resources as its parent.",
    "min_above_parent": "{} would have more min than its parent has left to assign.",
    "min_keys_differ": "{} can have a min only for resources that its parent has one for.",
    "min_not_guaranteed": "{} would have more min than its tree can guarantee.",
    "namespace_taken": "{} lists a namespace that belongs to another quota.",
    "captures_namespace": "{} would capture a namespace, with its pods.",
    "no_order": "{} cannot be changed like this: no order of steps passes the webhook.",
    "parent_is_leaf": "{} would have a parent that cannot hold other quotas.",
    "parent_missing": "{} would have a parent that does not exist.",
    "parent_request_miscounted": "{} asks for more than its max, so the scheduler would miscount its old parent.",
    "pods_escape": "{} would lose pods to a place where its limits no longer apply.",
    "under_use": "{} would be left with less than it uses.",
}
_OTHERWISE = "{} is affected in a way that only someone with a role on more of the cluster can see."


class Sight:
    """What someone sees who has a role on the subtrees of `tops`, or on the whole cluster if that is None."""

    def __init__(self, quotas: Iterable[Quota], tops: Collection[str] | None) -> None:
        self.whole = tops is None
        self.hidden: set[str] = set()
        if tops is not None:
            quotas = list(quotas)
            self.hidden = {quota.name for quota in quotas}.union(BUILT_IN) - subtrees(quotas, tops)

    @classmethod
    def of(cls, access: Access | None, cluster: Cluster, quotas: Iterable[Quota]) -> "Sight":
        whole = access is None or access.has(Role.VIEWER, cluster)
        return cls(quotas, None if whole or access is None else access.subtrees(Role.VIEWER, cluster))

    def sees(self, name: str) -> bool:
        return name not in self.hidden

    def holds(self, name: str | None) -> bool:
        """`sees`, for the quota of some pods. Those with none take a role on the whole cluster."""
        return self.whole or (name is not None and self.sees(name))

    def screen(self, problems: Iterable[Problem]) -> list[Problem]:
        """A sentence that names a hidden quota may hold its figures too, so a plainer one takes its place."""
        if self.whole:
            return list(problems)
        # The size of the cluster, and the sum of all top-level quotas, need a role on all of it.
        shown = (problem for problem in problems if problem.code != "min_above_cluster")
        return list(dict.fromkeys(self.plain(problem) if self._tells(problem) else problem for problem in shown))

    def _tells(self, problem: Problem) -> bool:
        named = self.hidden.intersection(_WORD.findall(problem.message)).difference(BUILT_IN)
        return bool(named) or problem.object in self.hidden

    def plain(self, problem: Problem) -> Problem:
        """The problem without any figure, and without any name but that of its own quota, if that may be seen."""
        sentence = _WITHOUT_NAMES.get(problem.code, _OTHERWISE)
        if self.sees(problem.object):
            return Problem(problem.code, problem.object, problem.field, sentence.format(problem.object))
        return Problem(problem.code, "", "", sentence.format(_ELSEWHERE))


def subtrees(quotas: Iterable[Quota], tops: Iterable[str]) -> set[str]:
    """These quotas, as far as they exist, and all below them."""
    parents = {quota.name: quota.parent for quota in sorted(quotas, key=lambda quota: quota.namespace, reverse=True)}
    children: dict[str, list[str]] = {}
    for name, parent in parents.items():
        children.setdefault(parent, []).append(name)
    found = [name for name in tops if name in parents and name != ROOT]
    for name in found:
        found += children.pop(name, ())
    return set(found)
