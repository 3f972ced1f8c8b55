import pytest

from koordui.core.capabilities import KNOWN_RELEASES, MAIN, Capability, release_of
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.problems import Invalid


@pytest.mark.parametrize("capability", Capability)
def test_a_capability_lasts_from_its_first_release_until_it_is_dropped(capability):
    versions = [*KNOWN_RELEASES, MAIN]
    end = versions.index(capability.until) if capability.until else None
    having = [version for version in versions if release_of(version).has(capability)]
    assert having == versions[versions.index(capability.since) : end] != []
    assert bool(capability.ending) == bool(capability.until)


@pytest.mark.parametrize(
    ("version", "computed_as", "words"),
    [
        ("v1.6.1", "v1.6", ""),
        ("main", "main", ""),
        ("v1.4.1", "v1.5", "older than"),
        ("v0.9", "v1.5", "older than"),
        ("v1.9.0", "main", "newer than"),
        ("v1.10", "main", "newer than"),
        ("v2.0", "main", "newer than"),
    ],
)
def test_an_unknown_release_counts_as_the_nearest_known_one_and_says_so(version, computed_as, words):
    release = release_of(version)
    assert (release.computed_as, release.capabilities) == (computed_as, release_of(computed_as).capabilities)
    assert bool(release.approximation) == bool(words)
    assert words in release.approximation


def test_the_manager_has_the_schedulers_release_unless_its_own_is_set():
    config = KoordinatorConfig().with_options({"version": "v1.6"})
    assert (config.manager.version, config.scheduler.version) == ("v1.6", "v1.6")
    config = config.with_options({"managerVersion": "v1.9"})
    assert (config.manager.version, config.scheduler.version) == ("v1.9", "v1.6")
    assert "v1.9 is newer" in config.approximation
    with pytest.raises(Invalid, match="managerVersion"):
        config.with_options({"managerVersion": "latest"})


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        ({}, ["v1.6"]),
        ({"EnableSyncGPUSharedResource": "true"}, ["v1.6", "v1.7", "v1.8"]),
        ({"EnableSyncGPUSharedResource": False}, []),
    ],
)
def test_the_gate_for_shared_gpus_has_each_releases_default(gate, expected):
    config = KoordinatorConfig().with_options({"version": "v1.6", **gate})
    options = {version: config.with_options({"version": version}).options() for version in KNOWN_RELEASES}
    assert [version for version in options if options[version]["EnableSyncGPUSharedResource"]] == expected
