from typing import NamedTuple

from django import template

from koordui.core.problems import Problem
from noderesources.engine.preview import describe_shortfalls
from noderesources.engine.totals import total_title

register = template.Library()
register.filter(total_title)

MAX_UNFOLDED = 3


class FoldedProblems(NamedTuple):
    unfolded: list[Problem]
    summary: str
    folded: list[Problem]


@register.simple_tag
def fold_shortfalls(problems: list[Problem]) -> FoldedProblems:
    """Sums up the nodes that would offer less than their pods request, if there are too many to read one by one."""
    shortfalls = [problem for problem in problems if problem.code == "below_requested"]
    of_one_node = [problem for problem in shortfalls if problem.object]
    if len(of_one_node) <= MAX_UNFOLDED:
        return FoldedProblems(problems, "", [])
    # If some nodes are not listed, only the problem that stands for them has the full counts.
    totals = " ".join(problem.message for problem in shortfalls if not problem.object)
    summary = totals or describe_shortfalls([(problem.object, problem.field) for problem in of_one_node])
    return FoldedProblems([problem for problem in problems if problem.code != "below_requested"], summary, of_one_node)
