"""Where koord-manager v1.5, v1.6 and v1.7 differ from v1.8. tests/conformance has their recorded answers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from koordui.core.capabilities import KNOWN_RELEASES, release_of
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.pods import POD
from koordui.core.quantity import UNIT
from koordui.core.resources import BATCH_CPU, GPU, MID_CPU, parse_resources
from noderesources.engine.calculation import calculate_node
from noderesources.engine.checks import check_change, check_document, ineffective_settings
from noderesources.engine.derivation import explain_node
from noderesources.engine.fields import CONFIG_KEYS, FIELDS, fields_of
from noderesources.engine.gpus import gpu_inventory
from noderesources.engine.inputs import build_inputs
from noderesources.engine.names import AMPLIFICATION_RATIO, GPU_CORE, GPU_SHARED, RAW_ALLOCATABLE, RDMA
from noderesources.engine.patches import find_drift, node_patch
from noderesources.engine.policies import read_policies, read_policy
from noderesources.engine.preview import preview_release
from noderesources.engine.records import GPU_MODEL, GPU_VENDOR, Device, DeviceInfo, ReportedUsage
from noderesources.engine.zones import build_zone_inputs, zone_batch
from tests.noderesources.engine import test_properties as generated
from tests.noderesources.engine.builders import (
    NK,
    NOW,
    amounts,
    amplifying,
    device,
    due_patch,
    metric,
    node,
    patched,
    policies,
    rule,
    topology,
)

NPU = "huawei.com/npu-core"


def explained(version, inputs, webhook=False, **settings):
    config = KoordinatorConfig(manager_version=version, node_mutating_webhook=webhook)
    return explain_node(inputs, policies(release=config.manager, **settings), config, NOW)


def in_each_release(resource, inputs, **settings):
    """Whole units of the resource under v1.5, v1.6, v1.7 and v1.8. None where the Node would not have it."""
    found = [explained(version, inputs, **settings).result.resources.get(resource) for version in KNOWN_RELEASES]
    return [amount and amount // UNIT for amount in found]


def idle(stored=None, **reported):
    return build_inputs(stored or node(), [], metric(**reported))


def container(cpu, **fields):
    return {"resources": {"requests": {"cpu": cpu}}, **fields}


def read_pod(**spec):
    return POD.read({"metadata": {"name": "p"}, "spec": spec, "status": {"phase": "Running"}})


@pytest.mark.parametrize(
    ("reclaimable", "settings", "expected"),
    [
        (12, {}, [12_000] * 4),
        (80, {}, [80_000, 70_000, 70_000, 70_000]),
        (12, {"midCPUThresholdPercent": 10}, [9_800, 10_000, 10_000, 10_000]),
        (12, {"midCPUThresholdPercent": 10, "midUnallocatedPercent": 50}, [9_800, 58_500, 58_500, 10_000]),
        (12, {"midReclaimMode": "static", "midStaticCPUReservedPercent": 5}, [12_000, 12_000, 12_000, 5_000]),
        (200, {"midCPUThresholdPercent": 150}, [147_000, None, None, None]),
        (12, {"midCPUThresholdPercent": -5}, [0, None, None, None]),
    ],
)
def test_each_release_has_its_own_formula_for_mid(reclaimable, settings, expected):
    assert in_each_release(MID_CPU, idle(reclaimable=amounts(reclaimable, 0)), **settings) == expected


@pytest.mark.parametrize(
    ("version", "steps", "binding"),
    [
        ("v1.5", ["Reclaimable from prod pods", "Held back (the cap is 10% of allocatable)"], "10% of allocatable."),
        ("v1.7", ["Reclaimed from prod pods", "Held back (at most 10% of capacity is reclaimed)"], "is offered."),
        ("v1.8", ["Reclaimed from prod pods", "Held back (the cap is 10% of capacity)"], "cap of 10% of capacity."),
    ],
)
def test_the_derivation_of_mid_describes_the_releases_formula(version, steps, binding):
    waterfall = explained(version, idle(), midCPUThresholdPercent=10, midUnallocatedPercent=50).waterfalls[0]
    labels = [step.label for step in waterfall.steps]
    assert (labels[-3:-1], "Unallocated" in labels) == (steps, version != "v1.5")
    assert waterfall.binding.endswith(binding)


def test_without_a_forecast_only_v1_5_removes_mid():
    inputs = idle(node(offers={MID_CPU: "5k"}), reclaimable=(0, 0), lacks_reclaimable=True)
    assert in_each_release(MID_CPU, inputs) == [None, 0, 0, 0]
    derivation = explained("v1.5", inputs)
    assert node_patch(inputs, derivation.result)["status"]["allocatable"][MID_CPU] is None
    assert derivation.waterfalls[0].resource == BATCH_CPU
    assert "offers no mid resources" in derivation.notes[0]
    stale = explained("v1.5", idle(age=1000, lacks_reclaimable=True))
    assert stale.stale_metrics_cost[0].resource == BATCH_CPU


@pytest.mark.parametrize(
    ("spec", "older", "newest"),
    [
        ({"initContainers": [container(6, restartPolicy="Always")]}, 6, 10),
        ({"initContainers": [container(1, restartPolicy="Always"), container(5)], "overhead": {"cpu": 1}}, 6, 7),
        ({"resources": {"requests": {"cpu": 20}}}, 4, 20),
        ({"initContainers": [container(6)]}, 6, 6),
    ],
)
def test_sidecars_and_pod_level_resources_count_only_from_v1_8(spec, older, newest):
    pod, zones = read_pod(containers=[container(4)], **spec), topology([{"cpu": 100, "memory": "128Gi"}])
    inputs = build_inputs(node(), [pod], metric(), None, zones)
    expected = [(57 - older) * 1000] * 3 + [(57 - newest) * 1000]
    assert in_each_release(BATCH_CPU, inputs) == expected
    assert in_each_release(MID_CPU, inputs, midUnallocatedPercent=10)[2] == 12_000 + (97 - older) * 100
    assert (pod.request.without_sidecars is None) == (inputs.without_sidecars is None) == (older == newest)
    assert pod.request.without_pod_level == ({"cpu": 4 * UNIT} if "resources" in spec else None)
    assert bool(explained("v1.7", inputs).notes) == (older != newest)
    for version, batch in zip(KNOWN_RELEASES, expected, strict=True):
        release, result = release_of(version), explained(version, inputs).result
        shares = build_zone_inputs(inputs, [pod], metric(), zones, release)
        assert zone_batch(inputs, result, policies(release=release), shares)["node-0"][BATCH_CPU] == batch * UNIT


def test_the_batch_cap_applies_from_v1_7_and_hosts_without_a_priority_count_in_v1_5():
    assert in_each_release(BATCH_CPU, idle(), batchCPUThresholdPercent=10) == [57_000, 57_000, 10_000, 10_000]
    used = {"": 1, "other": 2, "koord-mid": 4, "koord-batch": 8, "koord-free": 16}
    hosts = tuple(ReportedUsage(priority, amounts(cpu, 0)) for priority, cpu in used.items())
    assert in_each_release(BATCH_CPU, idle(host_applications=hosts)) == [50_000, 53_000, 53_000, 53_000]


def test_other_vendors_are_told_apart_from_v1_7():
    card = DeviceInfo("gpu", 0, "a", True, parse_resources({GPU_CORE: 100, NPU: 8}))
    cards = Device("n", {GPU_VENDOR: "huawei", GPU_MODEL: "910"}, (card,))
    inputs = build_inputs(node(), [], metric(), cards)
    assert in_each_release(GPU, inputs) == [100, 100, None, None]
    assert in_each_release(NPU, inputs) == [None, None, 8, 8]
    assert in_each_release(GPU_SHARED, inputs) == [None, 100, None, None]
    assert in_each_release(NPU, idle(node(offers={NPU: 3}))) == [3, 3, None, None]
    for version in KNOWN_RELEASES:
        written = patched(inputs.node, node_patch(inputs, explained(version, inputs).result))
        assert (GPU_VENDOR in written.labels, written.labels[GPU_MODEL]) == (version >= "v1.7", "910")
        assert gpu_inventory(structs.replace(inputs, node=written), cards, release_of(version)).disagreements == []


def test_v1_5_neither_resets_unhealthy_gpus_nor_touches_rdma():
    stored = node(offers={GPU: 100, GPU_CORE: 100, RDMA: 300})
    inputs = build_inputs(stored, [], metric(), device(False, labels={GPU_MODEL: "A100"}))
    assert [in_each_release(name, inputs)[:2] for name in (GPU, GPU_CORE, RDMA)] == [
        [0, None],
        [100, None],
        [300, None],
    ]
    assert [explained(version, inputs).result.labels for version in ("v1.5", "v1.6")] == [{GPU_MODEL: "A100"}, {}]
    assert in_each_release(GPU, idle(stored)) == [None] * 4
    with_rdma = build_inputs(node(), [], metric(), Device("n", cards=(DeviceInfo("rdma", health=True),)))
    assert in_each_release(RDMA, with_rdma) == [None, 100, 100, 100]


def test_v1_5_amplifies_by_normalization_alone_and_has_no_default_ratio():
    inputs = build_inputs(node(), [], metric(), None, topology(cpuModel="x"))
    by_model = {"enable": True, "ratioModel": {"x": {"baseRatio": 1.5}}}
    settings = {"amplification": amplifying(cpu=2, memory=2), "normalization": by_model}
    assert explained("v1.5", inputs, **settings).result.amplification == {"cpu": 1.5}
    assert "ignores the ConfigMap key resource-amplification-config" in explained("v1.5", inputs, **settings).notes[0]
    assert explained("v1.6", inputs, **settings).result.amplification == {"cpu": 3, "memory": 2}
    by_default = explained("v1.5", inputs, normalization={"enable": True, "defaultRatio": 2}).result
    assert by_default.failures == {"normalization": "The policy has no baseRatio for 'x'."}


@pytest.mark.parametrize(("allocatable", "expected"), [(98, [98, 147]), (120, [147, 147])])
def test_the_v1_5_webhook_does_not_amplify_from_a_saved_raw_allocatable(allocatable, expected):
    saved = {AMPLIFICATION_RATIO: '{"cpu":1.50}', RAW_ALLOCATABLE: '{"cpu":"98","memory":"124Gi"}'}
    stored = node(annotations=saved)
    stored = structs.replace(stored, allocatable=stored.allocatable | {"cpu": allocatable * UNIT})
    inputs = build_inputs(stored, [], metric(), None, topology(cpuModel="x"))
    by_model = {"enable": True, "ratioModel": {"x": {"baseRatio": 1.5}}}
    found = [explained(version, inputs, webhook=True, normalization=by_model) for version in ("v1.5", "v1.6")]
    assert [derivation.result.allocatable["cpu"] // UNIT for derivation in found] == expected
    assert any("does not amplify" in note for note in found[0].notes) == (allocatable == 98)


def test_a_node_says_which_of_its_settings_the_release_ignores():
    labels = {NK + "mid-static-cpu-reserved-ratio": "0.1"}
    stored = node(labels=labels, annotations={NK + "colocation-strategy": '{"MidReclaimMode": 7, "enable": true}'})
    rules = [rule({}, batchMemoryThresholdPercent=-1, cpuReclaimThresholdPercent=50)]
    derivation = explained("v1.6", idle(stored), batchCPUThresholdPercent="x", nodeConfigs=rules)
    assert derivation.result.resources[BATCH_CPU] == 47_000 * UNIT
    assert [note.split(" ignores ")[1] for note in derivation.notes] == [
        "batchCPUThresholdPercent, which was introduced in v1.7.",
        "batchMemoryThresholdPercent, which was introduced in v1.7. It is set in rule 1.",
        "midReclaimMode, which was introduced in v1.8. It is set in the Node's annotation.",
        f"the label {NK}mid-static-cpu-reserved-ratio, which was introduced in v1.8.",
    ]
    assert "midReclaimMode" not in [setting.name for setting in derivation.settings]


def test_a_reclaim_threshold_of_zero_voids_the_document_or_its_rule_before_v1_7():
    in_rule = [rule({}, cpuReclaimThresholdPercent=0)]
    assert in_each_release(BATCH_CPU, idle(), cpuReclaimThresholdPercent=0) == [None, None, 0, 0]
    assert in_each_release(BATCH_CPU, idle(), nodeConfigs=in_rule) == [57_000, 57_000, 0, 0]
    for document in ({"memoryReclaimThresholdPercent": 0}, {"nodeConfigs": in_rule}):
        [error] = check_document("colocation", json.dumps(document), {}, release_of("v1.6")).errors
        assert error.message.endswith("must be above 0, not 0. Koordinator accepts that only from v1.7 on.")
        assert check_document("colocation", json.dumps(document), {}, release_of("v1.7")).errors == []


@pytest.mark.parametrize(
    ("kind", "document", "version", "since"),
    [
        ("colocation", {"midUnallocatedPercent": 5}, "v1.5", "v1.6"),
        ("colocation", {"nodeConfigs": [rule({}, batchcpuThresholdPercent=5)]}, "v1.6", "v1.7"),
        ("colocation", {"midStaticMemoryReservedPercent": 5}, "v1.7", "v1.8"),
        ("cpu-normalization", {"defaultRatio": 2}, "v1.5", "v1.6"),
        ("amplification", amplifying(cpu=2), "v1.5", "v1.6"),
    ],
)
def test_a_later_releases_setting_cannot_be_added_but_can_be_kept_or_removed(kind, document, version, since):
    key, text, release = CONFIG_KEYS[kind], json.dumps(document), release_of(version)
    [error] = check_change({}, {key: text}, [node()], release).errors
    assert (error.code, error.message.endswith(f"introduced in {since}.")) == ("unsupported_setting", True)
    assert ineffective_settings(kind, {key: text}, release) == (error,)
    edited = check_change({key: text}, {key: json.dumps(document | {"enable": False})}, [node()], release)
    assert (edited.errors, error in edited.warnings) == ([], True)
    assert check_change({key: text}, {}, [node()], release).errors == []
    assert check_change({}, {key: text}, [node()], release_of(since)).errors == []


def test_v1_5_accepts_any_mid_cap_with_a_warning_about_later_releases():
    found = check_document("colocation", '{"midCPUThresholdPercent": -1}', {}, release_of("v1.5"))
    assert (found.errors, ["from v1.6 on" in warning.message for warning in found.warnings]) == ([], [True])


def test_another_release_is_previewed_from_the_same_inputs():
    old, new = KoordinatorConfig(version="v1.6"), KoordinatorConfig(version="v1.7")
    under = [policies(release=config.manager, batchCPUThresholdPercent=10) for config in (old, new)]
    preview = preview_release([idle()], *under, old, new, NOW)
    assert (preview.before[BATCH_CPU], preview.after[BATCH_CPU]) == (57_000 * UNIT, 10_000 * UNIT)


versions = st.sampled_from(KNOWN_RELEASES[:-1])
settings = st.fixed_dictionaries(
    {"enable": st.just(True)},
    optional={name: generated.percents for name in FIELDS["colocation"] if name.endswith("Percent")}
    | {"midReclaimMode": st.just("static")},
)


@generated.seeded
@given(generated.inputs, settings, versions)
def test_waterfalls_add_up_and_one_patch_is_enough(inputs, settings, version):
    config = KoordinatorConfig(version=version)
    under = policies(release=config.manager, **settings)
    derivation = explain_node(inputs, under, config, NOW)
    for waterfall in derivation.waterfalls:
        level = waterfall.steps[0].amount
        for step in waterfall.steps[1:]:
            level += step.amount if step.kind == "change" else 0
            assert step.kind == "change" or step.amount == level
        assert level == derivation.result.resources[waterfall.resource] >= 0
    inputs = structs.replace(inputs, node=patched(inputs.node, due_patch(inputs, derivation.result, under, NOW) or {}))
    result = calculate_node(inputs, under, config, NOW)
    assert (due_patch(inputs, result, under, NOW), find_drift(inputs, result, under)) == (None, [])


@generated.seeded
@given(generated.inputs, settings, versions, generated.scalars)
def test_a_field_that_the_release_does_not_read_changes_nothing(inputs, settings, version, junk):
    read = {name: value for name, value in settings.items() if name in fields_of("colocation", release_of(version))}
    unread = dict.fromkeys(settings.keys() - read.keys(), json.loads(json.dumps(junk), parse_constant=str))
    results = [explained(version, inputs, **document).result for document in (read, settings, read | unread)]
    assert results[0] == results[1] == results[2]


@generated.seeded
@given(st.sampled_from(list(CONFIG_KEYS)), generated.texts, generated.texts, versions)
def test_any_text_can_be_checked_and_an_accepted_one_is_usable(kind, text, stored, version):
    config, data = KoordinatorConfig(version=version), {CONFIG_KEYS[kind]: stored}
    validation = check_document(kind, text, data, config.manager, [node()])
    assert validation.errors or read_policy(kind, text, config.manager).usable
    assert all(problem.message for problem in ineffective_settings(kind, data, config.manager))
    assert explain_node(idle(), read_policies(data, config.manager), config, NOW).result.state
