"""The form, as a browser would post it, against the document."""

import json
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from django.http import QueryDict
from django.template.loader import render_to_string
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.changes.merge import differences
from koordui.changes.operations import Operation
from koordui.core.capabilities import NEWEST_RELEASE
from koordui.core.problems import Invalid
from noderesources.changes.handler import HANDLER
from noderesources.engine.fields import FIELDS, AggregatePolicy, ModelRatios
from noderesources.forms.document import EditedDocument
from noderesources.forms.fieldsets import build_fieldsets
from noderesources.forms.widgets import MODEL_RATIOS

pytestmark = pytest.mark.usefixtures("static_files")


class Inputs(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.data, self.select = QueryDict(mutable=True), None
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if tag == "input":
            self.data.appendlist(attrs["name"], attrs["value"])
        elif tag == "select":
            self.select = attrs["name"]
            self.data.appendlist(self.select, "")
        elif tag == "option" and "selected" in attrs:
            self.data.setlist(self.select, [*self.data.getlist(self.select)[:-1], attrs["value"]])


def submitted(edited_document, typed=None):
    form = SimpleNamespace(
        document=edited_document, hidden_inputs={"origin": json.dumps(edited_document.original_text)}
    )
    data = Inputs(
        render_to_string(
            "noderesources/policies/parts/document.html",
            {"form": form, "fieldsets": build_fieldsets(edited_document, [])},
        )
    ).data
    for name, value in (typed or {}).items():
        assert name in data
        data.setlist(name, value if isinstance(value, list) else [value])
    return EditedDocument.from_post(edited_document.kind, edited_document.release, data)


def edited(kind, document, typed=None, actions=()):
    edited_document = EditedDocument.from_text(kind, NEWEST_RELEASE, json.dumps(document))
    for action in actions:
        edited_document = submitted(edited_document)
        edited_document.apply_action(action)
    return json.loads(submitted(edited_document, typed).text())


words = st.text('ab ,"<&é\n', max_size=4)
numbers = st.integers(-5, 200) | st.floats(allow_nan=False, allow_infinity=False)
anything = st.recursive(st.none() | st.booleans() | numbers | words, lambda inner: st.lists(inner, max_size=2))


@st.composite
def struct(draw, members):
    """Some of the members, any of them null or in capitals, and perhaps an unknown one."""
    members = members | {"unknown": anything}
    names = draw(st.lists(st.sampled_from(list(members)), unique=True, max_size=5))
    return {draw(st.sampled_from([n, n, n.upper()])): draw(members[n] | members[n] | st.none()) for n in names}


VALUES = {
    bool: st.booleans(),
    int: st.integers(-5, 200),
    float: numbers,
    str: words | st.sampled_from(["static", "usage"]),
    AggregatePolicy: struct({"durations": st.lists(st.sampled_from(["5m", "1h30m"]), max_size=2)}),
    dict[str, float]: st.dictionaries(words, numbers | st.none(), max_size=3),
    dict[str, ModelRatios]: st.dictionaries(words, struct(dict.fromkeys(MODEL_RATIOS, numbers)), max_size=2),
}
operators = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist", "", "Is"])
expressions = struct({"key": words, "operator": operators, "values": st.lists(words, max_size=2)})
selectors = struct(
    {"matchLabels": st.dictionaries(words, words, max_size=2), "matchExpressions": st.lists(expressions, max_size=2)}
)


@st.composite
def policies(draw):
    kind = draw(st.sampled_from(list(FIELDS)))
    fields = {name: VALUES.get(f.type, st.dictionaries(words, anything)) for name, f in FIELDS[kind].items()}
    rules = draw(st.lists(struct(fields | {"name": words, "nodeSelector": selectors}), max_size=3))
    return kind, draw(struct(fields)) | ({"nodeConfigs": rules} if rules else {})


@settings(derandomize=True, max_examples=150, deadline=None)
@given(policies())
def test_the_form_loses_nothing(policy):
    kind, document = policy
    text = json.dumps(document)
    assert submitted(EditedDocument.from_text(kind, NEWEST_RELEASE, text)).text() == text

    rules = document.get("nodeConfigs", [])
    expected = document | {"nodeConfigs": [{"name": "new"}, *rules]}
    result = edited(kind, document, {"1.name.0": "new"}, ["add-rule", f"move {len(rules) + 1} 1"])
    assert json.dumps(result) == json.dumps(expected)


def test_unset_zero_and_false_stay_distinct():
    document = {"Enable": True, "midUnallocatedPercent": 5, "batchCPUThresholdPercent": 9}
    typed = {"0.enable.0": "false", "0.midUnallocatedPercent.0": " 0 ", "0.batchCPUThresholdPercent.0": ""}

    assert edited("colocation", document, typed) == {"Enable": False, "midUnallocatedPercent": 0}


def test_an_edited_selector_keeps_its_other_parts():
    odd = {"key": "zone", "operator": "In", "values": ["", "a"], "note": 1}
    document = {"nodeConfigs": [{"nodeSelector": {"matchExpressions": [odd], "later": True}}]}
    typed = {
        "1.nodeSelector.0": ["zone", "pool", "pool", "disk", "gpu"],
        "1.nodeSelector.1": ["In", "=", "=", "NotIn", "Exists"],
        "1.nodeSelector.2": [", a", "big", "fast", "hdd, tape", "left over"],
    }

    assert edited("colocation", document, typed)["nodeConfigs"][0]["nodeSelector"] == {
        "later": True,
        "matchLabels": {"pool": "big"},
        "matchExpressions": [
            odd,
            {"key": "pool", "operator": "In", "values": ["fast"]},
            {"key": "disk", "operator": "NotIn", "values": ["hdd", "tape"]},
            {"key": "gpu", "operator": "Exists"},
        ],
    }


def test_a_new_rule_matches_every_node_only_when_asked():
    assert edited("colocation", {}, actions=["add-rule"]) == {"nodeConfigs": [{}]}
    assert edited("colocation", {}, {"1.nodeSelector.1": "*"}, ["add-rule"]) == {"nodeConfigs": [{"nodeSelector": {}}]}


def test_ratios_and_models_are_typed_in_rows():
    typed = {"0.ratioModel.0": "Xeon  8269 ", "0.ratioModel.1": "1.5", "0.ratioModel.3": "2"}
    models = {"Xeon  8269 ": {"baseRatio": 1.5, "turboEnabledRatio": 2}}
    assert edited("cpu-normalization", {}, typed) == {"ratioModel": models}

    twice = {"0.resourceAmplificationRatio.0": ["cpu", "cpu"], "0.resourceAmplificationRatio.1": ["2", "3"]}
    with pytest.raises(Invalid, match="two rows"):
        edited("amplification", {}, twice)


@pytest.mark.parametrize(
    "text", ["{", '{"enable": 1}', '{"enable": true, "Enable": false}', json.dumps({"nodeConfigs": [{}] * 300})]
)
def test_what_the_form_cannot_hold_stays_text(text):
    edited_document = EditedDocument.from_text("colocation", NEWEST_RELEASE, text)
    assert (edited_document.sections, edited_document.text()) == ([], text)
    assert edited_document.json_only_reason


def test_an_empty_selector_differs_from_none():
    assert differences({"nodeConfigs": [{"name": "a"}]}, {"nodeConfigs": [{"name": "a", "nodeSelector": {}}]}) == [
        ("nodeConfigs[0].nodeSelector", None, "{}")
    ]


def merged(base, mine, theirs):
    before, after, now = ({"kind": "colocation", "text": json.dumps(value)} for value in (base, mine, theirs))
    operation, conflicts = HANDLER.rebase(Operation("policy", "colocation", before, after), now)
    return json.loads(operation.after["text"]), conflicts


def test_a_merge_keeps_both_edits_and_names_the_clashes():
    assert merged({"a": 1, "b": 1, "c": 1}, {"a": 2, "c": 2}, {"a": 3, "b": 1, "c": 1, "d": 0}) == (
        {"a": 2, "c": 2, "d": 0},
        ["a"],
    )


def test_a_merge_follows_rules_by_name():
    a, b, c, d = ({"name": name} for name in "abcd")
    base, mine, theirs = [a, b], [a, b | {"x": 1}, d], [c, b | {"y": 2}]

    result = merged(*({"nodeConfigs": rules} for rules in (base, mine, theirs)))

    assert result == ({"nodeConfigs": [c, {"name": "b", "y": 2, "x": 1}, d]}, [])
