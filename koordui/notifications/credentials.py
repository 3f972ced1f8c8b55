"""A destination's URL and secret. They are stored encrypted, with a key that is not in the database or its backups."""

from base64 import urlsafe_b64encode
from dataclasses import dataclass

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from django.utils.crypto import salted_hmac

from koordui.notifications.channels import DeliveryError


@dataclass(frozen=True, repr=False)
class Credentials:
    url: str
    secret: str = ""


def _cipher() -> Fernet:
    return Fernet(urlsafe_b64encode(salted_hmac("koordui.destination", "key", algorithm="sha256").digest()))


def seal(credentials: Credentials) -> str:
    return _cipher().encrypt(msgspec.json.encode(credentials)).decode()


def unseal(sealed: str) -> Credentials:
    try:
        return msgspec.json.decode(_cipher().decrypt(sealed), type=Credentials)
    except InvalidToken:
        raise DeliveryError("Its URL was saved under another KOORDUI_SECRET_KEY. Enter the URL again.") from None
