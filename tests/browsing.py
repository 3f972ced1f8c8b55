"""Chromium, watched for console errors and for requests that leave the server."""

from axe_playwright_python.sync_playwright import Axe
from django.conf import settings

from tests.people import session


class Visits:
    def __init__(self, browser, url):
        self.browser, self.url, self.contexts, self.faults = browser, url, [], []

    def __call__(self, user=None, **options):
        """A new page, signed in as `user`, that takes paths as URLs. `options` are those of a Playwright context."""
        options = {"viewport": {"width": 1440, "height": 900}} | options
        context = self.browser.new_context(base_url=self.url, **options)
        self.contexts.append(context)
        if user:
            cookie = session(user).cookies[settings.SESSION_COOKIE_NAME]
            context.add_cookies([{"name": cookie.key, "value": cookie.value, "url": self.url}])
        page = context.new_page()
        page.on("pageerror", lambda error: self.faults.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.faults.append(f"{line.text} {line.location}"))
        page.on("request", self._check_host)
        return page

    def _check_host(self, request):
        if not request.url.startswith((self.url, "data:", "blob:")):
            self.faults.append(f"request to {request.url}")

    def close(self):
        for context in self.contexts:
            context.close()


def assert_accessible(page):
    violations = Axe().run(page).response["violations"]
    serious = [(v["id"], v["nodes"][0]["html"]) for v in violations if v["impact"] in ("serious", "critical")]
    assert not serious, f"{page.url}: {serious}"
