"""The keys with which a manifest and a workflow both describe a capability."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from reach_mq.agents.policy import Policy
from reach_mq.manifest.fields import Milliseconds, OneOrMany, Part, Text
from reach_mq.manifest.schemas import Schema
from reach_mq.manifest.sharing import Spending


def _name_or_false(value: Any) -> Any:
    if value not in (False, None) and not isinstance(value, str):
        raise ValueError("Expected the name of a parameter, or false to stay out of routing by meaning.")
    return value


def _check_rate(rate: str) -> str:
    try:
        Policy(rate=rate)
    except ValidationError:
        raise ValueError(f"`{rate}` is not a rate. Write it as 10/s, 600/min or 1000/h.") from None
    return rate


def _one_path(value: Any) -> Any:
    if not isinstance(value, str) or not value or re.search(r"[\s,，\[\]{}$*]", value):
        raise ValueError("Expected one param, a dotted path such as `order.customer`, or `meta.tenant`.")
    return value


class Offer(Part):
    """What a manifest and a workflow both say about their capability."""

    description: Text | None = None
    examples: Annotated[list[Text], OneOrMany] = Field(default_factory=list)
    text_param: Annotated[str | Literal[False] | None, BeforeValidator(_name_or_false)] = None
    input_schema: Schema | None = None
    output_schema: Schema | None = None
    timeout_ms: Milliseconds | None = None
    concurrency: int | None = Field(None, ge=1, le=65535)
    rate: Annotated[Text, AfterValidator(_check_rate)] | None = None
    keep_params: bool | None = None
    group_by: Annotated[str, Field(max_length=200), BeforeValidator(_one_path)] | None = None
    per_group: int | None = Field(None, ge=1, le=10_000)
    spend: Spending | None = None

    def options(self) -> dict[str, Any]:
        """The arguments for `Agent.capability`. What is not written keeps the API's default."""
        options = {name: getattr(self, name) for name in Offer.model_fields if name != "spend"}
        if milliseconds := options.pop("timeout_ms"):
            options["timeout"] = milliseconds / 1000
        return {name: value for name, value in options.items() if value is not None}
