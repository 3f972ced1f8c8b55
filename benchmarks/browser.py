"""Pages in Chromium."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Page, Playwright, sync_playwright

from benchmarks import report
from benchmarks.console import PAGES, until
from benchmarks.run import BenchmarkRun

_USABLE = """async () => {
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.getEntriesByType("navigation")[0].domContentLoadedEventEnd;
}"""
_DRAWN = """() => [...document.querySelectorAll(".chart .plot")].every((plot) => plot.querySelector(".main-svg"))
  && performance.now()"""
_PAINTED = """() => performance.getEntriesByName("first-contentful-paint")[0]?.startTime"""
_FIRST_CHART = """() => document.querySelector(".chart .main-svg") && performance.timeOrigin + performance.now()"""
_CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chromium-headless-shell"))), None)
_SKIPPED = "  Skipped: it needs Chromium on PATH. On Debian: apt-get install chromium"


@contextmanager
def _new_browser(playwright: Playwright, run: BenchmarkRun) -> Iterator[Page]:
    """With a profile on disk, as a user has. Without one, Chromium compiles Plotly anew for every page."""
    with (
        tempfile.TemporaryDirectory() as profile,
        playwright.chromium.launch_persistent_context(
            profile, executable_path=_CHROMIUM, base_url=run.console.url, viewport={"width": 1440, "height": 900}
        ) as context,
    ):
        yield context.new_page()


def _first_chart(playwright: Playwright, run: BenchmarkRun, path: str, typing: float) -> float:
    """Seconds from sending the password until a chart is drawn, after `typing` seconds on the sign-in page."""
    with _new_browser(playwright, run) as page:
        page.goto(path, wait_until="domcontentloaded")
        due = time.time() + typing
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(run.console.password)
        time.sleep(max(due - time.time(), 0))
        page.keyboard.press("Enter")
        drawn: float = page.wait_for_function(_FIRST_CHART).json_value()
    return drawn / 1000 - due


def first_visit(run: BenchmarkRun) -> None:
    """From signing in until the first chart is drawn, in a Chromium that has never seen koordui"""
    if not _CHROMIUM:
        print(_SKIPPED)
        return
    # The overview has no chart until koordui has taken its first samples.
    until(lambda: b'class="chart"' in run.console.get(f"{PAGES}/"), 1)
    with sync_playwright() as playwright:
        for name, path, typing in ("Overview", "/", 3), ("Quota tree", "/quotas/", 3), ("Quota tree", "/quotas/", 0):
            times = [_first_chart(playwright, run, PAGES + path, typing) for _ in range(3)]
            target = 1 if typing else None
            report.duration(f"{name}, after {typing} s on the sign-in page", statistics.median(times), target)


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
    if not _CHROMIUM:
        print(_SKIPPED)
        return
    with sync_playwright() as playwright, _new_browser(playwright, run) as page:
        cookies = run.console.cookies.items()
        page.context.add_cookies([{"name": name, "value": value, "url": run.console.url} for name, value in cookies])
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
