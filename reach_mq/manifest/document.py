"""A file that a person wrote, and what is wrong with it, by line and column."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from reach_mq.manifest.reader import MAX_BYTES, Location, Position, Unreadable, parse
from reach_mq.protocol.errors import ConfigError, did_you_mean

Model = TypeVar("Model", bound=BaseModel)
Severity = Literal["error", "warning"]

# Each suggestion searches all known names, so a file that is wrong throughout is not read to its end.
MAX_PROBLEMS = 100


@dataclass(frozen=True)
class Finding:
    """Something wrong at a location in the data."""

    at: Location
    message: str
    severity: Severity = "error"


@dataclass(frozen=True)
class Problem:
    """A finding, placed in its file."""

    file: str
    line: int | None
    column: int | None
    place: str
    severity: Severity
    message: str

    def __str__(self) -> str:
        where = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        return ": ".join(part for part in (where, self.severity, self.place, self.message) if part)


class InvalidFile(ConfigError):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = problems


@dataclass(frozen=True)
class Document:
    name: str
    data: Any = None
    positions: dict[Location, Position] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Document:
        def refusal(message: str, position: Position | None = None) -> InvalidFile:
            return cls(str(path), None, {(): position} if position else {}).refusal([Finding((), message)])

        try:
            with path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
            if len(raw) > MAX_BYTES:
                raise refusal(f"The file is larger than the limit of {MAX_BYTES // 2**20} MiB.")
            return cls(str(path), *parse(raw.decode("utf-8-sig"), is_json=path.suffix.lower() == ".json"))
        except OSError as error:
            raise refusal(f"Cannot read the file: {error.strerror}.") from None
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise refusal("The file is not UTF-8. Save it as UTF-8.", (line, 1)) from None
        except Unreadable as error:
            raise refusal(str(error), error.position) from None

    def validate(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.data)
        except ValidationError as invalid:
            errors = invalid.errors()[:MAX_PROBLEMS]
            raise self.refusal(Finding(error["loc"], _explain(error, model)) for error in errors) from None

    def place(self, finding: Finding) -> Problem:
        at: Location = ()
        for part in finding.at:
            if (*at, part) in self.positions:
                at = (*at, part)
            elif part != 0:  # a lone item may be written without its list
                break
        line, column = self.positions.get(at, (None, None))
        parts = at if self.positions else finding.at
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
        return Problem(self.name, line, column, place.removeprefix("."), finding.severity, finding.message)

    def refusal(self, findings: Iterable[Finding]) -> InvalidFile:
        return InvalidFile(sorted(map(self.place, findings), key=lambda problem: problem.line or 0))

    @contextmanager
    def blame(self, *at: str | int) -> Iterator[None]:
        """Give this location to a ConfigError that has none."""
        try:
            yield
        except InvalidFile:
            raise
        except ConfigError as error:
            raise self.refusal([Finding(at, error.message)]) from error.__cause__


def _explain(error: ErrorDetails, model: type[BaseModel]) -> str:
    match error["type"]:
        case "extra_forbidden":
            key = str(error["loc"][-1])
            known = _keys_at(model, error["loc"][:-1])
            return f"Unknown key `{key}`." + (did_you_mean(key, known) or f" Known: {', '.join(known)}.")
        case "missing":
            return f"The key `{error['loc'][-1]}` is missing."
        case "value_error":
            return str(error["ctx"]["error"])
        case _ if error["input"] is None:
            return "The value is empty. Fill it in or remove it."
        case "model_type" | "dict_type":
            return "Expected a mapping of `key: value` pairs."
        case "list_type":
            return "Expected a list, such as [a, b]."
        case "string_type":
            return "Expected text. Quote it if it holds `: ` or starts with a bracket."
    return error["msg"] + "."


def _keys_at(model: type[BaseModel], at: Location) -> list[str]:
    fields = {info.alias or name: info for name, info in model.model_fields.items()}
    for depth, part in enumerate(at):
        if part in fields and (inner := _model_in(fields[str(part)].annotation)):
            return _keys_at(inner, at[depth + 1 :])
    return list(fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
