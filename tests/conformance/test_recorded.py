"""Cases that Koordinator's own code answered, replayed through ``koordui evaluate``.

The answers are v1.8.0's, unless a case's settings name an older version.
selection.jsonl has a few of each kind. The full set runs too where it lies beside the checkout.
"""

import json
from pathlib import Path

import pytest

from koordui.cli import main
from koordui.core.resources import parse_resources

HERE = Path(__file__).parent
RECORDED = HERE.parents[2] / "shared" / "conformance"
FILES = [HERE / "selection.jsonl", *sorted(RECORDED.glob("*.jsonl")), *sorted(RECORDED.glob("live/*.jsonl"))]
CASES = {case["name"]: case for file in FILES for case in map(json.loads, file.read_text().splitlines())}


def nonzero(quantities):
    return {name: amount for name, amount in parse_resources(quantities).items() if amount}


def arguments(case, folder):
    def saved(name):
        (folder / name).write_text(json.dumps({"kind": "List", "items": case[name]}))
        return str(folder / name)

    argv = ["evaluate", saved("objects"), "-o", "json", "--now", case["now"]]
    argv += [
        f"--set={key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in case["settings"].items()
    ]
    argv += [f"--delete={name}" for name in case.get("delete", ())]
    return [*argv, "--apply", saved("apply")] if "apply" in case else argv


@pytest.mark.parametrize("name", CASES)
def test_koordui_gives_the_recorded_answer(name, tmp_path, capsys):
    expected = CASES[name]["expected"]
    status = main(arguments(CASES[name], tmp_path))
    result = json.loads(capsys.readouterr().out)

    assert status in ((0, 3) if expected.get("accepted", True) else (1,)), result["errors"]
    for quota, fields in expected.get("quotas", {}).items():
        for field, value in fields.items():
            read = nonzero if isinstance(value, dict) else str
            assert read(result["quotas"][quota][field]) == read(value), (quota, field)
    if "pods" in expected:
        verdicts = [
            {key: (pod["quota"], pod["admitted"]) for key, pod in side["pods"].items()} for side in (result, expected)
        ]
        assert verdicts[0] == verdicts[1]
    if "revoked" in expected:
        victims = [{quota: set(pods) for quota, pods in side["revoked"].items() if pods} for side in (result, expected)]
        assert victims[0] == victims[1]
    for node, fields in expected.get("nodes", {}).items():
        for field, value in fields.items():
            read = dict if field == "amplification" else parse_resources
            assert read(result["nodes"][node][field]) == read(value), (node, field)
    if wanted := expected.get("start"):
        start, exact = result["workloads"][0]["start"], ("pods", "refused", "preempts")
        assert [start[field] for field in exact] == [wanted[field] for field in exact]
        assert {blocker["code"] for blocker in start["blockers"]} >= set(wanted["blockers"])
        assert bool(start["blockers"]) == (start["pods"] < start["count"])
