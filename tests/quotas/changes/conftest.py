import pytest

from koordui.sandbox.resources import manifest
from tests.builders import node, quota


@pytest.fixture
def org(stack, kube):
    """100 cores. `dept` has 10 of min unassigned, and `secret` is a sibling that its lead may not see."""
    for namespace in ("ads-prod", "vault-prod", "spare"):
        kube.ensure(manifest("Namespace", namespace))
    for item in (
        node("n1", allocatable=100),
        quota("holding", min=80, max=100, is_parent=True),
        quota("dept", min=40, max=60, weight=60, parent="holding", is_parent=True),
        quota("ads", min=20, max=50, parent="dept", namespaces=["ads-prod"]),
        quota("search", min=10, max=50, parent="dept"),
        quota("secret", min=37, max=100, parent="holding", namespaces=["vault-prod"]),
    ):
        kube.create(item)
    stack.settle()
