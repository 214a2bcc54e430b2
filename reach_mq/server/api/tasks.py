"""Submitting, following and cancelling tasks."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from reach_mq.admin import overview
from reach_mq.client.broker import BrokerBackend
from reach_mq.client.requests import build_request
from reach_mq.client.rest import Accepted, Submission
from reach_mq.client.tracking import BrokerTracker
from reach_mq.history.trace_context import TraceContext, is_w3c
from reach_mq.manifest.endpoint import check_url
from reach_mq.protocol import messages
from reach_mq.protocol.codec import encode
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.messages import Reply, Status, rejection
from reach_mq.protocol.names import CALLBACK
from reach_mq.protocol.spaces import within
from reach_mq.server.api.common import WITH_A_BODY, Fabric, Who, new_router
from reach_mq.server.errors import documented
from reach_mq.server.visitor import Visitor
from reach_mq.store import records

PING_INTERVAL = 15

router = new_router("tasks")

Pair = Annotated[str, Field(pattern=r"^[^=]+=")]
Wait = Annotated[float, Query(ge=0, le=3600, description="Seconds to wait for the reply.")]
OUTCOMES: dict[int | str, dict[str, Any]] = {
    200: {"model": Reply, "description": "The task has ended, in whatever way: see `status`."},
    202: {"model": Accepted, "description": "The task is recorded, and has not ended within the wait."},
}
EVENT = {
    "type": "object",
    "required": ["event", "data"],
    "properties": {
        "id": {"type": "string", "description": "The update's `seq`. The reply has none."},
        "event": {"enum": ["progress", "chunk", "wait", "rewind", "reply"]},
        "data": {"type": "string", "description": "The update or the reply, as JSON."},
    },
}


@router.post("/tasks", responses=OUTCOMES | documented(*WITH_A_BODY, 404, 409, 410))
async def submit_task(
    http: Request,
    visitor: Who,
    submission: Submission,
    wait: Wait = 0,
    idempotency_key: Annotated[str | None, Header(alias="Idempotency-Key", max_length=500)] = None,
    traceparent: Annotated[str | None, Header(description="W3C. Ignored if it is malformed.")] = None,
    tracestate: Annotated[str | None, Header(description="W3C. Passed on with `traceparent`.")] = None,
) -> Response:
    """Queue a task. The answer comes once it is recorded and the broker has confirmed it."""
    backend: BrokerBackend = http.app.state.backend
    # The state may come as several headers, of which the parameter has only the first.
    span = TraceContext.parse(traceparent, ",".join(http.headers.getlist("tracestate")))
    request = _request(submission, idempotency_key, span, backend.fabric.settings.max_message_bytes)
    await visitor.admit(request)
    if request.callback_url:
        await _check_callback(http, request)
    await backend.routing.resolve(request)
    if request.capability == CALLBACK:  # by way of an alias
        raise rejection(request, "forbidden", f"Only workers publish `{CALLBACK}`.")
    if submission.fail_fast:
        await backend.routing.choose_pool(request, require_agent=submission.require_agent, fail_fast=True)
    tracker = await backend.submit(
        request, reply=submission.reply and wait > 0, require_agent=submission.require_agent
    )
    await visitor.note_submission(request.task_id)
    accepted = Accepted(task_id=request.task_id, trace_id=request.trace_id, status=Status.QUEUED)
    if wait:
        with suppress(Unavailable):  # the task is accepted, whatever has become of the store since
            return await _outcome(http, visitor, tracker, wait)
    return _json(accepted, 202)


@router.get("/tasks")
async def list_tasks(
    fabric: Fabric,
    visitor: Who,
    status: Status | None = None,
    capability: str | None = None,
    key: Annotated[str | None, Query(description="The idempotency key.")] = None,
    older_than: Annotated[float | None, Query(ge=0, le=1e10, description="Seconds.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    meta: Annotated[list[Pair] | None, Query(max_length=16, description="Each as `KEY=VALUE`.")] = None,
    group: str | None = None,
) -> list[overview.TaskInfo]:
    """Newest first. A caller gets only its own."""
    before = None if older_than is None else time.time() - older_than
    pairs = dict(pair.split("=", 1) for pair in meta or ())
    key, group = (name and within(visitor.space, name) for name in (key, group))
    query = records.Query(status, capability, key, before, limit, pairs, group, visitor.space)
    return [await visitor.shown(info) for info in await overview.tasks(fabric, query)]


# An id may hold a slash, so the longer paths come first.
@router.get("/tasks/{id:path}/reply", responses=OUTCOMES | documented(404))
async def await_reply(http: Request, fabric: Fabric, visitor: Who, id: str, wait: Wait = 0) -> Response:
    """The task's reply, waiting for it if asked to."""
    return await _outcome(http, visitor, BrokerTracker(fabric, await visitor.own_task(id)), wait)


