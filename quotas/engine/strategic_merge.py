"""Kubernetes' strategic merge patch, for pods."""

from typing import Any

_MERGE_KEYS = {
    **dict.fromkeys(("containers", "initContainers", "env", "volumes", "imagePullSecrets"), "name"),
    **dict.fromkeys(("schedulingGates", "resourceClaims"), "name"),
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
    "ownerReferences": "uid",
}
"""The field that identifies an item, in each list that a patch merges. A patch replaces any other list."""


class UnsupportedPatch(ValueError):
    """The patch is malformed, or has a directive other than ``$patch: replace`` and ``$patch: delete``."""


def merge_patch(original: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """The patched object, which shares nothing with the patch. Raises UnsupportedPatch."""
    directive = patch.get("$patch")
    if directive not in (None, "replace", "delete") or any(key.startswith("$") for key in patch.keys() - {"$patch"}):
        raise UnsupportedPatch
    if directive == "delete":
        return {}
    merged = {} if directive else dict(original)
    for key, value in patch.items():
        if value is None or key == "$patch":
            merged.pop(key, None)
        else:
            merged[key] = _merge_value(merged.get(key), value, _MERGE_KEYS.get(key))
    return merged


def _merge_value(original: Any, patch: Any, merge_key: str | None) -> Any:
    if isinstance(patch, dict):
        return merge_patch(original if isinstance(original, dict) else {}, patch)
    if not isinstance(patch, list):
        return patch
    if merge_key and isinstance(original, list):
        return _merge_list(original, patch, merge_key)
    return [_merge_value(None, item, None) for item in patch]


def _merge_list(original: list[Any], patch: list[Any], merge_key: str) -> list[Any]:
    """As in Kubernetes, a new item comes before the existing ones."""
    if not all(isinstance(item, dict) for item in original + patch) or any(merge_key not in item for item in patch):
        raise UnsupportedPatch
    added, kept = [], list(original)
    for change in patch:
        same = (index for index, item in enumerate(kept) if str(item.get(merge_key)) == str(change[merge_key]))
        if (index := next(same, None)) is None:
            added.append(merge_patch({}, change))
        else:
            kept[index] = merge_patch(kept[index], change)
    return [item for item in added + kept if item]
