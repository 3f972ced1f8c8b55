import pytest

from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Invalid


def test_options_go_by_their_koordinator_names():
    config = KoordinatorConfig().with_options(
        {"enableRuntimeQuota": "false", "MultiQuotaTree": True, "version": "v1.7.2"}
    )
    assert (config.enable_runtime_quota, config.multi_quota_tree, config.manager.computed_as) == (False, True, "v1.7")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("delayEvictTime", "abc"),
        ("delayEvictTime", "120"),
        ("delayEvictTime", "-1s"),
        ("revokePodInterval", "9999999h"),
        ("quotaGroupNamespace", "No/Such"),
        ("defaultQuotaGroupMax", {"cpu": "-1"}),
    ],
)
def test_a_value_that_koordinator_refuses_is_refused_and_ignored_if_it_is_stored(name, value):
    with pytest.raises(Invalid, match=name):
        KoordinatorConfig().with_options({name: value})
    assert KoordinatorConfig.from_stored({name: value}, {name: value, "version": "main"}) == KoordinatorConfig(
        version="main"
    )


def test_an_invalid_override_leaves_what_was_detected_in_force():
    assert (
        KoordinatorConfig.from_stored({"delayEvictTime": "1h30m"}, {"delayEvictTime": "abc"}).delay_evict_time
        == "1h30m"
    )


def test_every_bad_option_is_reported():
    with pytest.raises(Invalid) as caught:
        KoordinatorConfig().with_options({"multiQuotaTree": True, "version": "latest", "monitorAllQuotas": "maybe"})
    assert [problem.field for problem in caught.value.problems] == ["multiQuotaTree", "version", "monitorAllQuotas"]


@pytest.mark.parametrize("name", ["version", "delayEvictTime", "quotaGroupNamespace", "monitorAllQuotas"])
def test_a_message_has_no_markdown(name):
    with pytest.raises(Invalid, match=rf"^{name}: Expected [^`]*$"):
        KoordinatorConfig().with_options({name: "?"})
