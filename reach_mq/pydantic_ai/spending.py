"""A model request within a budget."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse

from reach_mq.agents.budget import Budget
from reach_mq.agents.context import Context
from reach_mq.pydantic_ai.failures import is_rate_limit, wait_after

TOKENS_OF_AN_ANSWER = 1000
BYTES_OF_A_TOKEN = 3  # about right for Chinese, and a little few for English


async def within_budget(
    context: Context, budget: Budget, params: ModelRequestParams, request: Callable[[], Awaitable[Any]]
) -> Any:
    async with context.spend(budget, **_estimate(params, budget)) as spent:
        try:
            result = await request()
        except Exception as error:
            # If the provider refused the request, it used no tokens.
            if isinstance(error, ModelHTTPError) and not error.in_stream:
                spent.update(_amounts(0, 0))
            if is_rate_limit(error):
                await spent.pause(wait_after(error))
            raise
        usage = response_in(result).usage
        if usage.total_tokens:  # otherwise the provider has not counted, and the estimate stands
            spent.update(_amounts(usage.input_tokens, usage.output_tokens))
        return result


def response_in(result: Any) -> ModelResponse:
    """A streamed request may give its response with more about it."""
    response: ModelResponse = getattr(result, "response", result)
    return response


def _amounts(read: int, written: int) -> dict[str, float]:
    return {"tokens": read + written, "input_tokens": read, "output_tokens": written}


def _estimate(params: ModelRequestParams, budget: Budget) -> dict[str, float]:
    """The provider's last count, and a guess for what has been added since."""
    counted, added = 0, list[object]()
    for message in reversed(params.messages):
        if isinstance(message, ModelResponse) and (counted := message.usage.total_tokens):
            break
        added += [getattr(part, "content", "") for part in message.parts]
    else:
        asked = params.model_request_parameters
        added += [(tool.description, tool.parameters_json_schema) for tool in asked.function_tools]
        added.append(getattr(params.messages[-1], "instructions", ""))
    read = counted + sum(len(str(each).encode(errors="replace")) for each in added) // BYTES_OF_A_TOKEN
    written = (params.model_settings or {}).get("max_tokens") or TOKENS_OF_AN_ANSWER
    # An estimate above the limit would fail the task, and this one is only a guess.
    limits = {unit: limit.amount for unit, limit in budget._quota.limits.items()}
    return {unit: min(amount, limits.get(unit, amount)) for unit, amount in _amounts(read, written).items()}
