"""A model field for msgspec values."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from django.db import models

T = TypeVar("T")


def to_json(value: object) -> str:
    """The text that a `StructField` column holds for a value."""
    return msgspec.json.encode(value).decode()


class StructField(models.TextField[Any, Any], Generic[T]):
    """A typed value, stored as JSON text.

    Text, unlike a JSON column, gives back exactly what was stored: key order, NULs and integers of any size.
    """

    if TYPE_CHECKING:

        def __get__(self, instance: Any, owner: Any) -> T: ...  # type: ignore[override]

    def __init__(self, shape: type[T] | Any = Any, **options: Any) -> None:
        self.decoder = msgspec.json.Decoder(shape)
        super().__init__(**options)

    def from_db_value(self, value: str | None, *_: object) -> Any:
        return None if value is None else self.decoder.decode(value)

    def to_python(self, value: Any) -> Any:
        return value

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None and self.null else to_json(value)


# Released migrations refer to the field by this name, and must never be edited.
Packed = StructField
