import csv
import io
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from koordui.core.manifests import MAX_UPLOAD_BYTES
from koordui.core.problems import Invalid
from koordui.core.quantity import UNIT
from koordui.core.sheets import MAX_COLUMNS, MAX_ROWS, Row
from koordui.web.downloads import csv_download
from quotas.engine import records
from quotas.engine.gpu_field import GpuOffer
from quotas.engine.records import Spec, quota_from
from quotas.engine.sheet_columns import Column, Heading, format_cell, parse_cell
from quotas.engine.sheets import NAME, QuotaSheet, export_rows, is_sheet

GPU, BATCH_CPU = "nvidia.com/gpu", "kubernetes.io/batch-cpu"
OFFER = GpuOffer(frozenset({GPU, "koordinator.sh/gpu"}))
QUOTAS = [
    quota_from("ads", Spec("default", {"cpu": "1"}, {"cpu": "8", "memory": "8Gi", GPU: "2"})),
    quota_from("search", Spec("default", {}, {"cpu": "8"}, {}, {records.BUDGETS: '{"A100": 1}'})),
]
CLEAN = "name,min.cpu,max.memory (GiB),allow_lent\nads,2.5,1500,no\nsearch,3,0.5,yes\n"
EDITS = {
    "ads": {"min": {"cpu": "2500m"}, "max": {"memory": "1500Gi"}, "allow_lent": False},
    "search": {"min": {"cpu": "3"}, "max": {"memory": "512Mi"}},
}


def exported(quotas):
    header, rows = export_rows(quotas, OFFER, lambda spec: "cluster/1", lambda name: True)
    return b"".join(csv_download("quotas.csv", header, rows))


def read(data, quotas=QUOTAS):
    sheet = QuotaSheet(data if isinstance(data, bytes) else data.encode(), "plan.csv", quotas)
    specs = {quota.name: quota.spec for quota in quotas}
    patches = {(name := sheet.text(row, NAME)): sheet.patch(row, specs.get(name), OFFER) for row in sheet.rows}
    sheet.raise_problems()
    return patches, sheet.warnings


def refusal(data):
    with pytest.raises(Invalid) as raised:
        read(data)
    return raised.value.problems[0]


