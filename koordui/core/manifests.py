"""Reads manifests from the bytes of a file, as kubectl prints them and as people keep them in git."""

import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from koordui.core.gojson import join_path
from koordui.core.kinds import ApiStruct, Kind, R
from koordui.core.problems import MAX_PROBLEMS, Invalid, Problem
from koordui.core.quantity import QuantityError, parse_quantity
from koordui.core.yaml_documents import MAX_DEPTH, RESOURCE_LISTS, TEXT_MAPS, TOO_DEEP, YamlError, load_yaml

MAX_FILE_BYTES = 1024 * 2**20
MAX_UPLOAD_BYTES = 8 * 2**20


class _HeaderMetadata(ApiStruct):
    name: str | int | float | bool | None = None
    generate_name: str | None = None


class _ManifestHeader(ApiStruct):
    kind: str | None = None
    api_version: str | None = None
    metadata: _HeaderMetadata | None = None
    items: Raw = field(default_factory=Raw)


@dataclass(frozen=True, slots=True)
class Manifest:
    """One object. It is kept as JSON, so that `read` can skip the fields that koordui does not use."""

    source: str
    position: str
    """Such as ``document 2, item 14``."""
    kind: str
    api_version: str
    name: str
    json: Raw
    in_bare_list: bool = False
    """Whether it is an item of an array, or of a list without an ``apiVersion``."""

    def is_a(self, kind: Kind[Any]) -> bool:
        """Whether the object has this kind and API group. Any version of the group matches."""
        group = self.api_version.rpartition("/")[0]
        return self.kind == kind.name and (not self.api_version or group == kind.api_version.rpartition("/")[0])

    def content(self) -> dict[str, Any]:
        """The whole object, without nulls and with scalars as text. Raises Invalid."""
        try:
            content: dict[str, Any] = _as_text(_FLOATS_AS_TEXT.decode(self.json), 1)
        except (ValueError, RecursionError) as error:
            raise Invalid([self.problem("unreadable", "", _reason(error))]) from None
        return content

    def read(self, kind: Kind[R]) -> R:
        """The object's record. Raises Invalid."""
        if not self.name:
            raise Invalid([self.problem("missing_name", "metadata.name", "The object has no name.")])
        try:
            return kind.to_record(msgspec.json.decode(self.json, type=kind.api_type, strict=False))
        except (ValueError, RecursionError):
            # The fast path also fails on nulls and unquoted labels, which are fine. Try again with those tidied.
            content = self.content()
        try:
            return kind.read(content)
        except ValueError as error:
            raise self.invalid(error) from None

    def invalid(self, error: ValueError) -> Invalid:
        """Turns an error from reading this object into problems that name the fields at fault."""
        message, _, path = str(error).partition(" - at `$.")
        self.content()  # Raises if the object is nested too deeply to search.
        errors = list(_field_errors(_FLOATS_AS_DECIMALS.decode(self.json), "")) or [
            ("invalid_field", path.rstrip("`"), f"{message.rstrip('.')}.")
        ]
        return Invalid(self.problem(*details) for details in errors)

    def problem(self, code: str, path: str, message: str) -> Problem:
        place = f"{self.source}, {self.position} ({f'{self.kind} {self.name}'.strip()[:320]})"
        return Problem(code, self.source, path, f"{place}: {path}: {message}" if path else f"{place}: {message}")


def read_manifests(
    data: bytes, source: str, max_bytes: int, *, skip_others: bool = False, typed: bool = False
) -> list[Manifest]:
    """Every object in YAML or JSON, with lists flattened. `source` names the input in messages. Raises Invalid.

    `skip_others` skips documents that are clearly not manifests, such as a chart's values in a folder.
    `typed` reads as kubectl does: unquoted scalars keep their types, and a repeated JSON key is an error.
    """
    if len(data) > max_bytes:
        raise too_large(source, max_bytes)
    reader = _ManifestReader(source, skip_others)
    try:
        for number, document in enumerate(_documents(data, typed), 1):
            reader.add(document, f"document {number}", _NO_LIST, 1)
    except (YamlError, RecursionError) as error:
        separator = ", " if str(error).startswith("line ") else ": "
        reader.problems.append(Problem("unreadable", source, "", f"{source}{separator}{_reason(error)}"))
    if reader.problems:
        raise Invalid(reader.problems)
    return reader.manifests


def misspelt_kinds(manifests: Iterable[Manifest], kinds: Collection[str]) -> Iterator[Problem]:
    """A problem for each kind that looks like a misspelling of one of `kinds`, such as ``elasticquotas``."""
    known = {_simplified(kind): kind for kind in (*kinds, *(f"{item_kind}List" for item_kind in ("", *kinds)))}
    for manifest in manifests:
        if manifest.kind not in kinds and (meant := known.get(_simplified(manifest.kind))):
            yield manifest.problem("unknown_kind", "kind", f"There is no kind {manifest.kind!r}. Write {meant}.")


