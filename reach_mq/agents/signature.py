"""Reads a handler's signature, once: the model of its params, its result, and where its context goes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, TypeAdapter, create_model
from pydantic.errors import PydanticUserError

from reach_mq.agents.context import Context, SyncContext
from reach_mq.protocol.errors import ConfigError, did_you_mean

Parameter = inspect.Parameter
# With this a NaN is refused later, and not quietly turned into null.
_KEEP_NAN = ConfigDict(ser_json_inf_nan="constants")


class Signature:
    def __init__(
        self, function: Callable[..., Any], *, is_generator: bool, typed_params: bool, typed_result: bool
    ) -> None:
        """Params or a result that were given a JSON Schema are not `typed`, and their annotations are ignored."""
        self.typed_params = typed_params
        self._name = getattr(function, "__qualname__", repr(function))
        try:
            signature = inspect.signature(function, eval_str=True)
            parameters = list(signature.parameters.values())
            self.context = next((p for p in parameters if _is_context(p.annotation)), None)
            self.positional = [p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY]
            self._read_params([p for p in parameters if p is not self.context])
            self._read_result(signature.return_annotation if typed_result else Any, is_generator)
        except NameError as error:
            raise ConfigError(
                f"The annotations of `{self._name}` cannot be read: {error}. Define or import it at module level."
            ) from None
        except PydanticUserError as error:
            raise ConfigError(
                f"`{self._name}` takes or returns a type that JSON cannot carry: {error.message.splitlines()[0]:.200}"
            ) from None

    def _read_params(self, parameters: list[Parameter]) -> None:
        named = [p for p in parameters if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        for p in named:
            if p.name == "ctx" and p.annotation is Parameter.empty:
                raise ConfigError(
                    f"Annotate `ctx` of `{self._name}` as `Context`, or as `SyncContext` in a `def`."
                )
        # If the only parameter is a pydantic model, the params are that model's fields.
        self.model_param = (
            named[0].name if len(parameters) == len(named) == 1 and _is_model(named[0].annotation) else None
        )
        # Fields get neutral names, because a param may be called `json`, `schema` or `_id`.
        self.param_of_field = {f"field{index}_": p.name for index, p in enumerate(named)}
        if self.model_param:
            self.model: type[BaseModel] = named[0].annotation
            open_ended = self.model.model_config.get("extra") in ("allow", "ignore")
        else:
            open_ended = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
            fields: dict[str, Any] = {
                field: _field(p, self.typed_params)
                for field, p in zip(self.param_of_field, named, strict=True)
            }
            self.model = create_model(
                "Params", __config__=ConfigDict(extra="allow" if open_ended else "forbid"), **fields
            )
        self.input_schema = self.model.model_json_schema()
        # This is None if the handler takes any param.
        self.known_params = None if open_ended else _input_names(self.model)

    def _read_result(self, annotation: Any, is_generator: bool) -> None:
        kind: Any = Any if annotation is inspect.Signature.empty else annotation
        if is_generator:
            kind = next(iter(get_args(kind)), Any)
        # It is wrapped in a list, because a bare model would not take the config.
        self.result = None if kind is Any else TypeAdapter(list[kind], config=_KEEP_NAN)
        self.output_schema = TypeAdapter(list[kind] if is_generator else kind).json_schema(
            mode="serialization"
        )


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
            name = min(set(error.instance) - set(known))  # type: ignore[arg-type]
            return f"{place:.200}: unknown `{name:.100}`.{did_you_mean(name, known)}".removesuffix(".")
        # The library's other messages quote the value, which may be secret.
        wanted = f"must have {error.validator} {error.validator_value!r:.200}"
        return f"{place:.200}: {error.message if error.validator == 'required' else wanted}"


def _is_context(annotation: Any) -> bool:
    return any(kind in (Context, SyncContext) for kind in (annotation, *get_args(annotation)))


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _field(parameter: Parameter, typed: bool) -> tuple[Any, Any]:
    if not typed:
        return Any, Field(None, alias=parameter.name)
    kind = Any if parameter.annotation is Parameter.empty else parameter.annotation
    default = ... if parameter.default is Parameter.empty else parameter.default
    return Annotated[kind, Field(alias=parameter.name)], default


def _input_names(model: type[BaseModel]) -> set[str]:
    by_name = model.model_config.get("validate_by_name") or model.model_config.get("populate_by_name")
    names = set(model.model_fields) if by_name else set()
    for name, field in model.model_fields.items():
        alias = field.validation_alias or name
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            names.add(choice if isinstance(choice, str) else str(choice.path[0]))
    return names
