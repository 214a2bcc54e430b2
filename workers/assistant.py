"""A shop assistant: a model calls the shop's capabilities as tools, and a person approves large refunds.

The handler is durable. After a crash or a wait it runs again from its top, gets each finished turn and tool
call from its journal, and so builds the same messages without paying for them again.

Set LLM_BASE_URL (ending in /v1) and LLM_MODEL, and LLM_API_KEY if the endpoint wants one.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from reach_mq import Agent, Budget, Context, Fail, Reply, WaitTimeout
from workers.chat_api import Json, ToolCall, Turn, next_turn
from workers.translator import RateLimited, connect, is_transient

# The name of a tool may hold no dot.
TOOLS = {"order_lookup": "order.lookup", "product_prices": "product.prices", "order_refund": "order.refund"}
PRIVATE = {"phone", "address"}
MAX_TURNS = 8
APPROVAL_ABOVE_FEN = 20_000
APPROVAL_TIMEOUT = 3 * 86400
INSTRUCTIONS = (
    "You are the assistant of a small shop. Answer briefly, in the customer's language. "
    "Take every fact from the tools. Amounts are in fen, and 100 fen are ¥1. "
    "Look an order up before you refund it, and refund only within 30 days of its delivery."
)
# All workers share it. Set it a little below what your provider allows.
MODEL = Budget("model", requests="500/min", tokens="200000/min")
TOKENS_OF_AN_ANSWER = 1000

agent = Agent("assistant", version="1.0.0", lifespan=connect, calls=list(TOOLS.values()))


class Said(BaseModel):
    role: Literal["user", "assistant"]
    content: str


class Answer(BaseModel):
    text: str
    turns: int


class Refund(BaseModel):
    order_id: str = Field(pattern=r"^\w{1,20}$")
    amount_fen: int = Field(gt=0, lt=10**12)


class Verdict(BaseModel):
    ok: bool
    reason: str = ""


@agent.capability(
    "assistant.chat",
    durable=True,
    group_by="conversation_id",
    timeout=600,
    retry_on=is_transient,
    text_param=False,
)
async def chat(
    message: Annotated[str, Field(min_length=1, max_length=10_000)],
    ctx: Context,
    history: Annotated[tuple[Said, ...], Field(max_length=100)] = (),
    conversation_id: Annotated[
        str | int | None, Field(description="Its messages are answered in order.")
    ] = None,
) -> Answer:
    """Answer a customer, streaming the text. It can look up orders and prices, and pay refunds."""
    tools = await ctx.step("tools", find_tools, ctx)
    messages: list[Json] = [
        {"role": "system", "content": INSTRUCTIONS},
        *(said.model_dump() for said in history),
        {"role": "user", "content": message},
    ]
    text = ""
    for number in range(1, MAX_TURNS + 1):
        turn = await ctx.step(f"turn-{number}", ask_model, ctx, messages, tools)
        text += turn.text
        if not turn.calls:
            return Answer(text=text, turns=number)
        if number == MAX_TURNS:
            break  # no turn is left in which to tell the customer what the tools did
        if turn.text:
            text += "\n"
            await ctx.emit("\n")
        messages.append(turn.as_message())
        for index, call in enumerate(turn.calls, 1):
            # A call is named for its place. The model's id for it need not be unique.
            messages.append(call.answered(await use_tool(ctx, call, f"{number}-{index}")))
    raise Fail("TOO_MANY_TURNS", f"The model had no answer after {MAX_TURNS} turns. Ask for less at once.")


async def find_tools(ctx: Context) -> list[Json]:
    live = {capability.name: capability for capability in await ctx.discover()}
    if missing := set(TOOLS.values()) - live.keys():
        raise ConnectionError(f"No worker offers `{min(missing)}`. Start one: reach worker workers.shop")
    functions = (
        {"name": tool, "description": live[name].description, "parameters": live[name].input_schema}
        for tool, name in TOOLS.items()
    )
    return [{"type": "function", "function": function} for function in functions]


async def ask_model(ctx: Context, messages: list[Json], tools: list[Json]) -> Turn:
    """If this step does not finish, the tokens that it has emitted are taken back from the reader."""
    http, model = ctx.state
    request = {"model": model, "messages": messages, "tools": tools}
    # Three bytes to a token is about right for Chinese, and a little much for English.
    estimate = len(json.dumps(request, ensure_ascii=False).encode()) // 3 + TOKENS_OF_AN_ANSWER
    async with ctx.spend(MODEL, tokens=estimate) as spent:
        try:
            return await next_turn(http, request, ctx.emit, lambda tokens: spent.update(tokens=tokens))
        except RateLimited as refusal:
            spent["tokens"] = 0
            await spent.pause(refusal.after or 0)
            raise


async def use_tool(ctx: Context, call: ToolCall, place: str) -> Any:
    """What to tell the model. It hears of a failure too, and can then mend its call or apologise."""
    if call.name not in TOOLS:
        return error("unknown_tool", f"There is no tool `{call.name}`. Use one of: {', '.join(TOOLS)}.")
    if call.params is None:
        return error("invalid_params", f"The arguments must be a JSON object, not: {call.arguments:.200}")
    if call.name == "order_refund":
        return await refund(ctx, call.params, place)
    return outcome_of(await ctx.call(TOOLS[call.name], call.params, step=f"tool-{place}"))


async def refund(ctx: Context, params: Json, place: str) -> Any:
    try:
        # What is approved and paid is this reading of the params, so "39900" cannot slip past as a string.
        wanted = Refund.model_validate(params)
    except ValidationError as unfit:
        return error("invalid_params", "; ".join(f"{e['loc'][0]}: {e['msg']}" for e in unfit.errors()))
    if wanted.amount_fen > APPROVAL_ABOVE_FEN:
        verdict = await ask_a_person(ctx, wanted, f"approval-{place}")
        if not verdict.ok:
            return error("NOT_APPROVED", verdict.reason)
    step = f"pay-{place}"
    return await ctx.step(step, pay, ctx, wanted, ctx.key(step))


async def ask_a_person(ctx: Context, wanted: Refund, name: str) -> Verdict:
    question = f"Refund ¥{wanted.amount_fen / 100:.2f} of order {wanted.order_id}?"
    try:
        return await ctx.wait(name, type=Verdict, timeout=APPROVAL_TIMEOUT, question=question)
    except WaitTimeout:
        return Verdict(ok=False, reason="Nobody answered in time.")


async def pay(ctx: Context, wanted: Refund, key: str) -> Any:
    """A crash may run this step again. The key is then the same, so the shop pays once."""
    return outcome_of(await ctx.call("order.refund", wanted.model_dump(), idempotency_key=key))


def outcome_of(reply: Reply) -> Any:
    return error(reply.error.code, reply.error.message) if reply.error else without_private(reply.result)


def error(code: str, message: str) -> Json:
    return {"error": code, "message": message}


def without_private(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_private(inner) for name, inner in value.items() if name not in PRIVATE}
    return [without_private(inner) for inner in value] if isinstance(value, list) else value
