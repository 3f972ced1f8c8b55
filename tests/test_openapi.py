"""The check that every REST response goes through finds what it is meant to find."""

import pytest
from django.http import JsonResponse

from tests.openapi import mismatches
from tests.people import API

PIN = {"kind": "quota", "name": "a", "actor": "admin", "created": "2027-01-01T00:00:00Z", "stopped": ""}
PIN |= {"helm_only": False}


def test_a_documented_response_passes():
    assert mismatches("POST", f"{API}/pins/", JsonResponse(PIN, status=201)) == []


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (202, PIN, "status is not documented"),
        (400, PIN, "content type 'application/json' is not documented"),
        (201, PIN | {"colour": "red"}, "'colour' was unexpected"),
        (201, {key: value for key, value in PIN.items() if key != "actor"}, '"actor" is a required property'),
        (201, PIN | {"name": 7}, '7 is not of type "string"'),
        (201, PIN | {"name": None}, 'null is not of type "string"'),
        (201, PIN | {"created": "today"}, "date-time"),
    ],
)
def test_a_mismatch_is_named(status, body, expected):
    [found] = mismatches("POST", f"{API}/pins/", JsonResponse(body, status=status))
    assert expected in found
