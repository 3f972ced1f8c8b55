import random

import pytest

from koordui.core.components import DEPLOYMENT
from koordui.core.installation import Components
from koordui.core.koordinator_config import KoordinatorConfig
from koordui.core.scheduler_restarts import MAX_TEXTS, SchedulerConfigHistory, SchedulerPod
from koordui.db.fields import to_json
from tests.installations import ack_manager, deployment, manager, scheduler

NAMESPACE_VARIABLE = {"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}


def components(*manifests):
    return Components.among(map(DEPLOYMENT.read, manifests))


def config(*manifests):
    return KoordinatorConfig().with_options(components(*manifests).options())


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (manager(namespace="elsewhere"), "koordinator-system/slo-controller-config"),
        (manager("--config-namespace=a", "--slo-config-name", "b"), "a/b"),
        (manager("-config-namespace", "a", "--enable-leader-election", "-slo-config-name=b"), "a/b"),
        (manager("--slo-config-name=a", "--slo-config-name=b", "--", "--slo-config-name=c"), "koordinator-system/b"),
        (manager("--slo-config-name=b", command=["tini", "--", "/koord-manager", "--config-namespace=a"]), "a/b"),
        (manager("--config-namespace=$(NS)", namespace="own", env=[NAMESPACE_VARIABLE]), "own/slo-controller-config"),
        (
            manager("--slo-config-name=$(B)", env=[{"name": "A", "value": "a"}, {"name": "B", "value": "$(A)-b"}]),
            "koordinator-system/a-b",
        ),
        (
            manager(
                'exec /koord-manager \\\n --config-namespace "${NS}" --slo-config-name=b',
                command=["/bin/sh", "-ec"],
                namespace="own",
                env=[NAMESPACE_VARIABLE],
            ),
            "own/b",
        ),
        (deployment("renamed", "--config-namespace=a", image="r/koord-manager@sha256:00"), "a/slo-controller-config"),
        (ack_manager(), "kube-system/ack-slo-config"),
        (deployment("koord-descheduler", "--config-namespace=a"), "setting/slo-controller-config"),
    ],
)
def test_the_policy_config_map_is_the_one_that_the_manager_reads(manifest, expected):
    assert str(components(manifest).locations("setting").policies) == expected


