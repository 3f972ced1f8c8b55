"""Pages sum up the nodes that would offer less than their pods request, and fold the details."""

import re

import pytest
from django.template.loader import render_to_string

from koordui.core.resources import BATCH_CPU, MID_CPU
from noderesources.engine.inputs import build_inputs
from noderesources.engine.preview import preview_policies
from tests.noderesources.engine.builders import NOW, PLAIN, metric, node, pod, policies


def shown(template, batch_nodes, mid_nodes=0):
    """What is visible, and what is folded, when colocation is switched off."""
    nodes = []
    for number in range(batch_nodes):
        pods = [pod("batch", {BATCH_CPU: 1000}, priority=5000)]
        pods += [pod("mid", {MID_CPU: 1000}, priority=7000)] if number < mid_nodes else []
        nodes.append(build_inputs(node(f"n{number:02}"), pods, metric()))
    preview = preview_policies(nodes, policies(midUnallocatedPercent=50), policies(enable=False), PLAIN, NOW)
    page = render_to_string(template, {"problems": preview.validation.harms})
    return re.sub("<details>.*?</details>", "", page), "".join(re.findall("<details>.*?</details>", page))


@pytest.mark.parametrize("template", ["parts/problems.html", "overview/parts/settings_problems.html"])
@pytest.mark.parametrize(
    ("batch_nodes", "mid_nodes", "summary", "details"),
    [
        (5, 0, "5 nodes would offer less Batch CPU than their pods request.", 5),
        (5, 2, "5 nodes would offer less than their pods request: Batch CPU on 5 nodes, Mid CPU on 2 nodes.", 7),
        (21, 0, "21 nodes would offer less Batch CPU than their pods request. The list leaves out node n20.", 20),
    ],
)
def test_many_shortfalls_are_one_sentence(template, batch_nodes, mid_nodes, summary, details):
    visible, folded = shown(template, batch_nodes, mid_nodes)
    assert summary in visible
    assert "This switches colocation off" in visible
    assert (visible.count("<li"), folded.count("<li")) == (2, details)


def test_a_few_shortfalls_are_not_folded():
    visible, folded = shown("parts/problems.html", 2)
    assert (visible.count("and its pods request"), folded) == (2, "")
