"""The gateway's routes in OpenAPI, with their parameters and the fields of their bodies and answers."""

from reach_mq.server.app import create_app
from reach_mq.server.config import GatewaySettings
from tests.release.surface.values import spell


def facts():
    spec = create_app(GatewaySettings.load(url="memory://release")).openapi()
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            yield from _operation(f"{method.upper()} {path}", operation, spec)


def _operation(owner, operation, spec):
    yield f"{owner}: route"
    for p in operation.get("parameters", ()):
        name = p["name"].lower() if p["in"] == "header" else p["name"]
        yield from _input(f"{owner}: {p['in']} {name}", p.get("schema", {}), p.get("required"), spec)
    body = operation.get("requestBody", {})
    if body.get("required"):
        yield f"{owner}: body required"
    for content in body.get("content", {}).values():
        for at, name, schema, required in _fields(f"{owner} body", content.get("schema", {}), spec):
            yield from _input(f"{at}: {name}", schema, required, spec)
    for status, answer in operation["responses"].items():
        if status.startswith("2"):
            yield f"{owner}: answers {status}"
            for content in answer.get("content", {}).values():
                for at, name, _, _ in _fields(f"{owner} {status}", content.get("schema", {}), spec):
                    yield f"{at}: {name}"


def _input(prefix, schema, required, spec):
    yield prefix
    if required:
        yield f"{prefix} required"
    if schema.get("default") not in (None, [], {}):  # versions of FastAPI differ on showing these
        yield f"{prefix} default {spell(schema['default'])}"
    for form in _forms(schema, spec):
        for choice in [form["const"]] if "const" in form else form.get("enum", ()):
            yield f"{prefix} may be {spell(choice)}"


def _fields(at, schema, spec, above=()):
    for form in _forms(schema, spec):
        if form in above:  # a tree, such as a trace
            continue
        for name, field in form.get("properties", {}).items():
            yield at, name, field, name in form.get("required", ())
            yield from _fields(f"{at}.{name}", field, spec, (*above, form))
        for key, mark in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(form.get(key), dict):
                yield from _fields(at + mark, form[key], spec, (*above, form))


def _forms(schema, spec):
    """The schema, and all that it refers to or is a choice of."""
    yield schema
    if "$ref" in schema:
        yield from _forms(spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]], spec)
    for key in ("anyOf", "oneOf", "allOf"):
        for part in schema.get(key, ()):
            yield from _forms(part, spec)
