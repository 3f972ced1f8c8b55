"""The real Helm 3 and Helm 4 upgrade a chart that contains the policies, while koordui edits them."""

import json
import os
import subprocess
import time
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from koordui.changes.models import Change, Pin
from koordui.changes.pins import MOST_RESTORES_AFTER_HELM
from koordui.changes.tasks import automate
from koordui.cluster.watches import SLO
from koordui.sandbox import programs
from koordui.sandbox.client import Client
from koordui.sandbox.resources import KOORDINATOR_NAMESPACE
from noderesources.changes.helm import upgrade_warnings
from noderesources.tasks import mend_cluster_for_helm
from tests.browsing import assert_accessible
from tests.people import API, PAGES
from tests.stack import eventually

CHART = Path(__file__).with_name("chart")
NAME = "slo-controller-config"
CHARTS_POLICY = {"enable": True}
SAVED = {"enable": True, "midUnallocatedPercent": 30}
AMPLIFIED = {"enable": True, "resourceAmplificationRatio": {"cpu": 1.5}}


class Release:
    """One Helm release, and the ways to look at what it and koordui have done."""

    def __init__(self, stack, api, cluster, home):
        self.stack, self.api, self.cluster, self.home = stack, api, cluster, home
        self.name, self.program = f"release-{uuid.uuid4().hex[:8]}", "helm4"

    def run(self, verb, *options):
        chart = [CHART] if verb in ("install", "upgrade") else []
        command = [programs.find(self.program), verb, self.name, *chart, *options]
        # Nothing of the developer's own Helm or Kubernetes configuration applies.
        environment = {"PATH": os.environ["PATH"], "HOME": self.home, "KUBECONFIG": self.stack.plane.kubeconfig}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    def helm(self, verb, *options):
        result = self.run(verb, *options)
        assert result.returncode == 0, result.stderr
        self.settle()

    def settle(self):
        """Lets koordui restore whatever it means to."""
        self.stack.settle()
        eventually(lambda: automate(self.cluster.pk) or not Change.objects.in_progress().exists())

    def save(self, document, kind="colocation", query=""):
        response = self.api.put(f"{API}/node-policies/{kind}/?confirm=true{query}", document)
        assert response.status_code == 200, response.content
        return response.json()

    def edit(self, manager, document):
        patch = {"data": {"colocation-config": json.dumps(document)}}
        Client(self.stack.plane.kubeconfig, manager).patch("ConfigMap", NAME, patch, KOORDINATOR_NAMESPACE)
        self.settle()

    def policy(self, key="colocation-config"):
        text = self.stack.plane.client.get("ConfigMap", NAME, KOORDINATOR_NAMESPACE)["data"].get(key)
        return text and json.loads(text)

    def becomes(self, document, key="colocation-config"):
        eventually(lambda: self.policy(key) == document)
        self.settle()

    def warnings(self, kind="colocation"):
        preview = self.save({"enable": False} | ({} if kind == "colocation" else AMPLIFIED), kind, "&dry_run=true")
        return {warning["code"]: warning["message"] for warning in preview["warnings"]}


@pytest.fixture
def release(stack, api, cluster, tmp_path):
    return Release(stack, api, cluster, tmp_path)


def history():
    entries = AuditEntry.objects.filter(action="policy.update", object="colocation").order_by("pk")
    return list(entries.values_list("actor", "source"))


@pytest.mark.parametrize(
    ("installer", "upgrader", "options"),
    [("helm3", "helm3", []), ("helm4", "helm4", []), ("helm3", "helm4", ["--server-side=true"])],
)
def test_an_upgrade_and_a_rollback_succeed_and_the_policies_come_back(release, installer, upgrader, options):
    release.program = installer
    release.helm("install")
    release.save(SAVED)
    release.save(AMPLIFIED, "amplification")

    release.program = upgrader
    release.helm("upgrade", *options)
    release.becomes(SAVED)
    release.helm("rollback", *options)
    release.becomes(SAVED)

    assert release.policy("resource-amplification-config") == AMPLIFIED
    assert history() == [("admin", "api"), *[("helm", "outside"), ("(koordui)", "pin")] * 2]


