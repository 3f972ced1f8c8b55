import pytest

from koordui.accounts.claims import group_names

URL = "https://example.com/claims/groups"


@pytest.mark.parametrize(
    ("claim", "sources", "expected"),
    [
        ("realm_access.roles", [{"realm_access": {"roles": ["a", 1]}}], ["a"]),
        ("realm_access.roles", [{"realm_access": {}}, {"realm_access": {"roles": "a"}}], ["a"]),
        ("realm_access.roles", [{"realm_access": ["roles"]}], []),
        ("resource_access.ops.example.roles", [{"resource_access": {"ops": {}, "ops.example": {"roles": "a"}}}], ["a"]),
        ("a.b", [{"a.b": ["whole"], "a": {"b": ["nested"]}}], ["whole"]),
        (URL, [{URL: ["a"]}], ["a"]),
        (f"{URL}.teams", [{URL: {"teams": ["a"]}}], ["a"]),
        ("groups", [{"groups": []}, {"groups": ["a"]}], []),
        ("groups", [{}, {"_claim_names": {"groups": "src1"}}], None),
        ("groups", [{}, {"hasgroups": True}], None),
        ("groups", [{"hasgroups": "true"}], None),
        ("groups", [{"hasgroups": False, "_claim_names": {"group": "src1"}}], []),
        ("groups", [{"groups": ["a"]}, {"_claim_names": {"groups": "src1"}}], ["a"]),
        ("roles", [{"hasgroups": True, "_claim_names": {"groups": "src1"}}], []),
    ],
)
def test_groups_are_found_or_known_to_be_withheld(claim, sources, expected):
    assert group_names(sources, claim) == expected
