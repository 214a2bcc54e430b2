"""Stand-ins for a model that speaks OpenAI's chat API, and for a payment provider."""

import json
import re
import threading
from dataclasses import dataclass

from tests.support.stand_in import Answer, StandIn

HEAD = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "tiny"}


def event(finish_reason=None, **delta):
    chunk = HEAD | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def tool_call(index, call_id, name, arguments):
    """A call as OpenAI streams it: first its id and name, and then its arguments in pieces."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    head = {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
    rest = [{"index": index, "function": {"arguments": text[at : at + 7]}} for at in range(0, len(text), 7)]
    return [event(tool_calls=[piece]) for piece in (head, *rest)]


def ending(reason, tokens=None):
    counts = tokens and {"total_tokens": tokens, "prompt_tokens": tokens - 10, "completion_tokens": 10}
    usage = f"data: {json.dumps(HEAD | {'choices': [], 'usage': counts})}\n\n" if tokens else ""
    return event(reason) + usage.encode() + b"data: [DONE]\n\n"


@dataclass
class Said:
    turn: int
    tokens: list
    params: dict | None


class RefundingModel(StandIn):
    """Looks up order A1002, refunds it and says so, in three turns. No two of its answers are worded alike.

    It calls `after_token(said, token)` after each token, and goes on when that returns.
    """

    def __init__(self):
        super().__init__()
        self.said, self._lock = [], threading.Lock()
        self.after_token = lambda said, token: None

    @property
    def env(self):
        return {"LLM_BASE_URL": f"{self.url}/v1", "LLM_MODEL": "tiny", "LLM_API_KEY": "k3y"}

    @property
    def turns(self):
        return [said.turn for said in self.said]

    def last(self, turn):
        return [said for said in self.said if said.turn == turn][-1]

    @property
    def right_text(self):
        """A turn is asked for again only if its answer was lost, so the last answer to each is what counts."""
        return "\n".join("".join(self.last(turn).tokens) for turn in (1, 2, 3))

    def answer(self, request):
        turn = 1 + sum(message["role"] == "assistant" for message in request.body["messages"])
        with self._lock:
            take = len(self.said)
            words, tool, params = [
                (["Looking", "it up"], "order_lookup", {"order_id": "A1002", "note": f"take {take}"}),
                (["Refunding", "it"], "order_refund", {"order_id": "A1002", "amount_fen": 39_900 - take}),
                (["All", "done"], None, None),
            ][turn - 1]
            self.said.append(said := Said(turn, [f"{word}({take}) " for word in words], params))

        def stream():
            for token in said.tokens:
                yield event(content=token)
                self.after_token(said, token)
            if tool:
                yield b"".join(tool_call(0, f"call_{take}", tool, params))
            yield ending("tool_calls" if tool else "stop", tokens=100)

        return Answer(body=stream)


class ScriptedModel(StandIn):
    """Gives the turn that follows the request's messages: its words, and its tool calls as (name, arguments).

    Each answer has new ids. Those in `trouble` come first, by turn, and `after_word(turn, word)` may hold it up.
    """

    def __init__(self, *turns):
        super().__init__()
        self.script, self.turns, self.trouble = turns, [], {}
        self.after_word = lambda turn, word: None

    def told(self):
        """What the last request has of the tools' results."""
        return [each["content"] for each in self.requests[-1].body["messages"] if each["role"] == "tool"]

    def answer(self, request):
        turn = 1 + sum(message["role"] == "assistant" for message in request.body["messages"])
        self.turns.append(turn)
        if self.trouble.get(turn):
            return self.trouble[turn].pop(0)
        (text, *calls), take = self.script[turn - 1], len(self.turns)
        reason = "tool_calls" if calls else "stop"

        def stream():
            for word in re.findall(r"\S+ ?", text):
                yield event(content=word)
                self.after_word(turn, word)
            for index, call in enumerate(calls):
                yield b"".join(tool_call(index, f"call_{take}_{index}", *call))
            yield ending(reason, tokens=100)

        if request.body.get("stream"):
            return Answer(body=stream, headers={"Content-Type": "text/event-stream"})
        asked = [
            {
                "id": f"call_{take}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            for index, (name, given) in enumerate(calls)
        ]
        said = {"role": "assistant", "content": text, **({"tool_calls": asked} if asked else {})}
        whole = {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": said, "finish_reason": reason}],
        }
        return Answer(body=HEAD | whole, headers={"Content-Type": "application/json"})


class Payments(StandIn):
    """Pays once for each `Idempotency-Key`, and refuses a key that comes again with another body."""

    def __init__(self):
        super().__init__()
        self.paid = {}

    def answer(self, request):
        first = self.paid.setdefault(request.headers["Idempotency-Key"], request.body)
        return Answer(body=first) if first == request.body else Answer(422)