@router.get(
    "/tasks/{id:path}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"schema": EVENT}}}, **documented(404)},
)
async def follow_task(
    http: Request,
    fabric: Fabric,
    visitor: Who,
    id: str,
    after: Annotated[int, Header(alias="Last-Event-ID", ge=0, le=2**53)] = 0,
) -> Response:
    """Server-sent events: each update under its `kind`, with its `seq` as id, and then one `reply`."""
    tracker = BrokerTracker(fabric, await visitor.own_task(id))
    await tracker.record()  # while an unknown id can still be a 404
    return StreamingResponse(
        _with_pings(_events(visitor, tracker, after), http.app.state.stopping),
        media_type="text/event-stream",
        headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
    )


@router.get("/tasks/{id:path}", responses=documented(404))
async def get_task(fabric: Fabric, visitor: Who, id: str) -> overview.TaskInfo:
    """The status, its waits and steps and, once the task has ended, the fields of its reply."""
    return await visitor.shown(await overview.task(fabric, await visitor.own_task(id)))


@router.delete("/tasks/{id:path}", responses=documented(404))
async def cancel_task(fabric: Fabric, visitor: Who, id: str) -> overview.TaskInfo:
    """Cancel the task unless it has ended."""
    task_id = await visitor.own_task(id)
    await visitor.cancel(task_id)
    return await visitor.shown(await overview.task(fabric, task_id))


def _request(
    submission: Submission, key: str | None, span: TraceContext | None, limit: int
) -> messages.Request:
    if key is not None:
        key = key.encode("latin-1").decode(errors="backslashreplace")  # the same key as in a JSON body
        if submission.idempotency_key not in (None, key):
            raise ConfigError("`Idempotency-Key` and `idempotency_key` differ. Send only one of them.")
    trace_id = submission.trace_id or (span.trace_id if span else None)
    if span and trace_id and is_w3c(trace_id) and trace_id != span.trace_id:
        span = None  # the body has named another trace
    return build_request(
        submission.capability,
        submission.params,
        limit=limit,
        timeout=submission.expires,
        idempotency_key=submission.idempotency_key or key,
        trace_id=trace_id,
        traceparent=span.traceparent if span else None,
        tracestate=span.tracestate if span else None,
        **submission.model_dump(
            include={"delay", "callback_url", "topic", "updates", "priority", "agent", "task_id", "meta"}
        ),
    )


async def _check_callback(http: Request, request: messages.Request) -> None:
    try:
        await http.app.state.allowed.check(check_url(request.callback_url or ""))
    except ConfigError:
        raise ConfigError("`callback_url` must be a URL such as https://shop.example/hooks/reach.") from None
    except ReachError as error:
        raise rejection(request, error.code, error.message) from None


async def _outcome(http: Request, visitor: Visitor, tracker: BrokerTracker, wait: float) -> Response:
    """The wait ends early if the caller leaves or the gateway stops."""

    async def hung_up() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    result = asyncio.create_task(tracker.result())
    waits = [result, asyncio.create_task(hung_up()), asyncio.create_task(http.app.state.stopping.wait())]
    try:
        await asyncio.wait(waits, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
        if result.done():
            await visitor.grant_files(result.result())
            return _json(result.result(), 200)
    finally:
        for each in waits:
            each.cancel()
    record = await tracker.record()
    if record.reply:
        await visitor.grant_files(record.reply)
        return _json(record.reply, 200)
    return _json(Accepted(task_id=record.task_id, trace_id=record.trace_id, status=record.status), 202)


def _json(body: Reply | Accepted, status: int) -> Response:
    return Response(encode(body), status, media_type="application/json")


async def _events(visitor: Visitor, tracker: BrokerTracker, after: int) -> AsyncIterator[bytes]:
    with suppress(ReachError):  # the stream just ends, and the reader's next request gets the error
        async for update in tracker.updates(after):
            await visitor.grant_files(update.data)
            data = update.model_dump_json()
            yield f"id: {update.seq}\nevent: {update.kind}\ndata: {data}\n\n".encode()
        await visitor.grant_files(reply := await tracker.result())
        yield b"event: reply\ndata: %b\n\n" % encode(reply)


async def _with_pings(events: AsyncIterator[bytes], stopping: asyncio.Event) -> AsyncIterator[bytes]:
    """Pings keep proxies from closing a quiet stream. When the gateway stops, readers resume elsewhere."""
    stopped, step = asyncio.create_task(stopping.wait()), asyncio.ensure_future(anext(events, b""))
    try:
        while not stopped.done():
            await asyncio.wait([step, stopped], timeout=PING_INTERVAL, return_when=asyncio.FIRST_COMPLETED)
            if not step.done():
                yield b": ping\n\n"
            elif event := step.result():
                step = asyncio.ensure_future(anext(events, b""))
                yield event
            else:
                return
    finally:
        stopped.cancel()
        step.cancel()
