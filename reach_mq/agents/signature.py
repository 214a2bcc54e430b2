"""Reads a handler's signature, once: the model of its params, its result, and where its context goes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Annotated, Any, get_args, get_origin

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic.errors import PydanticUserError

from reach_mq.agents.context import Context
from reach_mq.agents.function import Function
from reach_mq.agents.results import BadResult
from reach_mq.agents.secret_defaults import without_secret_defaults
from reach_mq.agents.sync_context import SyncContext
from reach_mq.protocol.aliases import reader_of
from reach_mq.protocol.codec import as_known_type, explain, uncarriable, unwritable
from reach_mq.protocol.errors import ConfigError

Parameter = inspect.Parameter
# With this a NaN is refused later, and not quietly turned into null.
_KEEP_NAN = ConfigDict(ser_json_inf_nan="constants")


class Signature:
    def __init__(self, function: Function, *, typed_params: bool, typed_result: bool) -> None:
        """Params or a result that were given a JSON Schema are not `typed`, and their annotations are ignored."""
        self.typed_params, self._function = typed_params, function
        parameters = list(function.signature.parameters.values())
        self.context = next((p for p in parameters if _context_kind(p.annotation)), None)
        self.wants_sync_context = bool(self.context and _context_kind(self.context.annotation) is SyncContext)
        try:
            self._read_params([p for p in parameters if p is not self.context and not self._is_fixed(p)])
            self._read_result(function.signature.return_annotation if typed_result else Any)
        except PydanticUserError as error:
            raise ConfigError(f"`{function.name}` takes or returns {uncarriable(error)}") from None

    def as_annotated(self, value: Any) -> Any:
        """The result, or one chunk of a generator, as its annotation has it. Raises `BadResult`."""
        if self._result is None:
            return value
        try:
            validated = self._result_reader.validate_python([value])
            return self._result.dump_python(validated, mode="json", by_alias=True, fallback=as_known_type)[0]
        except ValidationError as error:
            # The value was wrapped in a list, so each problem's place begins with its index.
            problems = explain(error).replace("0.", "", 1).removeprefix("0: ")
            message = f"The result does not fit its annotation: {problems}."
        except Exception as error:
            message = unwritable("result", "invalid_result", value, error).message
        raise BadResult("invalid_result", message)

    def _is_fixed(self, parameter: Parameter) -> bool:
        """Whether a partial has bound what no caller could send, such as a connection."""
        if not self.typed_params or parameter.name not in self._function.bound:
            return False
        try:
            TypeAdapter(
                Any if parameter.annotation is Parameter.empty else parameter.annotation
            ).json_schema()
        except PydanticUserError:
            return True
        return False

    def _read_params(self, parameters: list[Parameter]) -> None:
        named = [p for p in parameters if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        for p in named:
            if p.name == "ctx" and p.annotation is Parameter.empty:
                raise ConfigError(
                    f"Annotate `ctx` of `{self._function.name}` as `Context`, or as `SyncContext` in a `def`. "
                    "A lambda cannot take a context."
                )
        # If the only parameter is a pydantic model, the params are that model's fields.
        self.model_param = (
            named[0].name if len(parameters) == len(named) == 1 and _is_model(named[0].annotation) else None
        )
        # Fields get neutral names, because a param may be called `json`, `schema` or `_id`.
        self.param_of_field = {f"field{index}_": p.name for index, p in enumerate(named)}
        if self.model_param:
            model: type[BaseModel] = named[0].annotation
            open_ended = model.model_config.get("extra") in ("allow", "ignore")
        else:
            open_ended = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
            fields: dict[str, Any] = dict(zip(self.param_of_field, map(self._field, named), strict=True))
            model = create_model(
                "Params", __config__=ConfigDict(extra="allow" if open_ended else "forbid"), **fields
            )
        self.input_schema = without_secret_defaults(model.model_json_schema())
        self.params = reader_of(TypeAdapter(model))
        # This is None if the handler takes any param.
        self.known_params = None if open_ended else _input_names(model)
        #: The names under which a caller's own copy of the model is sent.
        self.written_params = {
            field.serialization_alias or name
            for name, field in model.model_fields.items()
            if not field.exclude
        }

    def _field(self, parameter: Parameter) -> tuple[Any, Any]:
        name, bound = parameter.name, self._function.bound
        if not self.typed_params:
            return Any, Field(None, alias=name)
        kind = Any if parameter.annotation is Parameter.empty else parameter.annotation
        default = ... if parameter.default is Parameter.empty else parameter.default
        if name in bound:
            # A schema never shows what a factory makes.
            default = Field(default_factory=partial(_as_default, bound[name]))
        return Annotated[kind, Field(alias=name)], default

    def _read_result(self, annotation: Any) -> None:
        kind: Any = Any if annotation is inspect.Signature.empty else annotation
        if get_origin(kind) in (Awaitable, Coroutine):
            kind = next(reversed(get_args(kind)), Any)
        if self._function.is_generator:
            kind = next(iter(get_args(kind)), Any)
        # It is wrapped in a list, because a bare model would not take the config.
        self._result = None if kind is Any else TypeAdapter(list[kind], config=_KEEP_NAN)
        whole = TypeAdapter(list[kind] if self._function.is_generator else kind)
        self.output_schema = without_secret_defaults(whole.json_schema(mode="serialization"))
        if self._result:
            self._result_reader = reader_of(self._result)


def _context_kind(annotation: Any) -> type | None:
    """Also within a union or `Annotated`, and with the type of its state. Of both kinds, it is `Context`."""
    kinds = [get_origin(each) or each for each in (annotation, *get_args(annotation))]
    return next((kind for kind in (Context, SyncContext) if kind in kinds), None)


def _as_default(value: Any) -> Any:
    """As with any default, each task gets its own copy of what cannot be hashed, such as a list."""
    try:
        hash(value)
    except TypeError:
        return copy.deepcopy(value)
    return value


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _input_names(model: type[BaseModel]) -> set[str]:
    by_name = model.model_config.get("validate_by_name") or model.model_config.get("populate_by_name")
    names = set(model.model_fields) if by_name else set()
    for name, field in model.model_fields.items():
        names.update(filter(None, [field.serialization_alias]))
        alias = field.validation_alias or name
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            names.add(choice if isinstance(choice, str) else str(choice.path[0]))
    return names
