"""The keys of a manifest."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from reach_mq.manifest.fields import MAX_MILLISECONDS, Callee, CapabilityName, OneOrMany, Text, Version
from reach_mq.manifest.offer import Offer
from reach_mq.manifest.reader import Location
from reach_mq.manifest.sharing import Budgets, Timetables
from reach_mq.protocol.names import check_pool_part

MAX_CAPABILITIES = 100
WAYS = ("handler", "endpoint", "a2a")  # in which a capability runs
ONLY_TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}

Delay = Annotated[int, Field(ge=0, le=MAX_MILLISECONDS)]


def _check_backoff(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("Expected milliseconds, from 0 to 30 days: one number, or a list.") from None


def _check_handler(target: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", target) or ".py:" in target:
        raise ValueError("Write the handler as `module:function`, as in `stock:lookup` for stock.py.")
    return target


class Entry(Offer):
    """One capability of a manifest."""

    route_key: Annotated[list[CapabilityName], OneOrMany] = Field(default_factory=list)
    handler: Annotated[str, AfterValidator(_check_handler)] | None = None
    endpoint: str | None = Field(None, repr=False)
    a2a: str | None = Field(None, repr=False)
    skill: Text | None = None
    headers: dict[str, Text] = Field(default_factory=dict, repr=False)
    retries: int | None = Field(None, ge=0)
    backoff_ms: Annotated[Delay | list[Delay] | None, WrapValidator(_check_backoff)] = None
    repeatable: bool = True
    preferred: bool = False
    isolate: bool = False
    durable: bool = False
    # These three describe the agent as a whole, wherever they are written.
    weight: float | None = Field(None, ge=0, le=1e6)
    standby: bool | None = None
    calls: Annotated[list[Callee], OneOrMany] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _has_no_key_of_the_file(cls, written: Any) -> Any:
        for key in ("budgets", "schedules"):
            if key not in cls.model_fields and isinstance(written, dict) and key in written:
                raise ValueError(f"`{key}` holds for the whole agent. Write it once, beside `name`.")
        return written

    @model_validator(mode="after")
    def _runs_one_way(self) -> Self:
        if len(ways := [way for way in WAYS if getattr(self, way)]) > 1:
            raise ValueError(f"Give either `{ways[0]}` or `{ways[1]}`, not both.")
        return self

    def options(self) -> dict[str, Any]:
        options = super().options() | self.model_dump(
            include={"retries", "repeatable", "preferred", "isolate", "durable"}, exclude_none=True
        )
        if isinstance(self.backoff_ms, int):
            options["backoff"] = self.backoff_ms / 1000
        elif self.backoff_ms:
            options["backoff"] = [delay / 1000 for delay in self.backoff_ms]
        if self.a2a:
            # It is the step that sends the message that may not be repeatable.
            options |= {"durable": True, "repeatable": True}
            if not self.input_schema:
                options = {"input_schema": ONLY_TEXT, "text_param": "text"} | options
        return options | {"aliases": self.route_key[1:]}


class Manifest(Entry):
    """An agent as data. With `capabilities`, the keys beside that list are its items' defaults."""

    name: Annotated[Text, AfterValidator(lambda text: check_pool_part("name", text))]
    version: Version = "0"
    capabilities: list[Entry] = Field(default_factory=list, max_length=MAX_CAPABILITIES)
    budgets: Budgets = Field(default_factory=dict)
    schedules: Timetables = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_one_agent(self) -> Self:
        if self.route_key and self.capabilities:
            raise ValueError(
                "Give either `route_key` or `capabilities`. Move this `route_key` into the list."
            )
        for key in ("weight", "standby"):
            if len({getattr(entry, key) for entry in (self, *self.capabilities)} - {None}) > 1:
                raise ValueError(f"`{key}` holds for the whole agent. Write it once, beside `name`.")
        return self

    def entries(self) -> dict[Location, Entry]:
        """Each capability with its defaults filled in, by its location in the manifest."""
        if not self.capabilities:
            return {(): self}
        return {("capabilities", index): self._complete(one) for index, one in enumerate(self.capabilities)}

    def _complete(self, entry: Entry) -> Entry:
        inherited = set(Entry.model_fields) - entry.model_fields_set
        if any(getattr(entry, way) for way in WAYS):
            inherited -= {*WAYS, "skill"}
        if "group_by" not in inherited and not entry.group_by:
            inherited -= {"per_group"}
        return entry.model_copy(update={key: getattr(self, key) for key in inherited})
