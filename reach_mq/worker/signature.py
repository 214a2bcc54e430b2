"""Reads a handler's signature: its params, its result, and where its context goes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic.errors import PydanticUserError
from pydantic_core import to_json

from reach_mq.protocol.codec import explain
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.worker.context import Context, SyncContext

Parameter = inspect.Parameter
# So that a NaN is refused, and not quietly turned into null.
_KEEP_NAN = ConfigDict(ser_json_inf_nan="constants")


class Signature:
    def __init__(
        self, function: Callable[..., Any], *, is_generator: bool, typed_params: bool, typed_result: bool
    ) -> None:
        """A side that is not typed has a JSON Schema of its own, and its annotations are ignored."""
        self._typed = typed_params
        self._name = getattr(function, "__qualname__", repr(function))
        try:
            signature = inspect.signature(function, eval_str=True)
            parameters = list(signature.parameters.values())
            self.context = next((p for p in parameters if _is_context(p.annotation)), None)
            self._positional = [p.name for p in parameters if p.kind is Parameter.POSITIONAL_ONLY]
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
        self._whole = (
            named[0].name if len(parameters) == len(named) == 1 and _is_model(named[0].annotation) else None
        )
        # Fields get neutral names, because a param may be called `json`, `schema` or `_id`.
        self._fields = {f"field{index}_": p.name for index, p in enumerate(named)}
        if self._whole:
            self._model: type[BaseModel] = named[0].annotation
            open_ended = self._model.model_config.get("extra") in ("allow", "ignore")
        else:
            open_ended = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
            fields: dict[str, Any] = {
                field: _field(p, self._typed) for field, p in zip(self._fields, named, strict=True)
            }
            self._model = create_model(
                "Params", __config__=ConfigDict(extra="allow" if open_ended else "forbid"), **fields
            )
        self.input_schema = self._model.model_json_schema()
        self._known = None if open_ended else _input_names(self._model)

    def _read_result(self, annotation: Any, is_generator: bool) -> None:
        kind: Any = Any if annotation is inspect.Signature.empty else annotation
        if is_generator:
            kind = next(iter(get_args(kind)), Any)
        # Wrapped in a list, because a bare model would not take the config.
        self._result = None if kind is Any else TypeAdapter(list[kind], config=_KEEP_NAN)
        self.output_schema = TypeAdapter(list[kind] if is_generator else kind).json_schema(
            mode="serialization"
        )

    def bind(self, params: dict[str, Any]) -> dict[str, Any]:
        """The handler's arguments, but for the context. Raises `ReachError`."""
        if self._known is not None and (unknown := params.keys() - self._known):
            name, known = min(unknown), sorted(self._known)
            hint = did_you_mean(name, known) or f" It takes: {', '.join(known) or 'no params'}."
            raise ReachError("invalid_params", f"Unknown param `{name:.100}`.{hint}")
        try:
            # As JSON, so that strict types accept the only form in which they can travel.
            model = self._model.model_validate_json(to_json(params))
        except ValidationError as error:
            raise ReachError("invalid_params", f"Wrong params: {explain(error)}.") from None
        except Exception as error:
            raise ReachError("invalid_params", f"A validator raised {type(error).__name__}.") from None
        if self._whole:
            return {self._whole: model}
        if not self._typed:
            return params
        values = model.__dict__
        return {name: values[field] for field, name in self._fields.items()} | (
            model.__pydantic_extra__ or {}
        )

    def arrange(self, arguments: dict[str, Any], context: object) -> tuple[list[Any], dict[str, Any]]:
        if not self.context and not self._positional:
            return [], arguments
        keywords, own = dict(arguments), self.context.name if self.context else None
        if own and own not in self._positional:
            keywords[own] = context
        return [context if name == own else keywords.pop(name) for name in self._positional], keywords

    def check_result(self, value: Any) -> Any:
        """The result, or one chunk of a generator, as its annotation has it. Raises `ReachError`."""
        if self._result is None:
            return value
        try:
            return self._result.dump_python(
                self._result.validate_python([value]), mode="json", by_alias=True
            )[0]
        except ValidationError as error:
            problems = explain(error).replace("0.", "", 1).removeprefix("0: ")
            raise ReachError(
                "invalid_result", f"The result does not fit its annotation: {problems}."
            ) from None
        except Exception as error:
            raise ReachError(
                "invalid_result", f"The result cannot be written as JSON: {error!s:.200}"
            ) from None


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
