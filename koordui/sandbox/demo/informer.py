"""Like client-go's informer: reports every object of a kind, and then every change."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from koordui.cluster.connection import ApiError
from koordui.sandbox.client import Client
from koordui.sandbox.resources import Manifest

ChangeHandler = Callable[[str, Manifest | None], None]
"""Takes an object's key and its manifest, or None once the object is gone."""


def key_of(manifest: Manifest) -> str:
    """``namespace/name``, or only the name if the object has no namespace."""
    metadata = manifest["metadata"]
    return "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))


@contextlib.contextmanager
def ignoring_stale_objects() -> Iterator[None]:
    """Ignores that an object has changed or gone since it was read, because the watch then brings its new state."""
    try:
        yield
    except ApiError as error:
        if error.status not in (404, 409, 422):
            raise


class Informer:
    def __init__(self, client: Client, kind: str, changed: ChangeHandler) -> None:
        self.client, self.kind, self.changed = client, kind, changed
        self.current = False
        """Whether it has reported all the objects that exist, and is watching."""
        self._keys: set[str] = set()

    def run(self) -> NoReturn:
        """After an ApiError, even one that the handler raises, it reports all the objects again."""
        while True:
            with contextlib.suppress(ApiError):
                version = self._list()
                self.current = True
                self._watch(version)
            self.current = False
            time.sleep(1)

    def _list(self) -> str:
        gone, version = set(self._keys), ""
        for page in self.client.pages(self.kind):
            version = page["metadata"]["resourceVersion"]
            for item in page["items"]:
                gone.discard(key := key_of(item))
                self._report(key, item)
        for key in gone:
            self._report(key, None)
        return version

    def _watch(self, version: str) -> None:
        """Returns when the watch can no longer be resumed."""
        while True:
            for event in self.client.watch(self.kind, version):
                if event["type"] == "ERROR":
                    return
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._report(key_of(event["object"]), None if event["type"] == "DELETED" else event["object"])

    def _report(self, key: str, manifest: Manifest | None) -> None:
        if manifest is None:
            self._keys.discard(key)
        else:
            self._keys.add(key)
        self.changed(key, manifest)
