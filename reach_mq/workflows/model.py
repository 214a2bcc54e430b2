"""The keys of a workflow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from reach_mq.manifest.fields import (
    Callee,
    CapabilityName,
    Milliseconds,
    Offer,
    OneOrMany,
    Part,
    Text,
    Version,
)
from reach_mq.manifest.reader import Location
from reach_mq.workflows.paths import FieldPath, Reference, Steps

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


class Node(Part):
    node_id: Annotated[Text, AfterValidator(_check_node_id)]
    route_key: Callee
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
    timeout_ms: Milliseconds | None = None
    priority: int | None = Field(None, ge=0, le=9)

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
        ]

    @cached_property
    def waits_for(self) -> frozenset[str]:
        # Only its `stop_if` may read a node's own output.
        named = {use.ref[0] for use in self.uses if (use.at[0], use.ref[0]) != ("stop_if", self.node_id)}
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

    def uses(self) -> Iterator[tuple[Node | None, Use]]:
        """Each mention of a path, located from the top of the file, with its node (none in `output`)."""
        for index, node in enumerate(self.nodes):
            for use in node.uses:
                yield node, use._replace(at=("nodes", index, *use.at))
        for use in uses_of(self.output or {}, "output"):
            yield None, use
