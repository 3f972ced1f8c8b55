"""Finds a user's groups in what an OpenID Connect provider says about them."""

from collections.abc import Sequence
from typing import Any


def group_names(sources: Sequence[dict[str, Any]], claim: str) -> list[str] | None:
    """The groups in the first source that has the claim. None if the provider says that it has left them out."""
    for claims in sources:
        if (found := _find(claims, claim)) is not None:
            return [name for name in (found if isinstance(found, list) else [found]) if isinstance(name, str)]
    return None if any(_is_withheld(claims, claim) for claims in sources) else []


def _find(claims: Any, path: str) -> Any:
    """A dot leads into an object, but it may also be part of a name. The longest name wins."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    for name in sorted((name for name in claims if path.startswith(f"{name}.")), key=len, reverse=True):
        if (found := _find(claims[name], path.removeprefix(f"{name}."))) is not None:
            return found
    return None


def _is_withheld(claims: dict[str, Any], claim: str) -> bool:
    """`_claim_names` lists the claims that must be fetched elsewhere. `hasgroups` is Entra's short form of that."""
    elsewhere = claims.get("_claim_names")
    if isinstance(elsewhere, dict) and any(f"{claim}.".startswith(f"{name}.") for name in elsewhere):
        return True
    return claim == "groups" and claims.get("hasgroups") in (True, "true")
