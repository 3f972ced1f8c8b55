import json
import random

import pytest

from koordui.core.constraints import NodeRequirement
from koordui.core.pods import Pod
from koordui.core.scheduler_profiles import (
    DEFAULT_PROFILE,
    SCHEDULER,
    SCHEDULER_LABEL,
    UNREADABLE,
    VendorAndModel,
    read_profiles,
    scheduler_arguments,
    scheduler_name,
)


def profiles_of(*profiles, **fields):
    return read_profiles(json.dumps({"profiles": profiles, **fields}))


def plugin_set(enabled=(), disabled=()):
    return {"enabled": [{"name": name} for name in enabled], "disabled": [{"name": name} for name in disabled]}


def configured(plugins=None, **arguments):
    entries = [{"name": name, "args": args} for name, args in arguments.items()]
    return profiles_of({"schedulerName": SCHEDULER, "plugins": plugins, "pluginConfig": entries})[SCHEDULER]


def test_without_a_config_map_the_profile_is_the_charts():
    (profile,) = read_profiles(None).values()
    assert (profile.name, profile.unknown_plugins) == (SCHEDULER, ())
    assert list(profile.plugins["postFilter"]) == ["Reservation", "Coscheduling", "ElasticQuota"]
    assert list(profile.plugins["filter"])[-4:] == [
        "Reservation",
        "LoadAwareScheduling",
        "NodeNUMAResource",
        "DeviceShare",
    ]
    assert (profile.weight("Reservation"), profile.weight("TaintToleration"), profile.weight("NodePorts")) == (
        5000,
        3,
        0,
    )
    assert profile.coscheduling.enable_preemption
    assert not profile.load_aware.filter_expired_node_metrics
    assert profile.load_aware.usage_thresholds == {"cpu": 65, "memory": 95}
    assert profile.device_share.gpu_share_unsupported_models == (VendorAndModel("huawei", "Ascend-310P3-300I-DUO"),)


def test_kube_scheduler_runs_none_of_koordinators_plugins():
    assert DEFAULT_PROFILE.enabled("postFilter", "DefaultPreemption")
    assert DEFAULT_PROFILE.enabled("filter", "NodeResourcesFit")
    assert not DEFAULT_PROFILE.enabled("filter", "DeviceShare")
    assert not DEFAULT_PROFILE.enabled("preFilter", "ElasticQuota")


def test_an_excerpt_without_plugins_changes_only_what_it_names():
    plugin = {"name": "LoadAwareScheduling", "args": {"usageThresholds": {"cpu": 50}}}
    profile, chart = profiles_of({"pluginConfig": [plugin]})[SCHEDULER], read_profiles(None)[SCHEDULER]
    assert (profile.plugins, profile.coscheduling) == (chart.plugins, chart.coscheduling)
    assert (profile.load_aware.usage_thresholds, profile.load_aware.filter_expired_node_metrics) == ({"cpu": 50}, False)


def test_arguments_that_a_whole_configuration_leaves_out_have_the_schedulers_defaults():
    arguments = {"estimatedScalingFactors": {"cpu": 50}, "usageThresholds": {}, "aggregated": None}
    profile = configured(
        {}, LoadAwareScheduling=arguments, NodeResourcesFit={"scoringStrategy": {"type": "MostAllocated"}}
    )
    load_aware = profile.load_aware
    assert (load_aware.filter_expired_node_metrics, load_aware.node_metric_expiration_seconds) == (True, 180)
    assert load_aware.estimated_scaling_factors == {"cpu": 50, "memory": 70}
    assert load_aware.usage_thresholds == {"cpu": 65, "memory": 95}
    assert not profile.coscheduling.enable_preemption
    assert profile.fit.scoring_strategy.type == "MostAllocated"
    assert [resource.name for resource in profile.fit.scoring_strategy.resources] == ["cpu", "memory"]
    assert profile.unknown_plugins == ()


def test_each_profile_has_its_own_plugins():
    profiles = profiles_of(
        {"schedulerName": "a", "plugins": {"filter": plugin_set(["DeviceShare"])}}, {"schedulerName": "b"}
    )
    assert {name: profile.enabled("filter", "DeviceShare") for name, profile in profiles.items()} == {
        "a": True,
        "b": False,
    }
    assert list(profiles_of({"plugins": {}})) == ["default-scheduler"]


