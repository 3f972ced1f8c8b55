"""Asks an API server which resources it serves, and what koordui's account may do. Any account may ask both."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from koordui.cluster.connection import ApiError
from koordui.core.grouping import grouped

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Permission(NamedTuple):
    """The attributes of an access review. An empty namespace or name means all of them."""

    verb: str
    group: str
    resource: str
    """Or a URL that is not a resource, such as ``/metrics``."""
    subresource: str = ""
    namespace: str = ""
    name: str = ""

    @property
    def target(self) -> str:
        kind = f"{self.resource}.{self.group}".rstrip(".") + (self.subresource and f"/{self.subresource}")
        return kind + (self.name and f" named {self.name}") + (self.namespace and f" in namespace {self.namespace}")


def permission_lines(permissions: Iterable[Permission]) -> list[str]:
    """Such as ``list, watch on pods``."""
    verbs = grouped((permission.target, permission.verb) for permission in permissions)
    return [f"{', '.join(names)} on {target}" for target, names in verbs.items()]


def is_allowed(post: Callable[[str, object], bytes], permission: Permission) -> bool:
    if permission.resource.startswith("/"):
        spec = {"nonResourceAttributes": {"verb": permission.verb, "path": permission.resource}}
    else:
        spec = {"resourceAttributes": permission._asdict()}
    review = post(_REVIEWS, {"spec": spec})
    return bool(msgspec.json.decode(review)["status"]["allowed"])


def served_resources(read: Callable[[str], bytes], api_version: str) -> set[str]:
    """The plural names in one version of an API group. A missing permission cannot hide any of them."""
    try:
        return {entry["name"] for entry in msgspec.json.decode(read(f"/apis/{api_version}"))["resources"]}
    except ApiError as error:
        if error.status != 404:
            raise
        return set()
