import hashlib

import msgspec


def digest(value: object) -> str:
    """A short hash of whatever msgspec can encode. It is the same in every process, unlike `hash`."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:20]
