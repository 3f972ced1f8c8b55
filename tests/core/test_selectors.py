import pytest

from koordui.core.selectors import Expression, Selector, parse_selector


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


def test_a_selector_is_read_as_kubectl_takes_it():
    assert parse_selector(" a = 1,b==2, c!=, x.io/d in (p, q),e notin(r), f, !g,") == [
        Expression("a", "In", ["1"]),
        Expression("b", "In", ["2"]),
        Expression("c", "NotIn", [""]),
        Expression("x.io/d", "In", ["p", "q"]),
        Expression("e", "NotIn", ["r"]),
        Expression("f", "Exists"),
        Expression("g", "DoesNotExist"),
    ]


@pytest.mark.parametrize("text", ["a b", "!a=1", "a in (b", "=b", "a=b=c", "a=<b>", "a>3"])
def test_a_bad_selector_is_refused(text):
    with pytest.raises(ValueError, match="is not"):
        parse_selector(text)
