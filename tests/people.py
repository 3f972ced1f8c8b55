"""Users, and their REST clients."""

from django.contrib.auth.models import User
from rest_framework.test import APIClient

from koordui.accounts import tokens
from koordui.accounts.models import Grant, Role
from koordui.cluster.models import Cluster
from tests.stack import CLUSTER

API = f"/api/v1/clusters/{CLUSTER}"
PAGES = f"/clusters/{CLUSTER}"


def user(name, role=None, *, quota="", cluster=None, password=None):
    """A role with no `quota` or `cluster` is on everything."""
    made = User.objects.create_user(name, password=password)
    if role:
        where = cluster or (Cluster.objects.get(name=CLUSTER) if quota else None)
        Grant.objects.create(user=made, role=Role[role.upper()], cluster=where, quota=quota)
    return made


def rest(owner, **token):
    """A client that sends JSON with a new token of that user."""
    client = APIClient(headers={"Authorization": f"Bearer {tokens.issue(owner, 'tests', **token)}"})
    client.default_format = "json"
    return client


def session(owner):
    """A client that is signed in to the pages."""
    client = APIClient()
    client.force_login(owner)
    return client
