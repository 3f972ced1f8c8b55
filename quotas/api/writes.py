"""Creating, patching and deleting one quota over REST."""

from typing import Any

from django.urls import reverse
from rest_framework import serializers
from rest_framework.fields import BooleanField, CharField, DictField, ListField
from rest_framework.request import Request
from rest_framework.response import Response

from koordui.changes.api_base import change_write
from koordui.changes.operations import Operation
from koordui.changes.serializers import WriteOptions
from koordui.web.errors import Refused
from koordui.web.options import options_of
from quotas.api import reads
from quotas.api.serializers import QuotaFiguresSerializer
from quotas.changes.documents import KIND, to_document
from quotas.changes.operations import QuotaEdit, find_target, operations_for
from quotas.engine.fields import WRITABLE

COMPUTED = QuotaFiguresSerializer().fields.keys() - WRITABLE


def _entries(help_text: str) -> DictField:
    return DictField(child=CharField(allow_null=True), required=False, allow_null=True, help_text=help_text)


class QuotaFieldsSerializer(serializers.Serializer[Any]):
    """A quota's writable fields. A quantity may be a number, and in a patch null removes."""

    name = CharField()
    namespace = CharField(required=False, help_text="By default its parent's, or else `default`.")
    is_parent = BooleanField(required=False, allow_null=True)
    min = _entries("What the quota is guaranteed, if it asks for it.")
    max = _entries("The most that it can get.")
    shared_weight = _entries("Its share of what siblings borrow. A new quota gets its max.")
    allow_lent = BooleanField(required=False, allow_null=True)
    namespaces = ListField(child=CharField(), required=False, allow_null=True)
    budgets = _entries("Cards by GPU model.")
    labels = _entries("Your own labels, and Koordinator's other labels for a quota.")
    annotations = _entries("Your own annotations, Koordinator's other ones, and any that does not parse.")

    def get_fields(self) -> dict[str, Any]:
        # Declared here, since a serializer has an attribute of this name.
        return {**super().get_fields(), "parent": CharField(required=False, allow_null=True, allow_blank=True)}


class DeleteOptions(WriteOptions):
    recursive = BooleanField(default=False, help_text="Also delete every quota below it.")
    namespace = CharField(default="", help_text="Picks one of two quotas that share the name.")


def _written(request: Request) -> dict[str, Any]:
    """What a GET answered can be edited and sent back."""
    return {field: value for field, value in dict(request.data).items() if field not in COMPUTED}


class QuotaList(reads.QuotaList):
    @change_write(QuotaFieldsSerializer, {201: QuotaFiguresSerializer})
    def post(self, request: Request) -> Response:
        """Create a quota."""
        fields = _written(request)
        if not isinstance(name := fields.get("name"), str) or not name:
            raise Refused.because(400, "required", "A new quota needs a name, as a string.", field="name")
        wish = QuotaEdit("create", name, fields=fields)
        return self.write(lambda: operations_for(self.access, self.cluster, [wish]), lambda _: self._created(name))

    def _created(self, name: str) -> Response:
        response = reads.quota_response(self.scope.quota(name), 201)
        response["Location"] = reverse("api-quota", args=[self.cluster.name, name])
        return response


class QuotaDetail(reads.QuotaDetail):
    @change_write(QuotaFieldsSerializer, {200: QuotaFiguresSerializer}, if_match=True)
    def patch(self, request: Request, name: str) -> Response:
        """Apply a JSON merge patch. A dry run answers with the preview instead of the quota."""
        wish = QuotaEdit("update", name, fields=_written(request))
        return self.write(lambda: self._operations(wish), lambda _: reads.quota_response(self.scope.quota(name)))

    @change_write(None, {204: None}, DeleteOptions, if_match=True)
    def delete(self, request: Request, name: str) -> Response:
        """Delete a quota."""
        options = options_of(request)
        wish = QuotaEdit("delete", name, namespace=options["namespace"], recursive=options["recursive"])
        return self.write(lambda: self._operations(wish), lambda _: Response(status=204))

    def _operations(self, wish: QuotaEdit) -> list[Operation]:
        quota = find_target(wish, self.scope.named([wish.name]), self.scope.whole)
        self.require_match(KIND, to_document(quota.spec))
        operations = operations_for(self.access, self.cluster, [wish])
        return [self.matched(operation) if operation.name == wish.name else operation for operation in operations]