def saved_by_a_spreadsheet(data, delimiter):
    """Whatever looks like a number becomes one, and a long number is rounded."""

    def saved(cell):
        try:
            return f"{float(cell):.10G}".replace(".", "," if delimiter == ";" else ".")
        except ValueError:
            return cell

    text = io.StringIO()
    rows = csv.reader(io.StringIO(data.decode(), newline=""))
    csv.writer(text, delimiter=delimiter).writerows(map(saved, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")


NUMBERS = st.one_of(st.integers(0, 2000), st.integers(-5, 2**64))
QUANTITIES = st.one_of(
    NUMBERS,
    st.builds("{}{}".format, NUMBERS, st.sampled_from(["n", "m", "k", "M", "G", "Mi", "Gi", "Ti", ".5", "e12", "e99"])),
)
KEYS = ["cpu", "memory", GPU, "koordinator.sh/gpu", "koordinator.sh/gpu-memory", BATCH_CPU, "hugepages-2Mi", "odd key"]
AMOUNTS = st.dictionaries(st.sampled_from([*KEYS, "example.com/FPGA", "example.com/fpga", "gpu", "min"]), QUANTITIES)
NAMES = st.sampled_from(["ads", "007", "1e5", "1.50", "true", "mar-1", "total", "name", "none", "a.b"])
SPECS = st.builds(
    Spec,
    NAMES,
    AMOUNTS,
    AMOUNTS,
    st.fixed_dictionaries(
        {},
        optional={
            records.PARENT: NAMES | st.just("Missing"),
            records.IS_PARENT: st.sampled_from(["true", "false", "True"]),
            records.ALLOW_LENT: st.sampled_from(["true", "false", ""]),
            "team": st.just("=1+1"),
        },
    ),
    st.fixed_dictionaries(
        {},
        optional={
            records.SHARED_WEIGHT: AMOUNTS.map(json.dumps) | st.just("{"),
            records.BUDGETS: st.dictionaries(st.sampled_from(["A100", "a100", "T4-max"]), QUANTITIES).map(json.dumps),
            records.NAMESPACES: st.lists(NAMES | st.sampled_from(["", "=cmd", 'a,"b', "'x", "A\nb"])).map(json.dumps),
        },
    ),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.dictionaries(NAMES, SPECS, min_size=1, max_size=4), st.sampled_from(",;\t"))
@example({"ads": Spec("default", annotations={records.NAMESPACES: '[""]'})}, ",")
def test_an_export_edits_nothing_even_after_a_spreadsheet_has_saved_it(specs, delimiter):
    quotas = [quota_from(name, spec) for name, spec in specs.items()]
    data = exported(quotas)
    for version in (data, saved_by_a_spreadsheet(data, delimiter)):
        assert read(version, quotas) == ({name: {} for name in specs}, [])


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(KEYS[:-1]), st.integers(0, 10**7) | st.integers(0, 2**64), st.sampled_from(["", ".", ","]))
def test_an_exported_amount_is_read_exactly_in_any_region(key, steps, mark):
    for column, step in (
        (Column("max", key), UNIT // 1000 if key == "cpu" else UNIT),
        (Column("budgets", "A100"), UNIT // 100),
    ):
        amount = steps % 10**15 * step if key == "cpu" else steps * step
        assert parse_cell(Heading(column, column.unit), format_cell(column, amount), mark) == amount


def test_an_export_has_gpus_in_cards_unless_their_keys_disagree():
    uneven = quota_from("uneven", Spec("default", {}, {GPU: 2, "koordinator.sh/gpu": 300, "memory": 1234567890123}))
    ads, search, uneven = csv.DictReader(io.StringIO(exported([*QUOTAS, uneven]).decode()))
    assert (ads["max.memory (GiB)"], ads["gpu_cards.max"], ads[f"max.{GPU}"]) == ("8", "2", "")
    assert (uneven["max.memory (GiB)"], uneven["gpu_cards.max"], uneven[f"max.{GPU}"]) == (
        "1234567890123 bytes",
        "",
        "2",
    )
    assert search["budgets.A100 (cards)"] == "1"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.upper(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        f"Pläne für 2027, Entwurf\n\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        f"{CLEAN}Total,5.5,1500.5,\nChecked by finance\n",
        f"{CLEAN},5.5,1500.5,\n",
        CLEAN.replace("1500", '"1,500"'),
        CLEAN.replace("1500", "1.5E+03"),
        CLEAN.replace("(GiB)", "\uff08GiB\uff09").replace("3", "\uff13\u200b"),
        CLEAN.replace("2.5", "2500m").replace("0.5", "512 MiB"),
        "sep=;\nQuota;CPU min;Max memory [GiB];Lends;Owner\nads;2,5;1.500;FALSCH;Ann\nsearch;3,000;0,5;WAHR;\n",
        "Quota\n;name;min_cpu;ram_max_gib;allow lent\n;ads;2,50;1\u00a0500;0\n;search;3;,5;1\n",
    ],
)
def test_a_sheet_means_the_same_however_it_was_saved(data):
    assert read(data)[0] == EDITS


@pytest.mark.parametrize(
    ("data", "cell", "words"),
    [
        ('Plan\n\nname,min.cpu\nads,"1,500"', "B4", "can mean 1.5 or 1500"),
        ("name;min.cpu\nads;1.125", "B2", "Write 1.1250 or 1125"),
        ("name;min.cpu;max.cpu\nads;0.5;0,5\nsearch;1;1,500", "C3", "can mean"),
        ("name,min.cpu,max.cpu\nads,1,5,\nsearch,1,2", "D2", "more cells than the header"),
        ("name,max.memory\nads,1.23457E+12", "B2", "rounded"),
        ("name,max.memory\nads,64", "B2", "Write 64Gi"),
        ("name,max.memory (GiB)\nads,68719476736", "B2", "looks like bytes"),
        ("name,max.memory (GiB)\nads,512m", "B2", "letter case"),
        ("name,max.memory (GiB)\nads,64 GB", "B2", "Write 64Gi"),
        ("name,max.memory (GB)\nads,64", "B1", "Write GiB"),
        ("name,max.memory (GiB)\nads,64g", "B2", "Write 64Gi"),
        ("name,max.memory (GiB)\nads,536870912", "B2", "looks like bytes"),
        ("name,max.memory (MiB)\nads,2k", "B2", "does not suit"),
        ("name;max.memory (GiB)\nads;2.048MiB", "B2", "Write 2.0480MiB or 2048MiB"),
        ("name,max.memory\nads,2097152", "B2", "no unit"),
        ("name;max.cpu\nads;1.500m", "B2", "Write 1.5m or 1500m"),
        ("name;min.cpu;max.cpu\nads;0.5;1.500", "C2", "can mean"),
        ('name,min.cpu,max.cpu\nads,"0,5","1,500"', "C2", "can mean"),
        ("name,max.cpu\nads,4Gi", "B2", "does not suit"),
        ("name,gpu max\nads,80G", "B2", "does not suit"),
        ("name,max.cpu (millicores)\nads,2k", "B2", "does not suit"),
        (f"name,max.{BATCH_CPU} (millicores)\nads,500m", "B2", "does not suit"),
        ("name,Budget 2027\nads,50000", "B1", "No GPU model"),
        ("name,max.cpu\nads,500M", "B2", "letter case"),
        ("name,max.cpu\nads,'-4", "B2", "negative"),
        ("name,max.cpu\nads,#REF!", "B2", "not an amount"),
        ("name,max.cpu\nads,01.05.2027", "B2", "not an amount"),
        ("name,max.cpu\nads,50%", "B2", "not an amount"),
        ("name,max.memroy\nads,4", "B1", "no resource named"),
        ("name,mx.cpu\nads,4", "B1", "Write max.cpu"),
        ("name,max.cpu,CPU max\nads,4,5", "C1", "B1"),
        ("name,namespaces\nads,a/b", "B2", "cannot be the name of a namespace"),
        ("name,is_parent\nads,maybe", "B2", "yes or no"),
        ("name,max.cpu\n,4\nads,4", "A2", "no name"),
        ("name,max.cpu\nbig team,4", "A2", "cannot be a quota's name"),
    ],
)
def test_a_doubtful_cell_is_refused_by_its_reference(data, cell, words):
    problem = refusal(data)
    assert problem.field == cell
    assert problem.message.startswith(f"Cell {cell} of plan.csv: ")
    assert words in problem.message


def test_an_empty_cell_keeps_its_value_and_none_removes_it():
    data = "name,max.cpu,max.memory,GPUs max,budgets.a100,notes\nads,,None,4,,x\nsearch,8,1e+12,,0.5\nSum,8"
    patches, warnings = read(data)
    assert patches == {
        "ads": {"max": {"memory": None}, "gpu_cards": {"max": "4"}},
        "search": {"max": {"memory": "976562500Ki"}, "budgets": {"A100": "0.5"}},
    }
    assert [warning.message.split(": ")[1].split(".")[0] for warning in warnings] == ["F1 (notes)", "row 4", "B2"]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        pytest.param(b"PK\x03\x04\x14\x00", "workbook", id="xlsx"),
        pytest.param(CLEAN.encode("utf-16"), "no_header", id="UTF-16"),
        pytest.param(b"", "no_header", id="empty"),
        pytest.param(b"ads,4\n", "no_header", id="no header"),
        pytest.param(b"name,max.cpu\n,\n", "no_quotas", id="no rows"),
        pytest.param(b'name,max.cpu,notes\nads,4,"open\nsearch,4,\n', "unreadable", id="open quote"),
        pytest.param(b"name,max.cpu\n" + b"ads,4\n" * (MAX_ROWS + 1), "too_large", id="rows"),
        pytest.param(b"name,max.cpu" + b",x" * MAX_COLUMNS, "too_large", id="columns"),
        pytest.param(b" " * (MAX_UPLOAD_BYTES + 1), "too_large", id="bytes"),
    ],
)
def test_a_file_that_is_no_usable_sheet_is_refused(data, code):
    assert refusal(data).code == code


@settings(derandomize=True, deadline=None)
@given(st.text("019.,;'\"eE+- \n\t\0mGi", max_size=14), st.sampled_from(["max.cpu", "max.memory", "gpus min"]))
def test_any_cell_is_read_or_refused_with_a_place(text, heading):
    try:
        patches, _ = read(f"name;{heading}\nads;{text}")
    except Invalid as invalid:
        assert all(problem.message.startswith(("Cell ", "Row ")) for problem in invalid.problems)
    else:
        assert "ads" in patches


def test_sheets_are_told_from_manifests():
    assert all(is_sheet("the pasted text", text.encode()) for text in (CLEAN, f"Plan\n{CLEAN}", "ads\t4\n"))
    assert not is_sheet("the pasted text", b"# name,min.cpu\nname,min.cpu\napiVersion: v1\n")
    assert not is_sheet("the pasted text", b"metadata:\n\tname: ads\n")


def test_columns_are_lettered_as_in_a_spreadsheet():
    assert [Row(7, []).reference(column) for column in (2, 25, 26, 701, 702)] == ["C7", "Z7", "AA7", "ZZ7", "AAA7"]