def test_multi_point_enables_a_plugin_wherever_it_works_unless_an_extension_point_disables_it():
    profile = configured(
        {
            "multiPoint": plugin_set(["ElasticQuota", "LoadAwareScheduling"], ["NodePorts"]),
            "filter": plugin_set(disabled=["LoadAwareScheduling"]),
        }
    )
    assert list(profile.plugins["postFilter"])[-2:] == ["DefaultPreemption", "ElasticQuota"]
    assert profile.weight("LoadAwareScheduling") == 1
    assert not any(profile.enabled("filter", name) for name in ("ElasticQuota", "LoadAwareScheduling", "NodePorts"))


def test_a_star_disables_all_but_what_the_same_set_enables():
    assert list(configured({"filter": plugin_set(["NodeName"], ["*"])}).plugins["filter"]) == ["NodeName"]
    assert list(configured({"multiPoint": plugin_set(["NodePorts"], ["*"])}).plugins["filter"]) == ["NodePorts"]


def test_a_default_plugin_that_an_extension_point_names_again_runs_first():
    plugins = configured({"postFilter": plugin_set(["ElasticQuota", "DefaultPreemption"])}).plugins["postFilter"]
    assert list(plugins) == ["DefaultPreemption", "DynamicResources", "ElasticQuota"]


def test_what_can_refuse_a_pod_and_is_not_modelled_is_named():
    plugins = {"filter": plugin_set(["Rack", "LoadAwareScheduling"]), "score": plugin_set(["Taste"])}
    plugin = {"name": "LoadAwareScheduling", "args": {"usageThresholds": {"cpu": 60, "example.com/disk": 80}}}
    profile = {"schedulerName": "a", "plugins": plugins, "pluginConfig": [plugin]}
    unknown = profiles_of(profile, extenders=[{"filterVerb": "filter"}])["a"].unknown_plugins
    assert unknown == ("scheduler extenders", "plug-in Rack", "load threshold for example.com/disk")
    assert profiles_of({}, extenders=[{"prioritizeVerb": "rank"}])[SCHEDULER].unknown_plugins == ()


def test_added_affinity_and_ignored_resources_are_read():
    term = {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["gpu"]}]}
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    profile = configured(NodeAffinity={"addedAffinity": affinity}, NodeResourcesFit={"ignoredResources": ["a.com/b"]})
    assert profile.added_affinity.node_selector_terms[0].match_expressions == (NodeRequirement("pool", "In", ("gpu",)),)
    assert profile.fit.ignored_resources == {"a.com/b"}


MULTIPLYING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize("text", ["", "{", "[]", "profiles: 3", "profiles: [{plugins: []}]", "a: &a [*a]", MULTIPLYING])
def test_a_malformed_configuration_gives_the_charts_profile_and_says_so(text):
    profile = read_profiles(text)[SCHEDULER]
    assert (profile.unknown_plugins, profile.plugins) == ((UNREADABLE,), read_profiles(None)[SCHEDULER].plugins)
    assert scheduler_arguments(text) == {}


def test_malformed_arguments_spoil_only_their_own_plugin():
    profile = configured({}, LoadAwareScheduling={"usageThresholds": "high"}, Reservation={"enablePreemption": True})
    assert (profile.unknown_plugins, profile.reservation.enable_preemption) == ((UNREADABLE,), True)


def test_no_document_makes_the_reader_raise():
    keys = [
        "profiles",
        "plugins",
        "pluginConfig",
        "filter",
        "multiPoint",
        "enabled",
        "disabled",
        "name",
        "args",
        "weight",
    ]
    chance = random.Random(1)

    def value(depth):
        if depth == 0 or chance.random() < 0.15:
            return chance.choice([None, 1, -1.5, True, "*", "DeviceShare", "LoadAwareScheduling"])
        if chance.random() < 0.4:
            return [value(depth - 1)]
        return {key: value(depth - 1) for key in chance.sample(keys, 3)}

    for _ in range(100):
        assert profiles_of(value(4))


def test_the_label_overrides_a_pods_scheduler_name():
    assert scheduler_name(Pod("ns", "a", scheduler="volcano")) == "volcano"
    assert scheduler_name(Pod("ns", "a", scheduler="volcano", labels={SCHEDULER_LABEL: "second"})) == "second"
    assert scheduler_name(Pod("ns", "a")) == SCHEDULER
