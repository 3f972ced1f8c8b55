from hypothesis import given, settings
from hypothesis import strategies as st

from quotas.engine import records
from quotas.engine.fields import apply_patch, spec_to_fields
from quotas.engine.records import Spec

quantities = st.dictionaries(st.sampled_from(["cpu", "memory"]), st.sampled_from([0, 4, "4", "2048Mi", "0.5", "1e3"]))
texts = st.sampled_from(["", "true", "false", "True", "dept", '{ "cpu": 4 }', '["a", "b"]', "null", "{", " [1]\n"])
specs = st.builds(
    Spec,
    st.just("default"),
    quantities,
    quantities,
    st.dictionaries(st.sampled_from(records.OWNED_LABELS), texts),
    st.dictionaries(st.sampled_from(records.OWNED_ANNOTATIONS), texts),
)
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(specs)
def test_sending_back_the_presented_fields_changes_nothing(spec):
    assert apply_patch("q", spec, spec_to_fields("q", spec)) == spec


@seeded
@given(specs)
def test_a_patch_leaves_every_other_value_exactly_as_written(spec):
    merged = apply_patch("q", spec, {"max": {"cpu": 7}, "namespaces": ["c"]})
    annotations = spec.annotations | {records.NAMESPACES: '["c"]'}
    assert merged == Spec("default", spec.min, spec.max | {"cpu": "7"}, spec.labels, annotations)


def test_what_no_field_can_show_is_under_labels_and_annotations():
    spec = Spec("default", labels={records.IS_PARENT: "True"}, annotations={records.SHARED_WEIGHT: "{"})
    shown = spec_to_fields("q", spec)
    assert (shown["is_parent"], shown["shared_weight"]) == (False, {})
    assert (shown["labels"], shown["annotations"]) == (spec.labels, spec.annotations)
    assert apply_patch("q", spec, {"labels": None, "annotations": {records.SHARED_WEIGHT: None}}) == Spec("default")
