from django.db import connection

from koordui.core.memo import Memo
from tests.builders import node, pod, quota
from tests.urls import routes
from tests.urls.visitor import Visitor


def test_no_read_makes_more_queries_in_a_larger_cluster(ids, running_stack, monkeypatch):
    # Every read starts with empty caches. Otherwise its count depends on which process ran the reconcilers.
    get_many = Memo.get_many
    monkeypatch.setattr(Memo, "get_many", lambda _, *arguments: get_many(Memo(), *arguments))
    monkeypatch.setattr(Memo, "latest", lambda *_: None)
    visitors = {who: Visitor(who) for who in ("global-admin", "subtree-viewer")}
    paths = sorted({case.path for case in routes.cases(ids) if case.method == "GET"})

    def grow(numbers):
        for number in numbers:
            running_stack.plane.client.create(node(f"node-{number}", allocatable=1, labels={"pool": f"p{number}"}))
            running_stack.plane.client.create(quota(f"team-{number}", max=1, parent="dept"))
            running_stack.plane.client.create(pod(f"runs-{number}", requests=1, quota="ads", node="shared"))
            running_stack.plane.client.create(pod(f"waits-{number}", requests=2, quota=f"team-{number}"))
        running_stack.settle()
        return {(who, path): queries(visitor, path) for who, visitor in visitors.items() for path in paths}

    def queries(visitor, path):
        made = []
        with connection.execute_wrapper(lambda execute, sql, *rest: made.append(sql) or execute(sql, *rest)):
            visitor.ask("GET", path)
        return sum(sql.startswith("SELECT") for sql in made)

    small, large = grow(range(2)), grow(range(2, 14))

    assert {key: (small[key], count) for key, count in large.items() if count > small[key]} == {}
