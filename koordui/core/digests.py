import hashlib

import msgspec


def digest(value: object) -> str:
    """A short hash of any value that msgspec can encode. Unlike `hash`, it is the same in every process."""
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:20]
