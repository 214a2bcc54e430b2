"""The keys of a workflow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    field_validator,
    model_validator,
)

from reach_mq.client.requests import MAX_TIMEOUT
from reach_mq.manifest.fields import (
    Callee,
    CapabilityName,
    OneOrMany,
    Part,
    Text,
    Version,
)
from reach_mq.manifest.offer import Offer
from reach_mq.manifest.paths import FieldPath, Reference, Steps
from reach_mq.manifest.reader import Location
from reach_mq.manifest.schemas import AnySchema
from reach_mq.manifest.sharing import Budgets, Timetables
from reach_mq.workflows import waits

MAX_NODES = 500
ERRORS = "_errors"
TESTS = ("equals", "not_equals", "in", "not_in", "exists", "gt", "gte", "lt", "lte")
# In a mapping of parameters, the name of the one path that stands for all of them.
WHOLE = ""


class Source(Part):
    """Where one value comes from: a path, `{ref, default}` or `{value}`."""

    ref: Reference | None = None
    default: Any = None
    value: Any = None

    @model_validator(mode="wrap")
    @classmethod
    def _read(cls, written: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        source = validate(written if isinstance(written, dict) else {"ref": written})
        if source.model_fields_set != {"value"} and (not source.ref or "value" in source.model_fields_set):
            raise ValueError("Write a path, `{ref: path, default: ...}` or `{value: ...}`.")
        return source

    @property
    def has_default(self) -> bool:
        return "default" in self.model_fields_set


def _path_or_mapping(written: Any) -> Any:
    if not isinstance(written, str | dict):
        raise ValueError("Expected one path, or a mapping of names to paths.")
    if isinstance(written, dict) and WHOLE in written:
        raise ValueError("A name cannot be empty.")
    return {WHOLE: written} if isinstance(written, str) else written


Sources = Annotated[dict[str, Source], BeforeValidator(_path_or_mapping)]


def _check_bound(bound: Any) -> Any:
    if isinstance(bound, bool) or not isinstance(bound, int | float | str):
        raise ValueError("Expected a number, or text such as a date.")
    return bound


Bound = Annotated[Any, AfterValidator(_check_bound)]


class Condition(Part):
    """Holds when everything written in it holds."""

    ref: Reference | None = None
    equals: Any = None
    not_equals: Any = None
    in_: list[Any] = Field(default_factory=list, alias="in")
    not_in: list[Any] = Field(default_factory=list)
    exists: bool = True
    gt: Bound = None
    gte: Bound = None
    lt: Bound = None
    lte: Bound = None
    all_: list[Condition] = Field(default_factory=list, alias="all", min_length=1)
    any_: list[Condition] = Field(default_factory=list, alias="any", min_length=1)
    not_: Condition | None = Field(None, alias="not")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if bool(self.ref) != bool(self.tests) or not (self.ref or self.all_ or self.any_ or self.not_):
            raise ValueError(f"Give `ref` and a test ({', '.join(TESTS)}), or `all`, `any` or `not`.")
        return self

    @cached_property
    def tests(self) -> dict[str, Any]:
        written = {name.removesuffix("_"): getattr(self, name) for name in self.model_fields_set}
        return {test: written[test] for test in TESTS if test in written}

    def leaves(self, at: Location) -> Iterator[tuple[Location, Steps, Condition]]:
        """Each part that tests a path."""
        if self.ref:
            yield at, self.ref, self
        for key, parts in (("all", self.all_), ("any", self.any_)):
            for index, part in enumerate(parts):
                yield from part.leaves((*at, key, index))
        if self.not_:
            yield from self.not_.leaves((*at, "not"))


class Stop(Condition):
    code: Text = Field("stopped", min_length=1)
    message: Text | None = None


class Use(NamedTuple):
    """One mention of a path. `needed` means that there is no going on without its value."""

    at: Location
    ref: Steps
    needed: bool


def uses_of(sources: dict[str, Source], *at: str) -> Iterator[Use]:
    for name, source in sources.items():
        if source.ref:
            yield Use((*at, name), source.ref, not source.has_default)


def _check_node_id(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", name) or name in ("payload", "item", ERRORS):
        raise ValueError(f"Use 1 to 64 letters, digits, `_` and `-`, but not payload, item or {ERRORS}.")
    return name


def _read_question(written: Any) -> Any:
    parts = {WHOLE: written} if waits.is_one_value(written) else _path_or_mapping(written)
    return {name: waits.as_source(part) for name, part in parts.items()}


Question = Annotated[dict[str, Source], BeforeValidator(_read_question)]
LongMilliseconds = Annotated[int, Field(gt=0, le=MAX_TIMEOUT * 1000)]


class Wait(Part):
    """All but `name` may also stand beside `wait`, as keys of the node."""

    name: Annotated[Text, AfterValidator(waits.check_signal)] = ""
    question: Question | None = None
    schema_: AnySchema | None = Field(None, alias="schema")
    timeout_ms: LongMilliseconds | None = None


def _route_key_or_mapping(written: Any) -> Any:
    return {"route_key": written} if isinstance(written, str) else written


class Undo(Part):
    route_key: Callee
    input_from: Sources | None = None


class Node(Part):
    node_id: Annotated[Text, AfterValidator(_check_node_id)]
    route_key: Callee = ""  # empty in a node that waits or sleeps
    wait: Annotated[Wait | None, BeforeValidator(waits.as_mapping)] = None
    question: Question | None = None
    schema_: AnySchema | None = Field(None, alias="schema")
    sleep_ms: int | None = Field(None, ge=0, le=MAX_TIMEOUT * 1000)
    undo: Annotated[Undo | None, BeforeValidator(_route_key_or_mapping)] = None
    after: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    condition: Condition | None = None
    for_each: Source | None = None
    input_from: Sources | None = None
    transform: dict[str, dict[str, Any]] = Field(default_factory=dict)
    # Written but empty, it allows nothing.
    allow_fields: Annotated[list[FieldPath] | None, OneOrMany, BeforeValidator(lambda given: given or [])] = (
        None
    )
    mask: Annotated[list[FieldPath], OneOrMany] = Field(default_factory=list)
    stop_if: Stop | None = None
    on_error: Literal["fail", "skip"] = "fail"
    idempotency_key: Annotated[list[Reference], OneOrMany] = Field(default_factory=list)
    timeout_ms: LongMilliseconds | None = None
    priority: int | None = Field(None, ge=0, le=9)

    @cached_property
    def awaited(self) -> Wait | None:
        """Its `wait`, with the keys that stand beside it."""
        if not self.wait:
            return None
        beside = {name: getattr(self, name) for name in Wait.model_fields.keys() & self.model_fields_set}
        given = {name: value for name, value in beside.items() if value is not None}
        return self.wait.model_copy(update={"name": self.wait.name or self.node_id, **given})

    @property
    def needs_a_journal(self) -> bool:
        return bool(self.wait or self.undo) or self.sleep_ms is not None

    def callees(self) -> Iterator[tuple[Location, str]]:
        if self.route_key:
            yield ("route_key",), self.route_key
        if self.undo:
            yield ("undo", "route_key"), self.undo.route_key

    def questions(self) -> Iterator[tuple[tuple[str, ...], dict[str, Source]]]:
        if self.question:
            yield ("question",), self.question
        if self.wait and self.wait.question:
            yield ("wait", "question"), self.wait.question

    @cached_property
    def inputs(self) -> dict[str, Source]:
        if self.input_from is not None:
            return self.input_from
        return {WHOLE: Source.model_validate("item" if self.for_each else "payload")}

    def tested(self) -> Iterator[tuple[Location, Steps, Condition]]:
        for key, condition in (("condition", self.condition), ("stop_if", self.stop_if)):
            if condition:
                yield from condition.leaves((key,))

    @cached_property
    def uses(self) -> list[Use]:
        return [
            *(Use(at, ref, False) for at, ref, _ in self.tested()),
            *uses_of({WHOLE: self.for_each} if self.for_each else {}, "for_each"),
            *uses_of(self.inputs, "input_from"),
            *(Use(("idempotency_key", index), ref, True) for index, ref in enumerate(self.idempotency_key)),
            *(use for at, question in self.questions() for use in uses_of(question, *at)),
            *uses_of((self.undo and self.undo.input_from) or {}, "undo", "input_from"),
        ]

    @cached_property
    def waits_for(self) -> frozenset[str]:
        # Only its `stop_if` may read a node's own output. An `undo` that does has an error of its own.
        own = {("stop_if", self.node_id), ("undo", self.node_id)}
        named = {use.ref[0] for use in self.uses if (use.at[0], use.ref[0]) not in own}
        return frozenset(named - {"payload", "item"} | set(self.after))

    @cached_property
    def needs(self) -> frozenset[str]:
        """The nodes without whose output this one is skipped."""
        return self.waits_for & {use.ref[0] for use in self.uses if use.needed}


class Workflow(Offer):
    workflow: CapabilityName
    version: Version = "0"
    nodes: list[Node] = Field(min_length=1)
    output: Sources | None = None
    durable: bool | None = None
    budgets: Budgets = Field(default_factory=dict)
    schedules: Timetables = Field(default_factory=list)

    @field_validator("group_by")
    @classmethod
    def _within_payload(cls, path: str | None) -> str | None:
        """Every other path in a workflow starts at `payload`, so this one may too."""
        if path == "payload":
            raise ValueError("Name one value in it, as in `payload.conversation_id`.")
        if path and path.startswith("payload.meta."):
            raise ValueError(
                "A param named `meta` cannot group. For the caller's meta, leave out `payload.`."
            )
        return path and path.removeprefix("payload.")

    @model_validator(mode="before")
    @classmethod
    def _within_limit(cls, written: Any) -> Any:
        nodes = written.get("nodes") if isinstance(written, dict) else None
        if isinstance(nodes, list) and len(nodes) > MAX_NODES:
            raise ValueError(
                f"{len(nodes):,} nodes are over the limit of {MAX_NODES}. Nest workflows instead."
            )
        return written

    @cached_property
    def by_id(self) -> dict[str, Node]:
        return {node.node_id: node for node in self.nodes}

    @cached_property
    def is_durable(self) -> bool:
        return self.durable or any(node.needs_a_journal for node in self.nodes)

    def callees(self) -> Iterator[tuple[Location, str]]:
        """Each capability that it names, undos included, located from the top of the file."""
        for index, node in enumerate(self.nodes):
            for at, name in node.callees():
                yield ("nodes", index, *at), name

    def uses(self) -> Iterator[tuple[Node | None, Use]]:
        """Each mention of a path, located from the top of the file, with its node (none in `output`)."""
        for index, node in enumerate(self.nodes):
            for use in node.uses:
                yield node, use._replace(at=("nodes", index, *use.at))
        for use in uses_of(self.output or {}, "output"):
            yield None, use
