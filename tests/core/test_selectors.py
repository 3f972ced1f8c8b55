import pytest

from koordui.core.selectors import LabelRequirement, Selector, parse_selector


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
    selector = Selector(match_expressions=[LabelRequirement("pool", operator, values)])
    assert [selector.matches(labels) for labels in ({"pool": "a"}, {"pool": "b"}, {})] == expected


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        (LabelRequirement("pool", "Is", ["a"]), "not an operator"),
        (LabelRequirement("pool", "In"), "needs a value"),
        (LabelRequirement("po ol", "Exists"), "label key"),
        (LabelRequirement("pool", "In", ["a b"]), "label value"),
    ],
)
def test_an_invalid_selector_says_why(expression, words):
    assert words in Selector(match_expressions=[expression]).error()


def test_a_selector_is_read_as_kubectl_takes_it():
    assert parse_selector(" a = 1,b==2, c!=, x.io/d in (p, q),e notin(r), f, !g,") == [
        LabelRequirement("a", "In", ["1"]),
        LabelRequirement("b", "In", ["2"]),
        LabelRequirement("c", "NotIn", [""]),
        LabelRequirement("x.io/d", "In", ["p", "q"]),
        LabelRequirement("e", "NotIn", ["r"]),
        LabelRequirement("f", "Exists"),
        LabelRequirement("g", "DoesNotExist"),
    ]


@pytest.mark.parametrize("text", ["a b", "!a=1", "a in (b", "=b", "a=b=c", "a=<b>", "a>3"])
def test_a_bad_selector_is_refused(text):
    with pytest.raises(ValueError, match="is not"):
        parse_selector(text)
