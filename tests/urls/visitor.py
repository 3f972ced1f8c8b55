"""Requests to the world that leave it as it was."""

import json
from typing import NamedTuple
from urllib.parse import urlencode

from django.contrib.auth.models import User
from django.db import transaction
from django.test import Client
from django.utils import timezone

from koordui.accounts import tokens
from koordui.audit.models import AuditEntry
from koordui.cluster.models import Cluster
from tests.database import CLUSTER

FORM = "application/x-www-form-urlencoded"


class Answer(NamedTuple):
    status: int
    text: str
    """With the page that it leads to, which may hold a message."""
    location: str
    wrote: bool
    """It added to the history, as every write must."""


def is_rest(path):
    return path.startswith(("/api/", "/metrics"))


class Visitor:
    """Uses a session for pages and a token for REST. ``read-only`` has only a token, of an admin of everything."""

    def __init__(self, who):
        self.client, self.token = Client(raise_request_exception=False), {}
        if who != "anonymous":
            user = User.objects.get(username="global-admin" if who == "read-only" else who)
            self.token = {"Authorization": f"Bearer {tokens.issue(user, 'walk', read_only=who == 'read-only')}"}
            if who != "read-only":
                self.client.force_login(user)
        self.cookies = self.client.cookies.output(header="", attrs=[], sep=";")
        self.always = self.token if who == "read-only" else {}

    def ask(self, method, path, body=None, content_type=None, headers=None):
        rest = is_rest(path)
        if isinstance(body, dict):
            body = json.dumps(body) if rest else urlencode(body, doseq=True, errors="surrogatepass")
        self.client.cookies.clear()
        self.client.cookies.load("" if rest else self.cookies)
        headers = (self.token if rest else self.always) | (headers or {})
        content_type = content_type or ("application/json" if rest else FORM)
        with transaction.atomic():
            # On SQLite, these transactions follow each other so closely that the watcher cannot write. It then loses
            # its lease and starts again. The cluster does not change meanwhile, so the mirror is still correct.
            healthy = {"error": "", "listed": True, "synced": True, "manager": Cluster.KoordManager.ABSENT}
            Cluster.objects.filter(name=CLUSTER).update(seen=timezone.now(), **healthy)
            before = AuditEntry.objects.count()
            response = self.client.generic(method, path, body or b"", content_type, headers=headers)
            text, location = response.getvalue().decode(), response.get("Location", "")
            if response.status_code == 302 and not location.startswith("/sign-in/"):
                text += self.client.get(location, follow=True).text
            answer = Answer(response.status_code, text, location, AuditEntry.objects.count() > before)
            transaction.set_rollback(True)
        return answer
