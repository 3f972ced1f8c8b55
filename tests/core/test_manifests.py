import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.core.manifests import MAX_UPLOAD_BYTES, misspelt_kinds, read_manifests
from koordui.core.pods import POD
from koordui.core.problems import Invalid
from quotas.engine import records
from quotas.engine.records import ELASTIC_QUOTA
from tests import builders

QUOTA = """\
apiVersion: scheduling.sigs.k8s.io/v1alpha1
kind: ElasticQuota
metadata:
  name: dept
  labels:
    quota.scheduling.koordinator.sh/is-parent: "true"
spec:
  max:
    cpu: "1.10"
"""


def manifests(data, **options):
    return read_manifests(data.encode() if isinstance(data, str) else data, "q.yaml", MAX_UPLOAD_BYTES, **options)


def quotas(data):
    return [manifest.read(ELASTIC_QUOTA) for manifest in manifests(data)]


def message(data):
    with pytest.raises(Invalid) as raised:
        quotas(data)
    return str(raised.value)


AS_JSON = json.dumps(yaml.safe_load(QUOTA))
SPELLINGS = {
    "bom": QUOTA.encode("utf-8-sig"),
    "utf-16 with crlf": QUOTA.replace("\n", "\r\n").encode("utf-16"),
    "comments and empty documents": f"# ours\n---\n---\n{QUOTA}---\n# end\n",
    "unquoted": QUOTA.replace('"', ""),
    "capitalised boolean": QUOTA.replace('"true"', "True"),
    "nulls": QUOTA.replace("spec:", "  creationTimestamp: null\n  annotations:\nstatus: ~\nspec:\n  min:"),
    "merge key": QUOTA.replace("  max:\n", "  max:\n    <<: {cpu: 9}\n"),
    "json": AS_JSON,
    "json in utf-16": AS_JSON.encode("utf-16"),
    "json, unquoted and with nulls": AS_JSON.replace('"true"', "true").replace('"1.10"', '1.10, "memory": null'),
    "list": f'{{"kind": "List", "items": [{AS_JSON}, null]}}',
    "array": f"[{AS_JSON}]",
    "typed list": '{"kind": "ElasticQuotaList", "items": [' + AS_JSON.replace('"kind": "ElasticQuota", ', "") + "]}",
}


@pytest.mark.parametrize("data", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_reads_the_same(data):
    assert quotas(data) == quotas(QUOTA) != []


def test_a_long_unquoted_label_keeps_every_digit():
    (quota,) = quotas(QUOTA.replace("labels:", f"labels:\n    {records.TREE_ID}: 018446744073709551615"))
    assert quota.tree == "018446744073709551615"


def test_numbers_and_times_of_a_pod_survive_yaml():
    pod = builders.pod("p", requests="250m", priority=-7, owner="Job/j")
    pod["metadata"]["creationTimestamp"] = "2027-01-01T00:00:00Z"
    assert manifests(yaml.dump(pod))[0].read(POD) == POD.read(pod)


def test_a_kind_of_the_same_name_in_another_group_is_not_ours():
    assert not manifests(QUOTA.replace("sigs.k8s.io", "x-k8s.io"))[0].is_a(ELASTIC_QUOTA)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            f"{QUOTA}---\n{QUOTA}    memory: 4GB",
            "q.yaml, document 2 (ElasticQuota dept): spec.max.memory: '4GB' is not a quantity. Write 4Gi",
        ),
        (QUOTA.replace('"1.10"', "1,5"), "Write a point, not a comma: 1.5."),
        (QUOTA.replace('"1.10"', "010"), "line 9: kubectl reads 010 as an octal number. Write 10 or 8."),
        (QUOTA + QUOTA, "line 10: The key 'apiVersion' appears twice."),
        (QUOTA.replace("  max:", "\tmax:"), "Indent with spaces"),
        (QUOTA.replace("  labels:", "  annotations: {a: [x]}\n  labels:"), "annotations.a: This must be text. Quote"),
        (QUOTA.replace("  name: dept\n", ""), "metadata.name: The object has no name."),
        (QUOTA.replace("kind: ElasticQuota\n", ""), "The object has no kind."),
        (QUOTA.replace('"1.10"', "{{ .Values.cpu }}"), "render it first"),
        (QUOTA.replace('    cpu: "1.10"', "  - cpu"), "spec.max: Expected `object`, got `array`."),
        ("NAME AGE\ndept 3d", "This is not a Kubernetes object"),
        (AS_JSON + "\n" + AS_JSON, "Put a line with --- between documents."),
        (f"# é\n{QUOTA}".encode("latin-1"), "Save it as UTF-8."),
        ("a: &a [*a]", "has no anchor before it"),
    ],
)
def test_a_fault_is_located_and_explained(data, expected):
    assert expected in message(data)


def test_other_yaml_can_be_skipped():
    assert manifests("replicas: 3\n---\n- op: add\n---\ntext", skip_others=True) == []


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(40))
LIMITS = {
    "size": (b" " * (MAX_UPLOAD_BYTES + 1), "larger than the limit of 8 MiB"),
    "yaml nesting": ("a: " + "[" * 100_000, "nested too deeply"),
    "json nesting": ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "nesting by alias": ("a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200)), "too deeply"),
    "many aliased values": (BOMB, "aliases expand to more than"),
    "long aliased text": (f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 100}]", "aliases expand to more than"),
}


@pytest.mark.parametrize(("data", "expected"), LIMITS.values(), ids=LIMITS)
def test_limits(data, expected):
    assert expected in message(data)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([QUOTA, AS_JSON]), st.integers(0, 200), st.text("{}[]:,-&*!<\"'\n 0a\\", max_size=6))
def test_damaged_input_is_read_or_refused_with_its_source(text, position, damage):
    try:
        assert all(quota.name for quota in quotas(text[:position] + damage + text[position:]))
    except Invalid as error:
        assert all(problem.message.startswith("q.yaml") for problem in error.problems)


@pytest.mark.parametrize(("typed", "meant"), [("elasticquotas", "ElasticQuota"), ("LIST", "List")])
def test_a_misspelt_kind_is_not_skipped_in_silence(typed, meant):
    [problem] = misspelt_kinds(manifests(QUOTA.replace("ElasticQuota", typed)), ["ElasticQuota"])
    assert f"Write {meant}." in problem.message
