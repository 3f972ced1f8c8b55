"""The switch and its preview."""

import pytest
from playwright.sync_api import expect

from koordui.audit.models import AuditEntry
from quotas.enforcement import findings as budget_findings
from quotas.enforcement import policy
from quotas.engine.enforcement import BUDGET_GATE
from tests import people
from tests.browsing import assert_accessible
from tests.enforcement.scene import (
    KINDS,
    add_gpu_node,
    enforce,
    findings,
    gates_if_created,
    gpu_pod,
    metric,
    released,
    state,
    switch,
    team,
)
from tests.people import API, PAGES
from tests.stack import eventually

ON = {"enforce_budgets": True}


@pytest.fixture
def overspent(stack, kube, api):
    add_gpu_node(kube, "h", "H100")
    kube.create(team(budgets={"H100": 1, "A100": 4}))
    kube.create(gpu_pod("running", requests={"nvidia.com/gpu": 2}, node="h"))
    kube.create(gpu_pod("waiting"))
    stack.settle()
    eventually(lambda: api.patch(f"{API}/?dry_run=true", ON).status_code == 200)


def codes(problems):
    return [problem["code"] for problem in problems]


def test_an_admin_previews_confirms_and_is_recorded(kube, api, cluster, overspent):
    preview = api.patch(f"{API}/?dry_run=true", ON).json()
    assert codes(preview["harms"]) == ["pods_depend_on_koordui"]
    assert codes(preview["warnings"]) == ["over_budget", "already_pending"]
    assert preview["enforcement"] == {
        "budgets": 2,
        "first": [
            {"quota": "team", "resource": "gpu-model/H100", "budget": "100", "used": "200"},
            {"quota": "team", "resource": "gpu-model/A100", "budget": "400", "used": "0"},
        ],
    }
    assert api.patch(f"{API}/", ON).status_code == 409
    assert people.rest(people.user("editor", "editor")).patch(f"{API}/?confirm=true", ON).status_code == 403
    for obstacle in "frozen", "held":
        cluster.update(**{obstacle: True})
        assert codes(api.patch(f"{API}/?confirm=true", ON).json()["errors"]) == [obstacle]
        cluster.update(**{obstacle: False})
    assert (state(api), kube.list(KINDS[0]), metric(api, "budgets_enforced")) == ("off", [], 0)

    assert api.patch(f"{API}/?confirm=true&reason=finance", ON).json()["enforce_budgets"] is True
    eventually(lambda: state(api) == "on" and gates_if_created(kube, gpu_pod("new")))
    entry = AuditEntry.objects.get(action="cluster.update")
    assert (entry.actor, entry.after, entry.reason) == ("admin", ON, "finance")


def test_a_long_wait_for_budget_is_a_finding_and_a_metric(stack, kube, api, overspent, monkeypatch):
    enforce(stack, api)
    kube.create(gpu_pod("new"))
    stack.settle()
    assert "pods_stay_gated" not in findings(api)
    monkeypatch.setattr(budget_findings, "LONG_WAIT_SECONDS", 0)
    assert findings(api)["pods_stay_gated"]["detail"].startswith("default/new.")
    assert metric(api, "gated_pod_wait_seconds") > 0


def test_a_gate_without_a_policy_stays_until_an_admin_has_it_lifted(stack, kube, api):
    kube.create(gpu_pod("copy", spec={"schedulingGates": [{"name": BUDGET_GATE}]}))
    stack.settle()
    assert "does not enforce budgets" in findings(api)["pods_not_released"]["detail"]
    switch(api, False)
    eventually(lambda: released(kube))


def test_the_settings_page_switches_on_and_off(kube, admin, overspent, visit):
    page = visit(admin)
    page.goto(f"{PAGES}/settings/")
    page.get_by_role("link", name="Enforce budgets…").click()
    expect(page.get_by_role("row", name="Over budget")).to_contain_text("H100")
    assert_accessible(page)
    page.get_by_label("I have read this").check()
    page.get_by_role("button", name="Enforce budgets").click()
    expect(page.locator("#budgets .badge")).to_have_text("On")

    eventually(lambda: gates_if_created(kube, gpu_pod("new")))
    kube.create(gpu_pod("new"))
    expect(page.locator("#budgets")).to_contain_text("1 pod has the gate now.")
    page.get_by_role("link", name="Stop enforcing budgets…").click()
    page.get_by_label("I have read this").check()
    page.get_by_role("button", name="Stop enforcing budgets").click()
    expect(page.locator("#budgets .badge")).to_have_text("Off")
    assert "new" in released(kube)


@pytest.mark.parametrize(("served", "chosen"), [(("v1", "v1beta1"), "v1"), (("v1beta1",), "v1beta1"), ((), "")])
def test_the_newest_served_version_is_used(served, chosen):
    def read(path):
        name = policy.POLICY.plural if path.rpartition("/")[2] in served else "validatingadmissionpolicies"
        return f'{{"resources": [{{"name": "{name}"}}]}}'.encode()

    assert policy.served_version(read) == chosen