@pytest.mark.parametrize("program", ["helm3", "helm4"])
def test_a_field_that_is_changed_in_the_chart_wins_and_the_others_come_back(release, program):
    release.program = program
    release.helm("install")
    release.save(SAVED | {"cpuReclaimThresholdPercent": 50})

    release.helm("upgrade", "--set=colocation.cpuReclaimThresholdPercent=70")
    release.becomes(SAVED | {"cpuReclaimThresholdPercent": 70})
    release.helm("rollback")
    release.becomes(SAVED)

    release.helm("uninstall")
    assert not Pin.objects.exists()
    assert not release.stack.plane.client.list("ConfigMap", KOORDINATOR_NAMESPACE)


def test_a_kubectl_edit_stays_and_the_preview_names_the_flag_that_helm_then_needs(release):
    release.helm("install")
    assert release.warnings().keys() & {"helm_resets", "helm_conflict"} == {"helm_resets"}
    release.save(SAVED)

    edited = SAVED | {"midUnallocatedPercent": 5}
    release.edit("kubectl-edit", edited)
    assert (release.policy(), Pin.objects.count()) == (edited, 0)
    assert history()[-1] == ("kubectl-edit", "outside")

    assert "--force-conflicts" in release.warnings("amplification")["helm_conflict"]
    assert "helm_conflict" not in release.warnings("colocation")
    assert 'conflict with "kubectl-edit"' in release.run("upgrade").stderr
    release.helm("upgrade", "--force-conflicts")
    assert release.policy() == CHARTS_POLICY


def test_a_key_that_an_earlier_release_owns_is_mended_unless_the_cluster_is_frozen(release, cluster):
    release.helm("install")
    cluster.update(frozen=True)
    release.edit("koordui", SAVED)
    mend_cluster_for_helm(cluster.pk)
    assert 'conflict with "koordui"' in release.run("upgrade").stderr

    cluster.update(frozen=False)
    eventually(lambda: "helm_conflict" not in release.warnings("amplification"))
    release.helm("upgrade")
    release.becomes(SAVED)


def test_a_config_map_that_koordui_created_is_restored_after_helm_takes_it_over(release):
    release.save(SAVED)
    assert not Pin.objects.exists()

    release.helm("install", "--take-ownership")
    release.becomes(SAVED)


def test_a_policy_that_a_forced_upgrade_deletes_comes_back(release):
    release.program = "helm3"
    release.helm("install")
    release.save(SAVED)
    release.save(AMPLIFIED, "amplification")

    release.helm("upgrade", "--force")
    release.becomes(SAVED)
    release.becomes(AMPLIFIED, "resource-amplification-config")


def test_a_loan_outlasts_an_upgrade_and_still_ends(release, api):
    release.helm("install")
    release.save(SAVED)
    end = (timezone.now() + timedelta(days=1)).strftime("%FT%TZ")
    release.save(SAVED | {"midUnallocatedPercent": 50}, query=f"&expires_at={end}")
    release.helm("upgrade")
    release.becomes(SAVED | {"midUnallocatedPercent": 50})

    Change.objects.filter(loan="running").update(expires_at=timezone.now())
    release.becomes(SAVED)
    assert json.loads(Pin.objects.get().document["text"]) == SAVED


def test_it_stops_when_helm_insists_and_the_next_save_restarts_it(release):
    release.helm("install")
    release.save(SAVED)
    Pin.objects.update(restores=[timezone.now()] * (MOST_RESTORES_AFTER_HELM - 1))
    release.edit("helm", CHARTS_POLICY)
    release.becomes(SAVED)

    release.edit("helm", CHARTS_POLICY)
    eventually(lambda: Pin.objects.get().stopped)
    assert release.policy() == CHARTS_POLICY
    release.save(SAVED)
    assert (Pin.objects.get().stopped, Pin.objects.get().restores) == ("", [])


def test_a_pin_that_a_person_makes_acts_against_every_tool(release, api):
    release.helm("install")
    release.save(SAVED)
    assert api.get(f"{API}/pins/").json()["results"][0]["helm_only"]
    assert not api.post(f"{API}/pins/", {"kind": "policy", "name": "colocation"}).json()["helm_only"]

    release.edit("kubectl-edit", CHARTS_POLICY)
    release.becomes(SAVED)


