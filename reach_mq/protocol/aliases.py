"""Reads a model by the names under which it is written, as well as by those that it declares for reading.

A model is sent with its serialization aliases. Where those differ from what it reads, pydantic would ignore
the value and give the field its default.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Protocol

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

Schema = dict[str, Any]
Path = list[str | int]

_HAVE_FIELDS = ("model-fields", "typed-dict", "dataclass-args")
# These keys of a core schema hold the user's own values, or what has no part in validation.
_LEFT_ALONE = {"metadata", "serialization", "default", "expected", "members", "config", "computed_fields"}


class Reader(Protocol):
    def validate_json(self, input: bytes, /) -> Any: ...
    def validate_python(self, input: Any, /) -> Any: ...


def reader_for(kind: Any) -> Reader:
    try:
        return _remembered(kind, repr(kind))
    except TypeError:  # the type cannot be hashed
        return reader_of(TypeAdapter(kind))


@lru_cache(256)
def _remembered(kind: Any, _spelling: str) -> Reader:
    """Unions of the same types are equal in any order, so the spelling is a part of the key."""
    return reader_of(TypeAdapter(kind))


def reader_of(adapter: TypeAdapter[Any]) -> Reader:
    adapter.rebuild()
    widening = _Widening()
    schema = widening.of(adapter.core_schema, {})
    # Otherwise each model's own validator would be used again, and the changes ignored.
    return SchemaValidator(schema, _use_prebuilt=False) if widening.needed else adapter.validator


class _Widening:
    def __init__(self) -> None:
        self.needed = False

    def of(self, node: Any, config: Schema) -> Any:
        """A copy of this part of a core schema."""
        if type(node) in (list, tuple):
            return type(node)(self.of(item, config) for item in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # fields by their names, or a union's members by their tags
            return {key: self.of(value, config) for key, value in node.items()}
        config = node.get("config", config)
        schema = {key: value if key in _LEFT_ALONE else self.of(value, config) for key, value in node.items()}
        if schema.get("config", {}).get("validate_by_alias") is False:
            schema["config"] = config | {"validate_by_alias": True}  # the names to read are now aliases
        if schema.get("custom_init") and not schema.get("root_model"):
            return _renaming_for_own_init(schema)
        if schema["type"] in _HAVE_FIELDS:
            self._accept_written_names(schema["fields"], config)
        return self._skip_computed_fields(schema, config) if schema["type"] == "model-fields" else schema

    def _accept_written_names(self, fields: Schema | list[Schema], config: Schema) -> None:
        by_name = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
        accepted = {name: _accepted(name, field, config) for name, field in by_name.items()}
        taken = [path for paths in accepted.values() for path in paths]
        for name, field in by_name.items():
            written = [field.get("serialization_alias") or name]
            if written not in taken:
                accepted[name].append(written)
                self.needed = True
            field["validation_alias"] = accepted[name]

    def _skip_computed_fields(self, schema: Schema, config: Schema) -> Schema:
        """They are written too, and must neither be refused as unknown nor be kept as extras."""
        computed = {each.get("alias") or each["property_name"] for each in schema.get("computed_fields", ())}
        computed -= schema["fields"].keys()
        extra = schema.get("extra_behavior") or config.get("extra_fields_behavior")
        if not computed or extra not in ("forbid", "allow"):
            return schema
        self.needed = True
        ignored = {
            "type": "model-field",
            "schema": {"type": "default", "schema": {"type": "any"}, "default": 0},
        }
        schema["fields"] |= dict.fromkeys(computed, ignored)

        def drop(validated: tuple[Schema, Schema | None, set[str]]) -> tuple[Schema, Schema | None, set[str]]:
            values, extras, given = validated
            return {name: values[name] for name in values if name not in computed}, extras, given - computed

        return {"type": "function-after", "function": {"type": "no-info", "function": drop}, "schema": schema}


def _renaming_for_own_init(model: Schema) -> Schema:
    """An `__init__` of the model's own calls its original validator, so that must be given the names it knows."""
    inner = model["schema"]
    while inner["type"] != "model-fields":  # the model's validators are wrapped around its fields
        inner = inner["schema"]
    choices = [field["validation_alias"] for field in inner["fields"].values() if "validation_alias" in field]
    known_as = {paths[-1][0]: paths[0][0] for paths in choices if len(paths[0]) == len(paths[-1]) == 1}

    def rename(data: Any) -> Any:
        return (
            {known_as.get(key, key): value for key, value in data.items()} if isinstance(data, dict) else data
        )

    function = {"type": "no-info", "function": rename}
    reference = {"ref": model.pop("ref")} if "ref" in model else {}
    return {"type": "function-before", "function": function, "schema": model, **reference}


def _accepted(name: str, field: Schema, config: Schema) -> list[Path]:
    """The paths under which pydantic looks for the field's value."""
    alias = field.get("validation_alias")
    if not alias or config.get("validate_by_alias") is False:
        return [[name]]
    if isinstance(alias, str):
        paths: list[Path] = [[alias]]
    else:
        paths = list(alias) if isinstance(alias[0], list) else [alias]
    return [*paths, [name]] if config.get("validate_by_name") else paths
