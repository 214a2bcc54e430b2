"""The keys for budgets and schedules, which manifests and workflows have alike."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from reach_mq.agents.budget import MAX_UNITS
from reach_mq.manifest.fields import CapabilityName, OneOrMany, Part, Text
from reach_mq.manifest.paths import Steps, split
from reach_mq.protocol.durations import seconds_in

MAX_SCHEDULES = 100


def _result_path(written: Any) -> Steps:
    if not isinstance(written, str) or any(sign in written for sign in "+*${} "):
        raise ValueError(
            "Expected a path into the result, such as `usage.total_tokens`, or a list of paths to add up."
        )
    return split(written)


def _check_amount(amount: Any) -> Any:
    if isinstance(amount, bool) or not isinstance(amount, int | float) or amount < 0:
        raise ValueError("Expected a number from 0 up, in digits alone, such as 2000 or 0.05.")
    return amount


def _check_duration(written: Any) -> Any:
    if seconds_in(written) is None:
        raise ValueError("Expected seconds, or a number and one unit: 90s, 5min, 2h, 1d or 1w.")
    return written


def _name_or_mapping(written: Any) -> Any:
    if isinstance(written, list):
        raise ValueError("A capability spends on one budget. Give its name, or a mapping with `budget`.")
    return {"budget": written} if isinstance(written, str) else written


ResultPath = Annotated[Steps, PlainValidator(_result_path)]
ResultPaths = Annotated[
    list[ResultPath],
    Field(min_length=1),
    OneOrMany,
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
Amount = Annotated[float, BeforeValidator(_check_amount)]
Duration = Annotated[Any, AfterValidator(_check_duration), WithJsonSchema({"type": ["number", "string"]})]


class Spend(Part):
    """What each attempt takes from a budget."""

    budget: Text
    estimate: dict[str, Amount] = Field(default_factory=dict, max_length=MAX_UNITS // 2 - 1)
    settle: dict[str, ResultPaths] = Field(default_factory=dict, max_length=MAX_UNITS // 2 - 1)


class Timetable(Part):
    """One schedule. The keys are the arguments of `Agent.schedule`."""

    capability: CapabilityName | None = None
    params: dict[str, Any] = Field(default_factory=dict, repr=False)
    cron: Text | None = None
    every: Duration | None = None
    timezone: Text = "UTC"
    name: Text | None = None
    overlap: bool = False
    catch_up: Duration = 3600

    @model_validator(mode="before")
    @classmethod
    def _cron_is_whole(cls, written: Any) -> Any:
        # In `{cron: 0 9,17 * * *}` YAML reads what follows the comma as another key.
        keys = written if isinstance(written, dict) and "cron" in written else {}
        if any(value is None and key not in cls.model_fields for key, value in keys.items()):
            raise ValueError('Within braces a comma ends the `cron`. Quote it, as in "0 9,17 * * *".')
        return written


# The gateway puts a manifest's JSON Schema into a larger document, where a `$ref` would lead nowhere.
_SPEND, _TIMETABLE = Spend.model_json_schema(), Timetable.model_json_schema()

Spending = Annotated[
    Spend, BeforeValidator(_name_or_mapping), WithJsonSchema({"anyOf": [{"type": "string"}, _SPEND]})
]
Timetables = Annotated[
    list[Timetable],
    Field(max_length=MAX_SCHEDULES),
    OneOrMany,
    WithJsonSchema({"anyOf": [_TIMETABLE, {"type": "array", "items": _TIMETABLE}]}),
]
#: For each budget, the limit of each unit. A unit with none is only counted.
Budgets = dict[str, dict[str, Text | None]]
