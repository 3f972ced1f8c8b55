import pytest

from koordui.core.selectors import Expression, Selector


@pytest.mark.parametrize(
    ("operator", "values", "expected"),
    [
        ("In", ["a"], [True, False, False]),
        ("NotIn", ["a"], [False, True, True]),
        ("Exists", [], [True, True, False]),
        ("DoesNotExist", [], [False, False, True]),
    ],
)
def test_an_operator_matches_as_in_kubernetes(operator, values, expected):
    selector = Selector(match_expressions=[Expression("pool", operator, values)])
    assert [selector.matches(labels) for labels in ({"pool": "a"}, {"pool": "b"}, {})] == expected


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        (Expression("pool", "Is", ["a"]), "not an operator"),
        (Expression("pool", "In"), "needs a value"),
        (Expression("po ol", "Exists"), "label key"),
        (Expression("pool", "In", ["a b"]), "label value"),
    ],
)
def test_an_invalid_selector_says_why(expression, words):
    assert words in Selector(match_expressions=[expression]).error()
