import pytest

from tests import builders


@pytest.fixture
def family(stack, kube):
    """``dept`` with ``team-a`` and ``team-b``, and ``other`` beside it."""
    kube.create(builders.node("n1", allocatable=100))
    kube.create(builders.quota("dept", min=20, max=50, is_parent=True))
    kube.create(builders.quota("team-a", min=5, max=20, parent="dept"))
    kube.create(builders.quota("team-b", min=5, max=20, parent="dept"))
    kube.create(builders.quota("other", min=5, max=20))
    stack.settle()


@pytest.fixture
def spec(kube):
    """A quota's spec on the API server."""
    return lambda name: kube.get("ElasticQuota", name, "default")["spec"]


@pytest.fixture
def kubectl_edit(kube):
    return lambda name, **spec: kube.patch("ElasticQuota", name, {"spec": spec}, "default")
