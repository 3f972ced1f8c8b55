import pytest

from koordui.core.problems import Invalid
from koordui.core.setup import Setup


def test_options_go_by_their_koordinator_names():
    setup = Setup().with_options({"enableRuntimeQuota": "false", "MultiQuotaTree": True, "version": "v1.7.2"})
    assert (setup.enable_runtime_quota, setup.multi_quota_tree, setup.release) == (False, True, (1, 7))


def test_every_bad_option_is_reported():
    with pytest.raises(Invalid) as caught:
        Setup().with_options({"multiQuotaTree": True, "version": "latest", "monitorAllQuotas": "maybe"})
    assert [problem.field for problem in caught.value.problems] == ["multiQuotaTree", "version", "monitorAllQuotas"]
