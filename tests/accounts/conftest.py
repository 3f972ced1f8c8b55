import pytest

from tests import builders


@pytest.fixture
def tree(mirror):
    """`dept` with its child `team`, and `other` beside it."""
    for name, options in {"dept": {"is_parent": True}, "team": {"parent": "dept"}, "other": {}}.items():
        mirror.create(builders.quota(name, max={"cpu": "10"}, **options))
    mirror.settle()
