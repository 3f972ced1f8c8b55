import pytest
from msgspec import Struct

from koordui.core import gojson


class Policy(Struct, rename="camel"):
    cpu_percent: int = 60
    overrides: list["Policy"] = []


def test_fields_match_in_any_case_and_null_leaves_the_default():
    text = '{"CPUPERCENT": 5, "overrides": [{"cpuPercent": null}], "other": 1}'
    assert gojson.decode(text, Policy) == Policy(5, [Policy(60)])


@pytest.mark.parametrize("text", ["{", '{"cpuPercent": "5"}', "[" * 100_000], ids=["cut", "mistyped", "deep"])
def test_unreadable_json_raises_value_error(text):
    with pytest.raises(ValueError):
        gojson.decode(text, Policy)
