"""Runs a task on an outside agent, as a durable handler. Its questions are waits, and its artifacts the result."""

from __future__ import annotations

import asyncio
import base64
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any

from a2a import types
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.constants import TERMINAL_TASK_STATES
from google.protobuf.json_format import MessageToDict, ParseDict
from pydantic import Field
from pydantic_core import to_jsonable_python

from reach_mq.agents.context import Context, request_of
from reach_mq.files.file import file_for
from reach_mq.manifest.a2a_client import OutsideAgent, Session
from reach_mq.protocol import a2a_parts, spaces
from reach_mq.protocol.a2a_parts import is_file, is_text, parts_for, text_in
from reach_mq.protocol.errors import Fail
from reach_mq.protocol.files import references
from reach_mq.protocol.messages import Model
from reach_mq.protocol.names import digest

# A task is watched closely for a while after each message. Later it is parked between ever rarer looks.
WATCH_SECONDS, FIRST_NAP, LONGEST_NAP = 20.0, 2.0, 300.0
_CODES = {TaskState.TASK_STATE_CANCELED: "a2a_cancelled", TaskState.TASK_STATE_REJECTED: "a2a_rejected"}


class Seen(Model):
    """How the outside task stood. This is what the journal keeps."""

    task_id: str = ""
    context_id: str = ""
    state: int = TaskState.TASK_STATE_COMPLETED
    status_digest: str = ""
    said: Any = None
    wait_id: str | None = None  # another fabric's, by which an answer names its question
    answers: list[list[dict[str, Any]]] = Field(default_factory=list)  # the parts of each artifact

    def is_at_rest(self, answered: str | None) -> bool:
        """An agent may still show the question that has just been answered."""
        asks = self.state == TaskState.TASK_STATE_INPUT_REQUIRED and self.status_digest != answered
        return asks or self.state in TERMINAL_TASK_STATES


@dataclass(frozen=True)
class Delegate:
    agent: OutsideAgent
    skill: str | None
    text_param: str
    canceller: str  # the capability that calls `cancel`
    attempt_seconds: float

    async def run(self, params: dict[str, Any], ctx: Context) -> Any:
        repeatable = self.agent.endpoint.repeatable
        seen = await ctx.step("send", self._begin, params, ctx, repeatable=repeatable)
        if seen.state not in TERMINAL_TASK_STATES:
            await ctx.on_failure("cancel", self.canceller, {"task_id": seen.task_id})
        answered = None
        for turn in count(1):
            seen = await self._follow(seen, answered, turn, ctx)
            if seen.state in TERMINAL_TASK_STATES:
                break
            answer = await ctx.wait(f"input-{turn}", question=seen.said)
            now = await ctx.step(f"check-{turn}", self._watch, seen.task_id, None, 0, ctx)
            if now.status_digest != seen.status_digest:  # the answer was for a question that no longer stands
                seen, answered = now, None
                continue
            name = f"answer-{turn}"
            refusal = await ctx.step(name, self._answer, seen, answer, name, ctx, repeatable=repeatable)
            answered = None if refusal else seen.status_digest
            seen.said = refusal or seen.said
        if seen.state != TaskState.TASK_STATE_COMPLETED:
            said = seen.said if isinstance(seen.said, str) else "The agent gave no reason."
            raise Fail(_CODES.get(seen.state, "a2a_failed"), said[:2000], {"a2a_task_id": seen.task_id})
        # It is a step of its own, or a file that cannot be fetched just now would have the message sent again.
        return await ctx.step("result", self._result, seen, ctx)

    async def _result(self, seen: Seen, ctx: Context) -> Any:
        async with self.agent.session(ctx.state) as session:
            parts = [[ParseDict(each, types.Part()) for each in answer] for answer in seen.answers]
            return _one_or_all([await _value(each, session) for each in parts])

    async def cancel(self, task_id: str, ctx: Context) -> None:
        """Cancels the outside task of one that has not succeeded."""
        async with self.agent.session(ctx.state) as session:
            with suppress(errors.TaskNotCancelableError, errors.TaskNotFoundError):
                await session.client.cancel_task(types.CancelTaskRequest(id=task_id))

    async def _begin(self, params: dict[str, Any], ctx: Context) -> Seen:
        rest = dict(params)
        text = rest.pop(self.text_param) if isinstance(rest.get(self.text_param), str) else None
        parts = [types.Part(text=text)] if text else []
        message = _message(ctx.key("send"), parts + (await _parts(rest) if rest or not parts else []))
        if self.skill:
            message.metadata["skill"] = self.skill
        if context := ctx.meta.get("context_id"):
            # Two tenants may choose the same id, and must not share a conversation.
            message.context_id = digest("context", *spaces.whose(request_of(ctx)), context)
        async with self.agent.session(ctx.state) as session:
            answer = await session.send(message)
        return Seen(answers=[_as_json(answer.parts)]) if isinstance(answer, types.Message) else _seen(answer)

    async def _answer(self, seen: Seen, answer: Any, name: str, ctx: Context) -> str | None:
        """Gives the agent's reason, if it would not take the answer."""
        message = _message(ctx.key(name), await _parts(answer))
        message.task_id, message.context_id = seen.task_id, seen.context_id
        if seen.wait_id:
            message.metadata["wait"] = seen.wait_id
        async with self.agent.session(ctx.state) as session:
            try:
                await session.send(message)
            except (errors.InvalidParamsError, errors.ContentTypeNotSupportedError) as error:
                return error.message[:2000]
            except errors.UnsupportedOperationError:
                # Its task may have moved on, as when an earlier run's answer has reached it.
                if _digest_of(await session.get(seen.task_id)) == seen.status_digest:
                    raise
        return None

    async def _follow(self, seen: Seen, answered: str | None, turn: int, ctx: Context) -> Seen:
        seconds, nap = min(WATCH_SECONDS, self.attempt_seconds / 2), FIRST_NAP
        for look in count():
            if seen.is_at_rest(answered):
                break
            if look:
                await ctx.sleep(f"nap-{turn}-{look}", nap)
                seconds, nap = 0, min(nap * 1.5, LONGEST_NAP)
            seen = await ctx.step(f"look-{turn}-{look}", self._watch, seen.task_id, answered, seconds, ctx)
        return seen

    async def _watch(self, task_id: str, answered: str | None, seconds: float, ctx: Context) -> Seen:
        """An agent that needs someone to sign in elsewhere says so in its status, which is passed on as progress."""
        until, pause, told = time.monotonic() + seconds, 0.02, ""
        async with self.agent.session(ctx.state) as session:
            while not (seen := _seen(await session.get(task_id))).is_at_rest(answered):
                if isinstance(seen.said, str) and seen.said != told and seen.status_digest != answered:
                    await ctx.progress(message=(told := seen.said))
                if time.monotonic() >= until:
                    break
                await asyncio.sleep(pause := min(pause * 1.5, 1))
        return seen


