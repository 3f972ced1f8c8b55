import hashlib

import msgspec


def digest(value: object) -> str:
    """The same in every process, unlike `hash`."""
    return hashlib.blake2b(msgspec.json.encode(value, order="deterministic"), digest_size=10).hexdigest()