def _simplified(kind: str) -> str:
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", kind))).lower().removesuffix("s")


def too_large(source: str, max_bytes: int) -> Invalid:
    message = f"{source} is larger than the limit of {max_bytes / 2**20:g} MiB. Split it into smaller files."
    return Invalid([Problem("too_large", source, "", message)])


_FLOATS_AS_TEXT = msgspec.json.Decoder(float_hook=str)
_FLOATS_AS_DECIMALS = msgspec.json.Decoder(float_hook=Decimal)
_AS_JSON = msgspec.json.Encoder(decimal_format="number").encode
_HEADER = msgspec.json.Decoder(_ManifestHeader | list[Raw] | None)
_ITEMS = msgspec.json.Decoder(list[Raw] | None)
_NO_LIST = _ManifestHeader()
_MAX_SUGGESTED_CHARACTERS = 2000


def _reason(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _documents(data: bytes, typed: bool) -> Iterator[Raw]:
    try:
        whole = msgspec.json.decode(data, type=Raw)
    except msgspec.DecodeError:
        yield from (Raw(msgspec.json.encode(document)) for document in load_yaml(data, typed=typed))
        return
    if typed:
        json.loads(data.decode(errors="replace"), object_pairs_hook=_refuse_repeats, parse_int=str)
    yield whole


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise YamlError(f"The key {key[:80]!r} appears twice in one object. Remove one.")


class _ManifestReader(Struct):
    source: str
    skip_others: bool
    manifests: list[Manifest] = []
    problems: list[Problem] = []

    def add(self, raw: Raw, position: str, outer: _ManifestHeader, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RecursionError
        try:
            header = _HEADER.decode(raw)
            if header is None:
                return
            if isinstance(header, list):
                items, header = header, _ManifestHeader()
            elif (header.kind or "").endswith("List") and header.items:
                items = _ITEMS.decode(header.items) or []
            else:
                self.add_object(raw, position, header, outer)
                return
        except ValueError as error:
            if not self.skip_others or b'"kind"' in bytes(raw):
                self.refuse(position, f"This is not a Kubernetes object: {str(error).replace('$.', '')}.")
            return
        for number, item in enumerate(items, 1):
            if len(self.problems) < MAX_PROBLEMS:
                self.add(item, f"{position}, item {number}", header, depth + 1)

    def add_object(self, raw: Raw, position: str, header: _ManifestHeader, outer: _ManifestHeader) -> None:
        # The items of a typed list, such as a PodList, do not repeat their kind.
        kind = header.kind or (outer.kind or "").removesuffix("List")
        api_version = header.api_version or ("" if header.kind else outer.api_version) or ""
        identity = header.metadata or _HeaderMetadata()
        if kind:
            name = str(identity.name or identity.generate_name or "")
            bare = outer is not _NO_LIST and not outer.api_version
            self.manifests.append(Manifest(self.source, position, kind, api_version, name, raw, bare))
        elif header.metadata or not (self.skip_others or bytes(raw) == b"{}"):
            self.refuse(position, "The object has no kind. Add a line such as kind: ElasticQuota.")

    def refuse(self, position: str, message: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(Problem("not_a_manifest", self.source, "", f"{self.source}, {position}: {message}"))


def _as_text(value: Any, depth: int) -> Any:
    if isinstance(value, dict | list) and depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _as_text(item, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_text(item, depth + 1) for item in value if item is not None]
    return value if isinstance(value, str) else str(value).lower()


def _field_errors(value: Any, path: str) -> Iterator[tuple[str, str, str]]:
    """The code, path and message for each value that should be a quantity or text, but is not."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _field_errors(item, f"{path}[{index}]")
    if not isinstance(value, dict):
        return
    parent = path.rpartition(".")[2]
    for key, item in value.items():
        here = join_path(path, key)
        if item is None:
            continue
        if parent in RESOURCE_LISTS or (parent == "resources" and not isinstance(item, dict | list)):
            try:
                parse_quantity(str(item))
            except QuantityError as error:
                yield "invalid_quantity", here, str(error)
        elif parent in TEXT_MAPS and isinstance(item, dict | list):
            text = _AS_JSON(item).decode().replace("'", "''")
            is_short = len(text) <= _MAX_SUGGESTED_CHARACTERS
            advice = f"Quote it: '{text}'." if is_short else "Write it as JSON, in single quotes."
            yield "invalid_field", here, f"This must be text. {advice}"
        else:
            yield from _field_errors(item, here)
