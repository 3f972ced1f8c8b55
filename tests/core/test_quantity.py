import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.core.quantity import LARGEST, UNIT, QuantityError, format_quantity, parse_quantity, parse_user_quantity
from koordui.core.units import UNLIMITED, humanize


@pytest.mark.parametrize(
    ("text", "amount"),
    [("500m", UNIT // 2), ("1.5Ki", 1536 * UNIT), ("2e3", 2000 * UNIT), (0.1, UNIT // 10), ("0.1n", 1), ("-0.1n", -1)],
)
def test_a_quantity_is_read_exactly(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize(
    ("text", "advice"), [("4GB", "4Gi"), ("1,5", "1.5"), ("8 cores", "Write 8"), ("", "such as"), ("1e999", "range")]
)
def test_a_misspelt_quantity_gets_advice(text, advice):
    with pytest.raises(QuantityError, match=advice):
        parse_user_quantity(text)


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("1e99", 10**99 * UNIT),
        ("1e999999999", LARGEST),
        ("-1e" + "9" * 5000, -LARGEST),
        ("9" * 100_000, LARGEST),
        ("9" * 100 + "Ki", (2**63 - 1) * UNIT),
        ("1e-999999999", 1),
        ("0e999999999", 0),
        ("0" * 5000 + "8", 8 * UNIT),
        ("1." + "0" * 5000 + "1", UNIT + 1),
    ],
    ids=lambda value: str(value)[:16],
)
def test_whatever_a_cluster_stores_is_read_though_it_is_refused_as_input(text, amount):
    assert (
        parse_quantity(text) == parse_quantity(format_quantity(amount, "memory" if "Ki" not in text else "")) == amount
    )
    with pytest.raises(QuantityError, match="at most 64"):
        parse_user_quantity(text)


@settings(derandomize=True, database=None)
@given(st.integers(-(10**9), 10**9), st.sampled_from([1, UNIT, UNIT * 2**20]), st.sampled_from(["cpu", "memory"]))
def test_spelling_loses_nothing(count, size, resource):
    assert parse_quantity(format_quantity(count * size, resource)) == count * size


@pytest.mark.parametrize(
    ("amount", "resource", "text"),
    [
        (UNIT, "cpu", "1 core"),
        (1500 * UNIT, "kubernetes.io/batch-cpu", "1.5 cores"),
        (1536 * 2**30 * UNIT, "memory", "1.5 TiB"),
        (200 * UNIT, "koordinator.sh/gpu", "2 cards"),
        (110 * UNIT, "pods", "110"),
        (UNLIMITED, "cpu", "unlimited"),
    ],
)
def test_an_amount_reads_in_the_unit_people_count(amount, resource, text):
    assert humanize(amount, resource) == text