@pytest.mark.parametrize("value", ["$(HIDDEN)", "$$(NS)", "", "../secrets"])
def test_a_location_that_cannot_be_known_is_reported_and_the_setting_applies(value):
    hidden = {"name": "HIDDEN", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    found = components(manager(f"--config-namespace={value}", env=[hidden, NAMESPACE_VARIABLE]))
    locations = found.locations("setting")
    assert str(locations.policies) == "setting/slo-controller-config"
    assert [note.code for note in found.notes(locations)] == ["config_map_unknown"]


@pytest.mark.parametrize(
    ("mount", "volume", "expected"),
    [
        ({"mountPath": "/etc/koord/"}, {"configMap": {"name": "own"}}, ("own", "s.yaml")),
        (
            {"mountPath": "/etc"},
            {"configMap": {"name": "own", "items": [{"key": "k", "path": "koord/s.yaml"}]}},
            ("own", "k"),
        ),
        ({"mountPath": "/etc/koord/s.yaml", "subPath": "k"}, {"configMap": {"name": "own"}}, ("own", "k")),
        (
            {"mountPath": "/etc/koord"},
            {"projected": {"sources": [{}, {"configMap": {"name": "own"}}]}},
            ("own", "s.yaml"),
        ),
        ({"mountPath": "/etc/koord"}, {"secret": {"secretName": "own"}}, None),
        ({"mountPath": "/etc/koo"}, {"configMap": {"name": "own"}}, None),
    ],
)
def test_the_schedulers_config_map_is_found_through_its_volume(mount, volume, expected):
    arguments, named = ("--config", "/etc/koord/s.yaml"), {"name": "v"}
    record = DEPLOYMENT.read(
        deployment("koord-scheduler", *arguments, volumes=[volume | named], volumeMounts=[mount | named])
    )
    assert (record.config_map and (record.config_map.name, record.config_key)) == expected
    assert record.config_map_hidden == (expected is None)


def test_a_record_holds_no_environment_and_no_other_argument():
    arguments = "--token=s3cret", "--feature-gates=s3cret=true", "--config-namespace=$(SECRET)"
    for name in ("koord-manager", "koord-scheduler", "other"):
        record = DEPLOYMENT.read(deployment(name, *arguments, env=[{"name": "SECRET", "value": "A s3cret"}]))
        assert "s3cret" not in to_json(record)


def test_each_program_has_its_own_release():
    both = config(manager(image="r:5000/koord-manager:1.6.1@sha256:00"), scheduler(image="koord-scheduler:v1.7.0"))
    assert (both.manager.version, both.scheduler.version) == ("v1.6.1", "v1.7.0")
    assert "version" not in components(manager(image="r:5000/koord-manager")).options()
    assert "version" not in components(deployment("old", image="acs/ack-slo-manager:v0.8.0")).options()
    ack = components(ack_manager())
    (note,) = ack.notes(ack.locations("setting"))
    assert "Alibaba's own build" in note.message
    assert "v1.6.1" in note.message


def test_a_manager_with_replicas_counts_before_one_without():
    idle = manager("--slo-config-name=idle")
    idle["spec"]["replicas"] = 0
    assert components(idle, ack_manager()).manager.key == "kube-system/ack-koord-manager"


def test_all_alpha_sets_the_gates_of_its_own_program_that_have_no_setting():
    gates = "--feature-gates= DisableDefaultQuota = F ,", "--feature_gates", "AllAlpha=1,kube:PriorityTransformer=false"
    found = config(scheduler(*gates), manager())
    assert (found.multi_quota_tree, found.ignore_pod_overhead) == (True, True)
    assert (found.disable_default_quota, found.priority_transformer, found.enable_quota_admission) == (False,) * 3
    assert found.in_manager == (False, False, False)

    found = config(scheduler(), manager("--feature-gates=AllAlpha=true"))
    assert (found.multi_quota_tree, found.ignore_pod_overhead) == (False, False)
    assert (found.enable_quota_admission, found.evaluation_transform_pod, found.offers_gpu_shared) == (True,) * 3
    assert found.in_manager == (True, True, True)


def test_stages_and_releases_decide_what_the_catch_all_gates_do():
    def of(gates, version="v1.8.0"):
        return config(manager(f"--feature-gates={gates}", image=f"koord-manager:{version}")).in_effect

    assert of("", "v1.6.1").offers_gpu_shared
    assert not of("AllAlpha=false", "v1.6.1").offers_gpu_shared
    assert not of("AllAlpha=true", "v1.5.0").enable_quota_admission
    assert not of("AllBeta=true").enable_quota_admission
    assert not of("AllBeta=false,EnableQuotaAdmission=true").enable_quota_admission
    assert not of("ElasticQuotaEvaluationTransformPod=true").evaluation_transform_pod


def after(history, holder="", **starts):
    pods = [SchedulerPod(name, "", {"main": started, "sidecar": 1}) for name, started in starts.items()]
    history = history.for_pods(pods, "main", holder and f"{holder}_0a1b")
    return history.in_effect, history.restart


def test_the_leader_has_the_text_that_was_stored_when_it_started():
    history = SchedulerConfigHistory().with_text("first", 10, 11).with_text("second", 20, 21).with_text("third", 30, 31)
    assert after(history, a=15, b=25) == ("first", "pending")
    assert after(history, "b", a=15, b=25) == ("second", "pending")
    assert after(history, "b", a=15, b=30) == ("third", "standby")
    assert after(history, "b", a=35, b=30) == ("third", "")
    assert after(history, a=5) == ("first", "unseen")
    assert after(history) == ("third", "")
    assert after(history.with_text("first", 40, 41), a=15) == ("first", "")
    assert after(history.with_text("third", 40, 41), a=35) == ("third", "")
    assert after(history.with_text(None, None, 41), a=35) == ("third", "pending")


@pytest.mark.parametrize("seed", range(20))
def test_the_text_in_effect_is_right_through_any_edits_and_restarts(seed):
    chance, history = random.Random(seed), SchedulerConfigHistory()
    stored, written, running, started = "0", 1, "0", 1
    for now in range(2, 200):
        history = history.with_text(stored, written, now).for_pods(
            [SchedulerPod("a", "", {"main": started})], "main", ""
        )
        assert (history.in_effect, history.restart) == (running, "" if running == stored else "pending")
        assert len(history.texts) <= MAX_TEXTS
        if chance.random() < 0.05:
            running, started = stored, now
        else:
            stored, written = str(chance.randrange(6)), now
