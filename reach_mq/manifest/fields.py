"""The kinds of value that manifests and workflows share."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from reach_mq.agents.policy import Policy
from reach_mq.manifest.reader import spelling
from reach_mq.manifest.schemas import Schema
from reach_mq.protocol.names import check_capability, check_pool_part, is_pattern

MAX_MILLISECONDS = 30 * 86_400_000


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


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


def _check_callee(name: str) -> str:
    return name if is_pattern(name) else check_capability(name, reserved=True)


OneOrMany = BeforeValidator(_listed)
Text = Annotated[str, BeforeValidator(spelling)]
CapabilityName = Annotated[Text, AfterValidator(check_capability)]
Callee = Annotated[Text, AfterValidator(_check_callee)]
Version = Annotated[Text, AfterValidator(lambda text: check_pool_part("version", text))]
Milliseconds = Annotated[int, Field(gt=0, le=MAX_MILLISECONDS)]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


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

    def options(self) -> dict[str, Any]:
        """The arguments for `Agent.capability`. What is not written keeps the API's default."""
        options = {name: getattr(self, name) for name in Offer.model_fields}
        if milliseconds := options.pop("timeout_ms"):
            options["timeout"] = milliseconds / 1000
        return {name: value for name, value in options.items() if value is not None}