def _message(message_id: str, parts: list[types.Part]) -> types.Message:
    return types.Message(message_id=message_id, role=types.Role.ROLE_USER, parts=parts)


async def _parts(value: Any) -> list[types.Part]:
    """The agent cannot read our storage, so each file goes with its content."""
    value = to_jsonable_python(value)
    for reference in references(value):
        reference["data"] = base64.b64encode(await file_for(reference).read()).decode()
    return parts_for(value)


def _digest_of(task: types.Task) -> str:
    """A question is known by its message. The time may change while it stands."""
    status = task.status
    return digest(status.state, MessageToDict(status.message if status.HasField("message") else status))


def _seen(task: types.Task) -> Seen:
    seen = Seen(
        task_id=task.id, context_id=task.context_id, state=task.status.state, status_digest=_digest_of(task)
    )
    parts = task.status.message.parts
    data = [a2a_parts.data_in(part) for part in parts if not (is_text(part) or is_file(part))]
    seen.said = text_in(parts) or _one_or_all(data)
    match data:
        case [{"waits": [{"id": str(wait_id), "question": question}, *others]}]:
            seen.wait_id, seen.said = wait_id, question if others else seen.said
    if seen.state == TaskState.TASK_STATE_COMPLETED:
        seen.answers = [_as_json(each.parts) for each in task.artifacts] or [_as_json(parts)]
    return seen


def _as_json(parts: Iterable[types.Part]) -> list[dict[str, Any]]:
    return list(map(MessageToDict, parts))


async def _value(parts: list[types.Part], session: Session) -> Any:
    """A run of text parts is one text, since agents stream their answers in pieces."""
    values: list[Any] = []
    for are_texts, run in groupby(parts, is_text):
        alike = list(run)
        values += (
            [text_in(alike, "")] if are_texts else [await _data_or_file(each, session) for each in alike]
        )
    return _one_or_all(values)


async def _data_or_file(part: types.Part, session: Session) -> Any:
    if not is_file(part):
        return a2a_parts.data_in(part)
    content = part.raw if part.HasField("raw") else await session.download(part.url)
    return MessageToDict(part) if content is None else a2a_parts.reference_for(part, content)


def _one_or_all(values: list[Any]) -> Any:
    return values if len(values) > 1 else next(iter(values), None)
