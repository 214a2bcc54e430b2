"""`input_schema` and `output_schema`: field by field, or as a JSON Schema."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import Annotated, Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from pydantic import AfterValidator, TypeAdapter, ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from reach_mq.files.reference import JSON_SCHEMA as FILE_SCHEMA
from reach_mq.manifest.reader import spelling
from reach_mq.protocol.errors import did_you_mean

JsonSchema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "array", "object", "file")
KEYWORDS = {
    **{word: word for word in ("type", "description", "default", "enum", "minimum", "maximum", "pattern")},
    "min_length": "minLength",
    "max_length": "maxLength",
}
SCHEMA_WORDS = ("type", "required", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "$schema")
_BOOLEAN = TypeAdapter(bool)


def json_schema(written: dict[str, Any]) -> JsonSchema:
    """The JSON Schema that `written` means. Raises ValueError if it means none."""
    is_json_schema = written.get("type") == "object" and "properties" in written
    return _checked(deepcopy(written) if is_json_schema else _from_fields(written))


def any_schema(written: dict[str, Any]) -> JsonSchema:
    """As `json_schema`, for a value that need not be an object."""
    # A field is a mapping, so these words are not the names of fields unless they have one.
    has_keyword = any(not isinstance(written[key], dict) for key in written.keys() & SCHEMA_WORDS)
    fields = written.get("properties")
    has_fields = isinstance(fields, dict) and all(isinstance(field, dict) for field in fields.values())
    if not has_keyword and not has_fields:
        return _checked(_from_fields(written))
    if strays := [key for key in written if isinstance(written[key], dict) and not _is_keyword(key)]:
        raise ValueError(f"This is a JSON Schema, so the field `{strays[0]}` belongs under `properties`.")
    return _checked(deepcopy(written))


def _is_keyword(key: str) -> bool:
    unchecked = ("$defs", "definitions", "default", "then", "else", "dependencies")
    return key in Draft202012Validator.VALIDATORS or key in unchecked or key.startswith("x-")


def _checked(schema: JsonSchema) -> JsonSchema:
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("`$schema` must be the URL of a JSON Schema draft.")
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"At `{'.'.join(map(str, error.path))}`: {error.message}.") from None
    for part in _subschemas(schema):
        _check_references(part, schema)
        _restore_words(part)
    for name, field in schema.get("properties", {}).items():
        has_default = isinstance(field, dict) and field.get("default") is not None
        if has_default and (why := misfit(field["default"], field, schema)):
            raise ValueError(f"The default of `{name}` does not fit: {why}.")
    return schema


Schema = Annotated[JsonSchema, AfterValidator(json_schema)]
AnySchema = Annotated[JsonSchema, AfterValidator(any_schema)]


def misfit(value: Any, part: JsonSchema, root: JsonSchema) -> str | None:
    """Why `value` does not fit `part` of the schema `root`; None if it does."""
    validator = validator_for(root, Draft202012Validator)(root, registry=Registry()).evolve(schema=part)
    try:
        return next((error.message for error in validator.iter_errors(value)), None)
    except (Unresolvable, RecursionError):
        return "its schema has a `$ref` that leads nowhere"


def with_defaults(schema: JsonSchema | None, params: dict[str, Any]) -> dict[str, Any]:
    fields = schema.get("properties", {}) if schema else {}
    return params | {
        name: deepcopy(field["default"])
        for name, field in fields.items()
        if name not in params and isinstance(field, dict) and "default" in field
    }


def _from_fields(fields: dict[str, Any]) -> JsonSchema:
    schema: JsonSchema = {"type": "object", "properties": {}, "required": []}
    for name, field in fields.items():
        if not isinstance(field, dict):
            raise ValueError(
                f"Write the field as `{name}: {{type: string}}`, "
                "or give a JSON Schema, which has `type: object` and `properties`."
            )
        known = [*KEYWORDS, "required"]
        if (unknown := next((key for key in field if key not in known), None)) is not None:
            hint = did_you_mean(unknown, known) or f" Known: {', '.join(known)}."
            raise ValueError(f"Unknown key `{unknown}` in the field `{name}`.{hint}")
        if (kind := field.get("type", "string")) not in TYPES:
            hint = did_you_mean(str(kind), TYPES) or f" Known: {', '.join(TYPES)}."
            raise ValueError(f"Unknown type `{kind}` in the field `{name}`.{hint}")
        try:
            if _BOOLEAN.validate_python(field.get("required", False)):
                schema["required"].append(name)
        except ValidationError:
            raise ValueError(f"In the field `{name}`, `required` must be true or false.") from None
        keywords = KEYWORDS | (
            {"min_length": "minItems", "max_length": "maxItems"} if kind == "array" else {}
        )
        schema["properties"][name] = {keywords[key]: field[key] for key in field if key != "required"}
        if kind == "file":
            schema["properties"][name] = (
                deepcopy(FILE_SCHEMA) | schema["properties"][name] | {"type": "object"}
            )
    return schema


def _subschemas(schema: Any) -> Iterator[JsonSchema]:
    if isinstance(schema, dict):
        yield schema
        for part in DRAFT202012.subresources_of(schema):
            yield from _subschemas(part)


def _check_references(part: JsonSchema, root: JsonSchema) -> None:
    """A validator would fetch a reference to a URL, so only those within the schema are allowed."""
    for reference in filter(None, (part.get("$ref"), part.get("$dynamicRef"))):
        try:
            Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference)
        except (Unresolvable, ValueError):
            raise ValueError(f"The reference `{reference}` must point to a part of this schema.") from None


def _restore_words(part: JsonSchema) -> None:
    """Where the type is string, an unquoted `1.10` or `42` is the word."""
    if part.get("type") == "string":
        part.update({key: spelling(part[key]) for key in ("default", "const") if key in part})
        if "enum" in part:
            part["enum"] = [spelling(word) for word in part["enum"]]
