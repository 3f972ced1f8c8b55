from playwright.sync_api import expect

from noderesources.engine.names import PLUGIN_GPU
from tests.browsing import assert_accessible
from tests.builders import pod, quota
from tests.people import PAGES
from tests.quotas.changes.helpers import stored
from tests.quotas.changes.test_editor import field, save
from tests.quotas.gpus import every_name, gpu_node, share
from tests.quotas.scene import KOORD


def test_the_finding_leads_to_the_field_that_closes_the_hole(stack, kube, visit, admin):
    held = pod("p", quota="team", requests=share(200), node="n1", spec=KOORD)
    for item in (gpu_node(), quota("team", max={"cpu": 8, PLUGIN_GPU: 4}), held):
        kube.create(item)
    stack.settle()
    page = visit(admin)
    page.goto(f"{PAGES}/")
    page.get_by_role("link", name="Limit the GPUs of team").click()
    expect(page.get_by_label("Repeat the GPU limits under every name")).to_be_checked()
    field(page, "GPUs min").fill("5")
    expect(page.locator("#gpus")).to_contain_text("The GPU min of team (5) is above its max (4).")
    assert_accessible(page)
    field(page, "GPUs min").fill("1")
    expect(page.locator("#effects")).to_contain_text("min.koordinator.sh/gpu-core")
    save(page)

    assert stored(kube, "team")["spec"] == {"min": every_name(1), "max": {"cpu": "8"} | every_name(4)}
    expect(page.locator("#gpu-holes")).to_have_count(0)
