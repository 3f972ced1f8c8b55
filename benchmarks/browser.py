"""Pages in Chromium."""

import shutil
import statistics

from playwright.sync_api import Page, sync_playwright

from benchmarks import report
from benchmarks.console import PAGES
from benchmarks.run import BenchmarkRun

_USABLE = """async () => {
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.getEntriesByType("navigation")[0].domContentLoadedEventEnd;
}"""
_DRAWN = """() => [...document.querySelectorAll(".chart .plot")].every((plot) => plot.querySelector(".main-svg"))
  && performance.now()"""
_PAINTED = """() => performance.getEntriesByName("first-contentful-paint")[0]?.startTime"""


def _load(page: Page, path: str) -> tuple[float, float]:
    """Seconds until the page is painted with its scripts running, and until its charts are drawn as well."""
    page.goto("about:blank")
    page.goto(path, wait_until="domcontentloaded")
    drawn = page.wait_for_function(_DRAWN).json_value()
    usable = max(page.evaluate(_USABLE), page.wait_for_function(_PAINTED).json_value())
    return usable / 1000, max(usable, drawn) / 1000


def _keystroke(page: Page, field: str, value: str) -> float:
    with page.expect_request_finished(lambda request: request.method == "POST") as finished:
        page.locator(field).first.fill(value)
    return finished.value.timing["responseEnd"] / 1000


def pages(run: BenchmarkRun) -> None:
    """Pages in Chromium, with its cache warm"""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        print("  Skipped: it needs Chromium on PATH. On Debian: apt-get install chromium")
        return
    with sync_playwright() as playwright:
        # With a profile on disk, as a user has. Without one, Chromium compiles Plotly anew for every page.
        context = playwright.chromium.launch_persistent_context(
            run.console.folder / "chromium",
            executable_path=chromium,
            base_url=run.console.url,
            viewport={"width": 1440, "height": 900},
        )
        context.add_cookies([{"name": k, "value": v, "url": run.console.url} for k, v in run.console.cookies.items()])
        page = context.new_page()
        for name, path in ("Overview", "/"), ("Quota tree", "/quotas/"), ("Capacity", "/nodes/"):
            usable, drawn = zip(*[_load(page, PAGES + path) for _ in range(8)][3:], strict=True)
            report.duration(f"{name}, usable", statistics.median(usable), run.target(L=1))
            report.duration(f"{name}, with its charts drawn", statistics.median(drawn))
        for name, path, field, target in (
            ("quota", f"/quotas/{run.leaves[0].name}/edit/", "[aria-label='cpu max']", run.target(M=0.1, L=0.4)),
            ("policy", "/policies/colocation/", "input[name*=midUnallocatedPercent]", run.target(L=0.5)),
        ):
            page.goto(PAGES + path, wait_until="networkidle")
            times = [_keystroke(page, field, str(value)) for value in range(91, 100)]
            report.duration(f"The {name} editor's request for a preview", statistics.median(times), target)
        context.close()
