"""Checks data against a JSON Schema."""

from __future__ import annotations

import re
from typing import Any

from reach_mq.protocol.errors import ConfigError, did_you_mean


class GivenSchema:
    """A JSON Schema that was given in place of annotations."""

    def __init__(self, schema: dict[str, Any], option: str) -> None:
        import jsonschema  # slow to import, and few agents need it
        from referencing import Registry

        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ConfigError(f"`{option}` is not a JSON Schema: {error.message:.200}") from None
        self._validator = kind(schema, registry=Registry())  # an empty registry fetches no remote `$ref`

    def problem(self, value: Any) -> str | None:
        try:
            error = next(iter(self._validator.iter_errors(value)), None)
        except Exception as broken:
            return f"the schema cannot be applied ({broken!s:.200})"
        if error is None:
            return None
        place = ".".join(map(str, error.absolute_path)) or "value"
        if error.validator == "additionalProperties":
            known = error.schema.get("properties", {})  # type: ignore[union-attr]
            patterns = error.schema.get("patternProperties", {})  # type: ignore[union-attr]
            unlisted = set(error.instance) - set(known)  # type: ignore[arg-type]
            name = min(each for each in unlisted if not any(re.search(pattern, each) for pattern in patterns))
            return f"{place:.200}: unknown `{name:.100}`.{did_you_mean(name, known)}".removesuffix(".")
        # The library's other messages quote the value, which may be secret.
        wanted = f"must have {error.validator} {error.validator_value!r:.200}"
        return f"{place:.200}: {error.message if error.validator == 'required' else wanted}"
