"""Reads a model by the names under which it is written, as well as by those that it declares for reading.

A model is sent with its serialization aliases. Where those differ from what it reads, pydantic would ignore
the value and give the field its default.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, Protocol, TypeVar

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

T = TypeVar("T")
Schema = dict[str, Any]
Path = list[str | int]

#: The two ways in which a model is read. They show in the places of errors, where they mean nothing to a user.
VARIANTS = ("(in part)", "(whole)")
_HAVE_FIELDS = ("model-fields", "typed-dict", "dataclass-args")
# These keys of a core schema hold the user's own values, or what has no part in validation.
_LEFT_ALONE = {"metadata", "serialization", "default", "expected", "members", "config", "computed_fields"}


class Reader(Protocol):
    def validate_json(self, input: bytes, /) -> Any: ...
    def validate_python(self, input: Any, /) -> Any: ...


def once_per_type(make: Callable[[Any], T]) -> Callable[[Any], T]:
    @lru_cache(256)
    def remembered(kind: Any, _spelling: str) -> T:
        """Unions of the same types are equal in any order, so the spelling is a part of the key."""
        return make(kind)

    @wraps(make)
    def made_for(kind: Any) -> T:
        try:
            return remembered(kind, repr(kind))
        except TypeError:  # the type cannot be hashed
            return make(kind)

    return made_for


@once_per_type
def reader_for(kind: Any) -> Reader:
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
        if node.get("custom_init") and not node.get("root_model"):
            return self._renaming_for_own_init(node, config)
        schema = {key: value if key in _LEFT_ALONE else self.of(value, config) for key, value in node.items()}
        if schema.get("config", {}).get("validate_by_alias") is False:
            schema["config"] = config | {"validate_by_alias": True}  # the names to read are now aliases
        return self._reading_written_names(schema, config) if schema["type"] in _HAVE_FIELDS else schema

    def _reading_written_names(self, schema: Schema, config: Schema) -> Schema:
        names = _Names(schema["fields"], config)
        self.needed |= bool(names.in_whole)
        part = self._skip_computed_fields(schema | {"fields": names.fields_with(names.in_any)}, config)
        if names.in_any == names.in_whole:
            return part
        whole = self._skip_computed_fields(schema | {"fields": names.fields_with(names.in_whole)}, config)
        reference = {"ref": schema["ref"]} if "ref" in schema else {}
        for variant in (part, whole):
            variant.pop("ref", None)
        return {
            "type": "tagged-union",
            "choices": dict(zip(VARIANTS, (part, whole), strict=True)),
            "discriminator": lambda data: VARIANTS[names.is_whole(data)],
            **reference,
        }

    def _renaming_for_own_init(self, model: Schema, config: Schema) -> Schema:
        """An `__init__` of the model's own calls its original validator, so that must get the names it knows."""
        inner = model["schema"]
        while inner["type"] != "model-fields":  # the model's validators are wrapped around its fields
            inner = inner["schema"]
        names = _Names(inner["fields"], config)
        self.needed |= bool(names.in_whole)
        reference = {"ref": model["ref"]} if "ref" in model else {}
        without_reference = {key: value for key, value in model.items() if key != "ref"}
        function = {"type": "no-info", "function": names.renamed}
        return {"type": "function-before", "function": function, "schema": without_reference, **reference}

    def _skip_computed_fields(self, schema: Schema, config: Schema) -> Schema:
        """They are written too, and must neither be refused as unknown nor be kept as extras."""
        computed = {each.get("alias") or each["property_name"] for each in schema.get("computed_fields", ())}
        computed -= set(schema["fields"]) if schema["type"] == "model-fields" else computed
        extra = schema.get("extra_behavior") or config.get("extra_fields_behavior")
        if not computed or extra not in ("forbid", "allow"):
            return schema
        self.needed = True
        ignored = {
            "type": "model-field",
            "schema": {"type": "default", "schema": {"type": "any"}, "default": 0},
        }
        schema = schema | {"fields": schema["fields"] | dict.fromkeys(computed, ignored)}

        def drop(validated: tuple[Schema, Schema | None, set[str]]) -> tuple[Schema, Schema | None, set[str]]:
            values, extras, given = validated
            return {name: values[name] for name in values if name not in computed}, extras, given - computed

        return {"type": "function-after", "function": {"type": "no-info", "function": drop}, "schema": schema}


class _Names:
    """The names under which a model's fields are written, and which it would not read."""

    def __init__(self, fields: Schema | list[Schema], config: Schema) -> None:
        self._as_list = isinstance(fields, list)
        self._fields = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
        self._accepted = {name: _accepted(name, field, config) for name, field in self._fields.items()}
        self._written = {
            name: field.get("serialization_alias") or name
            for name, field in self._fields.items()
            if not field.get("serialization_exclude")
        }
        taken = [path for paths in self._accepted.values() for path in paths]
        # In other data than the model's own, such as a webhook's, a field's plain name may mean something else.
        # So that is read only where all fields are there as the model writes them.
        self.in_whole = {name: written for name, written in self._written.items() if [written] not in taken}
        self.in_any = {name: written for name, written in self.in_whole.items() if written != name}

    def is_whole(self, data: Any) -> bool:
        return isinstance(data, dict) and all(written in data for written in self._written.values())

    def fields_with(self, further: dict[str, str]) -> Schema | list[Schema]:
        fields = {
            name: field
            | {"validation_alias": self._accepted[name] + ([[further[name]]] if name in further else [])}
            for name, field in self._fields.items()
        }
        return list(fields.values()) if self._as_list else fields

    def renamed(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for name, written in (self.in_whole if self.is_whole(data) else self.in_any).items():
            known, *deeper = self._accepted[name][0]
            if written in data and known not in data and not deeper:
                data[known] = data.pop(written)
        return data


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
