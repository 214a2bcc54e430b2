"""One turn of a model that speaks OpenAI's chat API, put together from its stream."""

import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx
from pydantic import BaseModel
from pydantic_core import from_json

from reach_mq import Fail
from workers.translator import check_status, event_data

Json = dict[str, Any]
BROKEN_OFF = "The stream broke off before the model had finished."


class ToolCall(BaseModel):
    id: str
    index: int | None = None
    name: str = ""
    arguments: str = ""
    extra_content: Any = None  # Gemini signs its calls here, and wants that back

    @property
    def params(self) -> Json | None:
        """None unless the arguments are a JSON object."""
        try:
            params = from_json(self.arguments or "{}", allow_inf_nan=False)
        except ValueError:
            return None
        return params if isinstance(params, dict) else None

    def as_sent(self) -> Json:
        # An endpoint may parse the calls of earlier turns, and refuse a request in which one is broken.
        function = {"name": self.name, "arguments": json.dumps(self.params or {}, ensure_ascii=False)}
        extra = {"extra_content": self.extra_content} if self.extra_content else {}
        return {"id": self.id, "type": "function", "function": function, **extra}

    def answered(self, outcome: Any) -> Json:
        return {"role": "tool", "tool_call_id": self.id, "content": json.dumps(outcome, ensure_ascii=False)}


class Turn(BaseModel):
    text: str = ""
    calls: list[ToolCall] = []

    def as_message(self) -> Json:
        calls = [call.as_sent() for call in self.calls]
        return {"role": "assistant", "content": self.text or None, "tool_calls": calls}

    def add_to_call(self, piece: Json) -> None:
        call, function = self._call_of(piece.get("index"), piece.get("id")), piece.get("function") or {}
        call.name = function.get("name") or call.name
        call.arguments += function.get("arguments") or ""
        call.extra_content = piece.get("extra_content") or call.extra_content

    def _call_of(self, index: int | None, call_id: str | None) -> ToolCall:
        """Some endpoints give no index, or the same to all. Then only a new id shows that a call begins."""
        for call in reversed(self.calls):
            if index in (None, call.index) and call_id in (None, "", call.id):
                return call
        self.calls.append(ToolCall(id=call_id or f"call_{secrets.token_hex(8)}", index=index))
        return self.calls[-1]


async def next_turn(
    http: httpx.AsyncClient,
    request: Json,
    on_text: Callable[[str], Awaitable[None]],
    on_tokens: Callable[[int], None],
) -> Turn:
    """`on_tokens` gets the endpoint's count, if it gives one, even for a turn that then fails."""
    turn, streamed = Turn(), {**request, "stream": True, "stream_options": {"include_usage": True}}
    async with http.stream("POST", "chat/completions", json=streamed) as response:
        check_status(response)
        async for delta in deltas(response, on_tokens):
            if text := delta.get("content") or delta.get("refusal"):
                turn.text += text
                await on_text(text)
            for piece in delta.get("tool_calls") or ():
                turn.add_to_call(piece)
    if not turn.text and not turn.calls:
        raise ConnectionError("The model gave neither text nor a tool call.")
    return turn


async def deltas(response: httpx.Response, on_tokens: Callable[[int], None]) -> AsyncIterator[Json]:
    """Raises unless the model finishes properly, so that half of a tool call is never acted on."""
    reason = None
    try:
        async for data in event_data(response):
            if data.strip() == "[DONE]":
                reason = reason or "stop"
                break
            chunk = parsed(data)
            # The count comes after the reason, in a chunk of its own.
            if isinstance(tokens := (chunk.get("usage") or {}).get("total_tokens"), int) and tokens > 0:
                on_tokens(tokens)
            for choice in () if reason else chunk.get("choices") or ():
                yield choice.get("delta") or {}
                reason = choice.get("finish_reason")
    except (ConnectionError, httpx.TransportError):
        if not reason:  # after the reason, only the count is lost
            raise
    if not reason:
        raise ConnectionError(BROKEN_OFF)
    # Some endpoints say `stop` after tool calls too, so the two count alike.
    if reason not in ("stop", "tool_calls"):
        raise Fail("ANSWER_CUT_SHORT", f"The model stopped early: {reason}.")


def parsed(data: str) -> Json:
    try:
        chunk: Json = json.loads(data)
    except ValueError:
        raise ConnectionError(BROKEN_OFF) from None
    if chunk.get("error"):
        raise ConnectionError("The model reported an error in mid-stream.")
    return chunk
