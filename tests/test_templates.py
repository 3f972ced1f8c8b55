"""Every template compiles, also one that only a rare page includes."""

from pathlib import Path

import pytest
from django.template.loader import get_template
from django.template.loader_tags import ExtendsNode, IncludeNode

FOLDER = Path(__file__).parents[1] / "templates"


@pytest.mark.parametrize("name", sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.html")))
def test_it_compiles_and_so_do_the_templates_that_it_names(name):
    nodes = get_template(name).template.nodelist
    named = [node.parent_name for node in nodes.get_nodes_by_type(ExtendsNode)]
    named += [node.template for node in nodes.get_nodes_by_type(IncludeNode)]
    for expression in named:
        if isinstance(expression.var, str) and not expression.filters:
            assert get_template(expression.var)
