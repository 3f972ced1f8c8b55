"""Checks every REST response that a test client receives against the OpenAPI schema."""

import functools
import json
import re

import jsonschema_rs
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.renderers import OpenApiJsonRenderer

MISMATCHES = []
"""What the current test has found so far. A fixture in conftest.py fails the test if there is any."""


def middleware(get_response):
    def check(request):
        response = get_response(request)
        if request.path_info.startswith("/api/v1/") and request.method != "HEAD":
            label = f"{request.method} {request.get_full_path()[:200]} returned {response.status_code}"
            MISMATCHES.extend(f"{label}: {found}" for found in mismatches(request.method, request.path_info, response))
        return response

    return check


def mismatches(method, path, response):
    status = str(response.status_code)
    template = _template(path)
    if method.lower() not in _schema()["paths"].get(template, {}):
        # There is no such operation, so it must be refused in the way that all the others refuse.
        if status.startswith("3"):
            return []
        template, method = "/api/v1/clusters/", "GET"
        if status.startswith("2"):
            return ["The operation is not documented."]
    responses = _schema()["paths"][template][method.lower()]["responses"]
    documented = status if status in responses else f"{status[0]}XX"
    if documented not in responses:
        return ["The status is not documented."]
    content = responses[documented].get("content", {})
    if not content and not response.streaming and not response.content:
        return []
    media_type = response.get("Content-Type", "").partition(";")[0]
    if media_type not in content:
        return [f"The content type {media_type!r} is not documented."]
    if not media_type.endswith("json"):
        return []
    errors = _validator(template, method.lower(), documented, media_type).iter_errors(json.loads(response.content))
    return [f"/{'/'.join(map(str, error.instance_path))}: {error.message[:300]}" for error in errors]


@functools.cache
def _schema():
    return json.loads(OpenApiJsonRenderer().render(SchemaGenerator().get_schema(public=True), renderer_context={}))


@functools.cache
def _patterns():
    """Fixed paths come before those with a parameter in the same place."""
    templates = sorted(_schema()["paths"], key=lambda template: template.count("{"))
    return {template: re.compile(re.sub(r"\\{\w+\\}", "[^/]+", re.escape(template))) for template in templates}


def _template(path):
    return next((template for template, pattern in _patterns().items() if pattern.fullmatch(path)), None)


@functools.cache
def _validator(template, method, status, media_type):
    body = _schema()["paths"][template][method]["responses"][status]["content"][media_type]["schema"]
    return jsonschema_rs.Draft202012Validator(_strict(body) | _components(), validate_formats=True)


@functools.cache
def _components():
    return {
        "components": {"schemas": {name: _strict(part) for name, part in _schema()["components"]["schemas"].items()}}
    }


def _strict(schema):
    """The JSON Schema for an OpenAPI 3.0 schema, in which an object may have no field that is not listed."""
    if not isinstance(schema, dict):
        return schema
    strict = dict(schema)
    for key in schema.keys() & {"items", "additionalProperties"}:
        strict[key] = _strict(schema[key])
    for key in schema.keys() & {"allOf", "anyOf", "oneOf"}:
        strict[key] = [_strict(part) for part in schema[key]]
    if "properties" in schema:
        strict["properties"] = {name: _strict(part) for name, part in schema["properties"].items()}
        strict.setdefault("additionalProperties", False)
    return {"if": {"type": "null"}, "else": strict} if schema.get("nullable") else strict
