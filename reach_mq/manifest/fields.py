"""The kinds of value that manifests and workflows share."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from reach_mq.manifest.reader import spelling
from reach_mq.protocol.names import check_capability, check_pool_part, is_pattern

MAX_MILLISECONDS = 30 * 86_400_000


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list) else [value]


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
