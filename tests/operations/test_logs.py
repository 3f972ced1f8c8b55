import json
import logging

import pytest
from rest_framework.test import APIClient

from koordui import logs
from tests import people


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "koordui")
    caplog.handler.setFormatter(logs.JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def test_a_request_is_logged_under_the_id_of_its_answer_and_without_its_query(api, lines):
    answer = api.get(f"{people.API}/quotas/?code=one-time-secret")
    (line,) = lines()
    expected = {"request_id": answer["X-Request-ID"], "path": f"{people.API}/quotas/", "status": 200, "user": "admin"}
    assert line.items() >= expected.items()
    assert "one-time-secret" not in str(line)


def test_the_id_of_a_proxy_is_kept_if_it_is_plain(mirror):
    def answered(given):
        return APIClient().get("/healthz", headers={"X-Request-ID": given})["X-Request-ID"]

    assert answered("from-the-proxy-1") == "from-the-proxy-1"
    assert answered('with "quotes" and spaces').isalnum()


@pytest.mark.parametrize("formatter", [logs.JsonFormatter(), logs.TextFormatter()])
def test_secrets_that_a_library_quotes_are_hidden(formatter):
    error = ValueError("GET https://idp.example/token?client_secret=s3cret&x=1 with kui_s3cret" + "a" * 37)
    message, cause = "Cannot connect to redis://:s3c@ret@redis:6379/0. Is it up?", (ValueError, error, None)
    line = formatter.format(logging.LogRecord("kombu", logging.ERROR, "", 0, message, (), cause))
    assert "s3c" not in line
    assert "redis://[hidden]@redis:6379/0. Is it up?" in line
    assert "idp.example/token" in line
