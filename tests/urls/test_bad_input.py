"""No request gets a 500. KOORDUI_FUZZ_EXAMPLES sets how many Schemathesis makes for each operation."""

import json
import os
from urllib.parse import parse_qsl, quote, urlencode

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.stack import CLUSTER
from tests.urls import routes
from tests.urls.visitor import Visitor, is_rest

EXAMPLES = int(os.environ.get("KOORDUI_FUZZ_EXAMPLES", 12))
ODD_TEXTS = ["", "a\0b", "9" * 30, "-1", "1e999", "<b>é\n"]
ODD_VALUES = [*ODD_TEXTS, "\ud800", 10**30, 1.5, None, True, [[]], {"a\0b": {}}]

pytestmark = pytest.mark.usefixtures("unhurried")


def test_schemathesis_finds_no_server_error(ids):
    visitor, faults, statuses = Visitor("global-admin"), {}, set()
    schema = schemathesis.openapi.from_dict(
        json.loads(visitor.ask("GET", "/api/schema/", headers={"Accept": "application/json"}).text)
    )
    # Generated names would hardly ever get past a 404.
    real = {"name": ["ads", "shared"], "kind": ["colocation", "quota"], "username": ["colleague"]}
    real["id"] = [ids[name] for name in ("loan", "proposal", "failed", "waiting")]

    def fuzz(operation):
        @settings(
            max_examples=EXAMPLES,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(
            st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode), st.data()
        )
        def send(case, data):
            parameters = {
                name: data.draw(st.sampled_from([*real.get(name, []) * 3, value]))
                for name, value in (case.path_parameters or {}).items()
            }
            path = operation.path.format_map(
                {name: quote(str(value)) for name, value in parameters.items()} | {"cluster": CLUSTER}
            )
            path += "?" + urlencode(case.query or {}, doseq=True, errors="surrogatepass")
            body = case.body if isinstance(case.body, bytes) else json.dumps(case.body, default=str)
            status = visitor.ask(case.method, path, body, case.media_type, dict(case.headers or {})).status
            statuses.add(status)
            if status >= 500:
                faults.setdefault(operation.label, f"{path} {body}")

        send()

    for result in schema.get_all_operations():
        fuzz(result.ok())
    assert not faults, "\n".join(f"{label}: {request}" for label, request in faults.items())
    assert statuses >= {200, 201, 202, 400, 404}


def spoiled(value, odd):
    """Each way of putting one odd value somewhere in it."""
    if isinstance(value, dict):
        yield from (value | {key: bad} for key, inner in value.items() for bad in (*odd, *spoiled(inner, odd)))
    elif isinstance(value, list) and value:
        yield from ([bad] for bad in (*odd, *spoiled(value[0], odd)))


def test_an_odd_value_in_any_field_of_a_good_request_gets_no_server_error(ids):
    visitor, faults = Visitor("global-admin"), []
    distinct = {(case.route, case.method): case for case in reversed(routes.cases(ids))}
    for case in distinct.values():
        path, _, query = case.path.partition("?")
        queries = dict(parse_qsl(query)) | ({"page": 1, "offset": 0} if case.method == "GET" else {})
        requests = [(f"{path}?{urlencode(variant)}", case.body) for variant in spoiled(queries, ODD_TEXTS)]
        requests += [(case.path, body) for body in spoiled(case.body, ODD_VALUES if is_rest(path) else ODD_TEXTS)]
        faults += [
            f"{case.method} {url} {body!r}"
            for url, body in requests
            if visitor.ask(case.method, url, body).status >= 500
        ]
    assert not faults, "\n".join(faults)