def test_a_release_that_flux_manages_is_left_to_flux(release, kube):
    release.helm("install")
    labels = {"helm.toolkit.fluxcd.io/name": "koordinator"}
    kube.patch("ConfigMap", NAME, {"metadata": {"labels": labels}}, KOORDINATOR_NAMESPACE)
    release.settle()
    assert "helm_resets" not in release.warnings()

    release.save(SAVED)
    release.edit("helm-controller", CHARTS_POLICY)
    assert (release.policy(), Pin.objects.count()) == (CHARTS_POLICY, 0)


def test_a_save_that_a_restored_database_lacks_moves_the_pin(release):
    release.helm("install")
    release.save(SAVED)
    later = SAVED | {"midUnallocatedPercent": 5}
    # Kubernetes records times in whole seconds, and this write must have a later one than the installation.
    time.sleep(1)
    release.edit("koordui", later)

    assert history()[-1] == ("koordui", "outside")
    assert json.loads(Pin.objects.get().document["text"]) == later


def test_a_cluster_on_hold_waits_for_an_admin_to_confirm(release, api, cluster):
    release.helm("install")
    release.save(SAVED)
    cluster.update(held=True)
    release.helm("upgrade")
    assert release.policy() == CHARTS_POLICY

    assert [harm["code"] for harm in api.patch(f"{API}/", {"held": False}).json()["harms"]] == ["pin_restore"]
    api.patch(f"{API}/?confirm=true", {"held": False})
    release.becomes(SAVED)


def test_a_save_before_the_restore_is_kept_and_the_other_fields_come_back(release, api, cluster):
    release.helm("install")
    release.save(SAVED)
    cluster.update(held=True)
    release.helm("upgrade")
    release.save(CHARTS_POLICY | {"cpuReclaimThresholdPercent": 55})

    api.patch(f"{API}/?confirm=true", {"held": False})
    release.becomes(SAVED | {"cpuReclaimThresholdPercent": 55})


def test_a_setting_that_the_release_ignores_does_not_stop_a_restore_after_the_chart_changed(release, api):
    release.helm("install")
    release.save(SAVED | {"batchCPUThresholdPercent": 40})
    assert api.patch(f"{API}/", {"overrides": {"version": "v1.6"}}).status_code == 200

    release.helm("upgrade", "--set=colocation.cpuReclaimThresholdPercent=70")
    release.becomes(SAVED | {"batchCPUThresholdPercent": 40, "cpuReclaimThresholdPercent": 70})


def test_the_overview_reports_a_reset_that_a_freeze_keeps_in_effect(release, api, cluster):
    def details():
        findings = api.get(f"{API}/findings/").json()["results"]
        return [finding["detail"] for finding in findings if finding["code"] == "paused_pins"]

    release.helm("install")
    release.save(SAVED)
    cluster.update(frozen=True)
    assert details() == []
    [warning] = upgrade_warnings(cluster, SLO.first(cluster))
    assert "once the cluster is no longer frozen" in warning.message

    release.helm("upgrade")
    assert details() == [
        "Helm or another tool changed colocation. That edit stays in effect while the cluster is frozen."
    ]
    cluster.update(frozen=False)
    release.becomes(SAVED)
    assert details() == []


def test_the_editor_says_what_helm_will_do_and_an_admin_can_turn_restoring_off(release, visit, admin):
    release.helm("install")
    page = visit(admin)
    page.goto(f"{PAGES}/policies/colocation/")
    expect(page.get_by_text("koordui restores what you save here")).to_be_visible()

    release.save(SAVED)
    page.reload()
    expect(page.get_by_role("button", name="Pin against all tools")).to_be_visible()
    page.get_by_label("Unallocated share").fill("40")
    expect(page.get_by_text("No node changes")).to_be_visible()
    expect(page.get_by_text("koordui restores what you save here")).to_have_count(1)
    assert_accessible(page)

    page.goto(f"{PAGES}/settings/")
    page.get_by_role("button", name="Stop restoring after Helm").click()
    expect(page.get_by_role("button", name="Restore after Helm")).to_be_visible()
    release.save(SAVED | {"midUnallocatedPercent": 5})
    assert not Pin.objects.exists()
    assert "Restoring after Helm is off" in release.warnings()["helm_resets"]
    release.helm("upgrade")
    assert release.policy() == CHARTS_POLICY
