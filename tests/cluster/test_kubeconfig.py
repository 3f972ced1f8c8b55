"""The names that contexts get, and the choice of a proxy."""

import json
import re

import pytest
from django.test import override_settings
from hypothesis import given, settings
from hypothesis import strategies as st

from koordui.cluster import kubeconfig, transport
from koordui.cluster.clientcmd import ClusterInfo
from koordui.cluster.kubeconfig import cluster_names
from koordui.cluster.models import Cluster
from koordui.core.problems import Invalid

NON_ASCII = [word + ending for word in ("生产", "测试", "прод", "é") for ending in ("", "-1", "@1")]


def stored(named):
    return [Cluster(name=name, context=context) for name, context in named.items()]


def test_names_are_slugs_where_those_differ():
    assert list(cluster_names(["team@prod", "生产-eu", ""], [])) == ["team-prod", "eu", "in-cluster"]
    with pytest.raises(Invalid, match="same name in URLs"):
        cluster_names(["team@prod", "team/prod"], [])


def test_a_context_that_is_renamed_to_the_same_slug_keeps_its_cluster():
    assert cluster_names(["team/prod"], stored({"team-prod": "team@prod"})) == {"team-prod": "team/prod"}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(NON_ASCII), min_size=2, unique=True), st.integers(0, 2))
def test_non_ascii_contexts_get_names_of_their_own_and_keep_them(contexts, earlier):
    before = cluster_names(contexts[:earlier], [])
    named = cluster_names(contexts, stored(before))
    assert list(named.values()) == contexts
    assert before.items() <= named.items()
    assert all(re.fullmatch(r"[a-z0-9-]+", name) and name != "in-cluster" for name in named)
    assert cluster_names(contexts[::-1], stored(named)) == named


def test_a_cluster_that_an_earlier_release_stored_keeps_its_name_and_row(cluster, tmp_path):
    cluster.update(name="in-cluster", context="生产")
    (tmp_path / "config").write_text(json.dumps({"contexts": [{"name": "测试"}, {"name": "生产"}]}))
    with override_settings(KUBECONFIG=str(tmp_path / "config"), CONTEXTS=["测试", "生产"]):
        new, old = kubeconfig.register_clusters()
    assert (old.pk, old.name, old.context) == (cluster.pk, "in-cluster", "生产")
    assert re.fullmatch("cluster-[0-9a-f]{8}", new.name)
    assert "in-cluster" not in cluster_names([""], [old])


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_direct"),
    [
        ("api.example.com", "", False),
        ("api.example.com", "*", True),
        ("api.example.com", "other, Example.com", True),
        ("api.example.com", "ample.com,,", False),
        ("api.example.com", "*.example.com", True),
        ("example.com", ".example.com", False),
        ("example.com", "example.com:443", True),
        ("example.com:6443", "example.com:443", False),
        ("10.1.2.3", "10.0.0.0/8", True),
        ("10.1.2.3", "10.2.0.0/16,2.3,fd00::/8", False),
        ("10.1.2.3:6443", "10.1.2.3:6443", True),
        ("[fd00::1]:6443", "fd00:0::1", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("localhost", "", True),
        ("[::1]", "", True),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(monkeypatch, server, no_proxy, is_direct):
    environment = {"https_proxy": "lower:1", "HTTPS_PROXY": "upper:1", "ALL_PROXY": "all:1", "no_proxy": no_proxy}
    monkeypatch.setattr(transport.os, "environ", environment)
    proxy = transport.proxy_for(ClusterInfo(server=f"https://{server}"))
    assert (proxy and proxy.geturl()) == (None if is_direct else "http://upper:1")
    assert transport.proxy_for(ClusterInfo(server=f"http://{server}")) is None
    assert transport.proxy_for(ClusterInfo(server=f"https://{server}", proxy_url="socks5://own")).hostname == "own"
